"""The data of a ``Batch``, as the sites observe them, checked against what an estimator was trained for."""

import numpy as np

from ts_ppl._core.errors import DataError
from ts_ppl.batching.batch import Batch, Group
from ts_ppl.model.data_arguments import design_arguments
from ts_ppl.two_stage.data_sets import DataSets
from ts_ppl.two_stage.reader import Reader, SizeError


def read_batch(reader: Reader, batch: Batch) -> DataSets:
    bound = batch.problem
    if (
        not reader.masks
        and reader.design is not None
        and set(reader.arguments.values()) == batch.arguments.keys()
        and all(
            site in bound.observed and reader.fits(site, bound.sites[site].shape) for site in reader.shapes
        )
    ):
        reader.require_design(bound)
        data = {site: batch.arguments[str(path)] for site, path in reader.arguments.items()}
        return reader.from_columns(data)._replace(labels=batch.labels)
    columns: dict[str, list[np.ndarray | None]] = {site: [None] * len(batch) for site in reader.shapes}
    invalid = dict(batch.invalid)
    for group in batch.groups:
        members = _members_of_right_size(reader, group, invalid)
        if not members:
            continue
        if group.padded is None:
            reader.require_design(group.problem)
        else:  # the least and the greatest size, as the law may read it
            sizes = sum(own[members] for site in reader.shapes if (own := group.site_sizes(site)) is not None)
            for i in {int(np.argmin(sizes)), int(np.argmax(sizes))}:
                reader.require_design(batch.member(group.rows[members[i]]))
        for path in design_arguments(group.problem) & group.varying.keys() if reader.design else ():
            stack = group.varying[path][members]
            if not np.array_equal(stack[1:], stack[:-1], equal_nan=True):
                raise DataError(
                    f"Argument {path} is part of the design, and differs between the data sets. An "
                    "estimator is tied to one design; use ts.posterior or ts.mle on this batch."
                )
        for site, column in columns.items():
            found = group.observations[site]
            for i in members:
                values, row, own = found.value[i], int(group.rows[i]), group.true_rows(site, i)
                try:
                    reader.require_mask(site, np.broadcast_to(found.mask[i], values.shape)[own])
                    column[row] = values[own]
                except DataError as error:
                    invalid[row] = str(error)
    return DataSets(batch.labels, columns, invalid)


def _members_of_right_size(reader: Reader, group: Group, invalid: dict[int, str]) -> list[int]:
    """Positions within the group. Adds the others to ``invalid``."""
    members = []
    sizes = {site: group.site_sizes(site) for site in reader.shapes.keys() & group.problem.sites.keys()}
    for i, row in enumerate(group.rows.tolist()):
        try:
            for site, own in sizes.items():
                shape = group.problem.sites[site].shape
                reader.require_shape(site, shape if own is None else (int(own[i]), *shape[1:]))
            members.append(i)
        except SizeError as error:
            invalid[row] = str(error)
    return members
