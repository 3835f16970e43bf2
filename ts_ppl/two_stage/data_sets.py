"""Many data sets, read from whatever the user holds and handed out in chunks of bounded memory."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.typing import DataFrameGroupBy, Resampler, SeriesGroupBy

from ts_ppl._core.errors import DataError
from ts_ppl._core.limits import require_no_times
from ts_ppl.batching.batch import Batch, Group, aligned, split
from ts_ppl.model.generative import bound_data, generative
from ts_ppl.model.problem import Problem
from ts_ppl.model.requirements import or_posterior
from ts_ppl.two_stage.reader import Reader, SizeError

_CHUNK_VALUES, _CHUNK_SETS = 2**23, 2048
Stack = tuple[np.ndarray, dict[str, np.ndarray]]  # positions, and data of one shape with a leading axis


class DataSets(NamedTuple):
    """By site, a stacked array or a list with one entry per data set; None where ``invalid`` says why."""

    labels: pd.Index
    columns: Mapping[str, np.ndarray | Sequence[np.ndarray | None]]
    invalid: dict[int, str]

    def chunks(self) -> Iterator[list[Stack]]:
        """The valid data sets. Those of one size come together, and a stacked array is never copied."""
        columns: Mapping[str, Any] = self.columns
        if all(isinstance(column, np.ndarray) for column in columns.values()):
            step = _step(sum(math.prod(column.shape[1:]) for column in columns.values()))
            for start in range(0, len(self.labels), step):
                rows = np.arange(start, min(start + step, len(self.labels)))
                yield [
                    (
                        rows,
                        {site: np.asarray(column[start : start + step]) for site, column in columns.items()},
                    )
                ]
            return
        valid = np.delete(np.arange(len(self.labels)), list(self.invalid))
        each = np.array([[column[i].size for i in valid.tolist()] for column in columns.values()], int)
        sizes = each.sum(0)
        order = np.lexsort([*each, -sizes])
        while len(order):
            chunk, order = np.split(order, [_step(sizes[order[0]])])
            yield [
                (
                    rows,
                    {site: np.stack([column[i] for i in rows.tolist()]) for site, column in columns.items()},
                )
                for rows in np.split(valid[chunk], np.flatnonzero(np.diff(each[:, chunk]).any(0)) + 1)
            ]


def _step(values: int) -> int:
    return int(np.clip(_CHUNK_VALUES // values, 1, _CHUNK_SETS))


def read_one(reader: Reader, data: Any) -> DataSets:
    return DataSets(pd.RangeIndex(1), {site: values[None] for site, values in reader.one(data).items()}, {})


def read_many(reader: Reader, data: Any) -> DataSets:
    """Any collection of data sets, with their shapes checked, but not yet their values."""
    if isinstance(data, Batch):
        return _from_batch(reader, data)
    if isinstance(data, Problem):
        raise DataError(
            "estimate_many takes many data sets, such as problem.batch(y=...). Use estimate for one."
        )
    if isinstance(data, Mapping) and reader.by_site(data).keys() == reader.shapes.keys():
        for groups in data.values():
            _require_shared_design(reader, groups)
        return _from_columns(reader, reader.by_site(data))
    _require_shared_design(reader, data)
    labels, items = split(data)
    if isinstance(items, np.ndarray):
        return _from_columns(reader, {reader.bare_site(): data})
    if not any(isinstance(item, Problem | Mapping | pd.DataFrame) for item in items):
        reader.bare_site()
    return _from_items(reader, labels, items)


def _require_shared_design(reader: Reader, data: Any) -> None:
    """Groups of a table mostly have covariates of their own, and the estimator would assume its own."""
    by_label = isinstance(data, Mapping) and not all(isinstance(item, Problem) for item in data.values())
    if reader.has_design and (by_label or isinstance(data, SeriesGroupBy | DataFrameGroupBy | Resampler)):
        name = next(iter(reader.arguments.values())) or "y"
        raise DataError(
            "The model has covariates, and labelled groups do not say that they share those of training. "
            f"If they do, pass problem.batch({name}=groups). If each has its own, this estimator "
            "does not serve them: it is tied to the covariates that it was trained for."
        )


def _from_columns(reader: Reader, data: Mapping[str, Any]) -> DataSets:
    labels, columns = aligned(data)
    if not all(isinstance(values, np.ndarray) for values in columns.values()):
        return _from_items(
            reader, labels, [{s: v[i] for s, v in columns.items()} for i in range(len(labels))]
        )
    for site, values in columns.items():
        if values.dtype.kind not in "biuf":
            require_no_times(f"Site {site!r}", values)
            raise DataError(f"Site {site!r}: the data are not numbers. Convert them first.")
        if values[0].size == 1 == np.prod(reader.shapes[site]):
            columns[site] = values.reshape(-1, *reader.shapes[site])
        elif reader.fits(site, values.shape) and not reader.fits(site, values.shape[1:]):
            raise SizeError(
                f"Site {site!r}: shape {values.shape} is one data set. Use estimate, or stack several."
            )
        reader.require_shape(site, columns[site].shape[1:])
    reader.require_paired({site: values.shape[1:] for site, values in columns.items()})
    return DataSets(labels, columns, {})


def _from_items(
    reader: Reader,
    labels: pd.Index | None,
    items: Sequence[Any],
    read: Callable[[Any], Any] = lambda item: item,
) -> DataSets:
    if not len(items):
        raise DataError("There are no data sets. Pass at least one.")
    columns: dict[str, list[np.ndarray | None]] = {site: [] for site in reader.shapes}
    errors: dict[int, DataError] = {}
    for i, item in enumerate(items):
        try:
            by_site: Mapping[str, np.ndarray] = reader.one(read(item))
        except DataError as error:
            by_site, errors[i] = {}, error
        for site, column in columns.items():
            column.append(by_site.get(site))
    if len(errors) == len(items):
        raise errors[0]
    labels = pd.RangeIndex(len(items)) if labels is None else labels
    return DataSets(labels, columns, {i: str(error) for i, error in errors.items()})


def _from_batch(reader: Reader, batch: Batch) -> DataSets:
    """The data as the sites observe them, checked against what the estimator was trained for."""
    bound, observed = batch.problem, bound_data(batch.problem)
    if (
        not reader.masks
        and reader.design is not None
        and set(reader.arguments.values()) == batch.arguments.keys()
        and all(site in observed and reader.fits(site, observed[site].shape) for site in reader.shapes)
    ):
        reader.require_design(bound)
        data = {site: batch.arguments[str(path)] for site, path in reader.arguments.items()}
        return _from_columns(reader, data)._replace(labels=batch.labels)
    if generative(bound) is not bound:  # data and design share arguments, so each member is read for itself
        return _from_items(reader, batch.labels, range(len(batch)), batch.member)
    columns: dict[str, list[np.ndarray | None]] = {site: [None] * len(batch) for site in reader.shapes}
    invalid = dict(batch.invalid)
    for group in batch.groups:
        members = _members_of_right_size(reader, group, invalid)
        if not members:
            continue
        if group.padded is None:
            reader.require_design(group.problem)
        else:  # the least and the greatest size, as a distribution may read it
            sizes = sum(
                counts[members] for site in reader.shapes if (counts := group.site_sizes(site)) is not None
            )
            for i in {int(np.argmin(sizes)), int(np.argmax(sizes))}:
                reader.require_design(batch.member(group.rows[members[i]]))
        for path in group.program.design_inputs & group.varying.keys() if reader.design else ():
            stack = group.varying[path][members]
            if not np.array_equal(stack[1:], stack[:-1], equal_nan=True):
                raise DataError(
                    f"Argument {path} is part of the design, and differs between the data sets. An "
                    f"estimator is tied to one design. Train one for each{or_posterior(bound)}."
                )
        for site, column in columns.items():
            seen = group.observations[site]
            for i in members:
                values, row, true_rows = seen.value[i], int(group.rows[i]), group.true_rows(site, i)
                try:
                    reader.require_mask(site, np.broadcast_to(seen.mask[i], values.shape)[true_rows])
                    column[row] = values[true_rows]
                except DataError as error:
                    invalid[row] = str(error)
    return DataSets(batch.labels, columns, invalid)


def _members_of_right_size(reader: Reader, group: Group, invalid: dict[int, str]) -> list[int]:
    """Positions within the group. Adds the others to ``invalid``."""
    members = []
    sizes = {site: group.site_sizes(site) for site in reader.shapes.keys() & group.problem.sites.keys()}
    for i, row in enumerate(group.rows.tolist()):
        try:
            for site, counts in sizes.items():
                shape = group.problem.sites[site].shape
                reader.require_shape(site, shape if counts is None else (int(counts[i]), *shape[1:]))
            members.append(i)
        except SizeError as error:
            invalid[row] = str(error)
    return members
