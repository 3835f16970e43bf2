"""Finds an order in which to draw data that the model's distributions read, or says why there is none.

Each candidate order gives every row a tick. The data flow then shows, entry by entry, whether each row reads
only earlier ones.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from ts_ppl._jax.entries import VARIES, Labelled, constant, moved_operands, with_labels
from ts_ppl._jax.flow import Sources, dependencies
from ts_ppl._jax.incremental import step_labels
from ts_ppl._jax.jaxprs import bodies, interpret
from ts_ppl.distributions.batch_rows import LeafAxes, can_draw_a_row, leaf_axes
from ts_ppl.model.problem import Problem, observe
from ts_ppl.model.program import Program
from ts_ppl.model.recursion import Place, Recursion, Series, Turns, distributions_of
from ts_ppl.model.sites import placeholders

Order = dict[str, tuple[int | None, np.ndarray]]  # by site: the axis of its rows, and the tick of each
_COMPUTED = frozenset(["computed"])


class NoOrderError(Exception):
    """The message gives the cause and the remedy, without a full stop."""


def _copies_entries(program: Program, name: str, path: str) -> bool:
    """Is each value that the site observes an entry of this input, whatever values those have?"""

    def special(equation: JaxprEqn, operands: list[Sources]) -> list[Sources] | None:
        kind = equation.primitive.name
        copied = [0] if kind in ("convert_element_type", "copy") else moved_operands(equation)
        if kind == "cond":
            copied = range(1, len(operands))
        elif bodies(equation) and kind != "while" and not kind.startswith("scatter"):
            return None
        computes = any(sources for i, sources in enumerate(operands) if i not in copied)
        return [_COMPUTED] * len(equation.outvars) if computes else None

    traced = jax.make_jaxpr(lambda inputs: program.trace(inputs, {})[name]["value"])(program.input_types)
    inputs = [frozenset([path] * (other == path)) for other in sorted(program.input_types)]
    return dependencies(traced, inputs, special) == [{path}]


def _observed_entries(problem: Problem, paths: dict[str, str]) -> dict[str, Series]:
    arrays = {path: problem.inputs[path] for path in paths.values()}
    # A flag cannot hold its position, so those are spelled out bit by bit.
    bits = max(array.size.bit_length() if array.dtype == bool else 1 for array in arrays.values())
    numbers = {name: np.zeros(problem.sites[name].shape, int) for name in paths}
    for bit in range(bits):
        marked = {
            path: (counted % 2 if array.dtype == bool else counted * (not bit)).astype(array.dtype)
            for path, array in arrays.items()
            for counted in [np.arange(1, array.size + 1).reshape(array.shape) >> bit]
        }
        seen = observe(problem.program, problem.inputs | marked)
        numbers = {name: known + (seen[name].value.astype(int) << bit) for name, known in numbers.items()}
    for path in arrays:
        names = [name for name in paths if paths[name] == path]
        taken = np.concatenate([numbers[name].ravel() for name in names])
        copied = all(_copies_entries(problem.program, name, path) for name in (names[0], *names[1:][-1:]))
        others = problem.program.inputs_read(names, "supplied") - {path}
        if not copied or others or taken.min() < 1 or len(np.unique(taken)) < len(taken):
            raise NoOrderError(
                f"A distribution reads argument {path}, but site {names[0]!r} does not observe its entries "
                "as they are, so a draw cannot be put back into it. Transform the series before you bind it, "
                "and pass a slice of it to obs="
            )
    return {name: Series(path, np.asarray(numbers[name] - 1)) for name, path in paths.items()}


def _rows_of(series: Series, shape: tuple[int, ...], along: int) -> tuple[int | None, np.ndarray] | None:
    """The site's axis that runs along an axis of its argument, and where each row lies on that."""
    index = np.unravel_index(series.observed, shape)[along]
    if np.ptp(index) == 0:
        return None, np.ravel(index)[:1]
    for axis in range(index.ndim):
        rows = np.moveaxis(index, axis, 0).reshape(index.shape[axis], -1)
        if (rows == rows[:, :1]).all() and len(np.unique(rows)) == len(rows):
            return axis, rows[:, 0]
    return None


def _orders(problem: Problem, series: dict[str, Series], names: Sequence[str]) -> Iterator[Order]:
    """Site after site; then along each axis of the arguments, either way, the sites abreast or in turn."""
    shapes = {name: problem.inputs[each.path].shape for name, each in series.items()}
    yield {name: (None, np.array([rank])) for rank, name in enumerate(names)}
    for sign, along in itertools.product((1, -1), range(max(map(len, shapes.values())))):
        rows = {
            name: _rows_of(each, shapes[name], min(along, len(shapes[name]) - 1)) if shapes[name] else None
            for name, each in series.items()
        }
        known = {name: found for name, found in rows.items() if found}
        for name in names:  # a site between the series goes in step with one that is as long
            shape = problem.sites[name].term_shape
            alike = ((shape.index(len(at)), at) for _, at in list(known.values()) if len(at) in shape)
            if name not in series and (found := next(alike, None)):
                known[name] = found
        if len(known) < len(names) or any(
            axis is not None and axis >= len(problem.sites[name].term_shape)
            for name, (axis, _) in known.items()
        ):
            continue
        # Series of different lengths may share their beginnings or their ends.
        ends = [dict.fromkeys(names, 0)]
        if len({known[name][1].max() for name in series if known[name][0] is not None}) > 1:
            ends.append({name: known[name][1].max() for name in names})
        for end, turns in itertools.product(ends, sorted({1, len(names)})):
            times = [sign * (known[name][1] - end[name]) * turns + i % turns for i, name in enumerate(names)]
            every = np.unique(np.concatenate(times))
            yield {n: (known[n][0], every.searchsorted(t)) for n, t in zip(names, times, strict=True)}


@functools.partial(jax.jit, static_argnums=(0, 1), compiler_options={"xla_backend_optimization_level": 0})
def _labels_read(program: Program, names: tuple[str, ...], arrays: Any, labels: Any) -> Any:
    """Those of the leaves of the sites' distributions; and what ``step_labels`` gives."""
    traced = distributions_of(program.recording, names, arrays)
    pairs = [Labelled(arrays[place], labels[place]) for place in sorted(arrays)]
    return [leaf.labels for leaf in interpret(traced, pairs, with_labels, constant)], *step_labels(
        traced, pairs
    )


@functools.lru_cache(maxsize=1024)
def _leaf_axes(program: Program, name: str) -> list[LeafAxes | None]:
    return leaf_axes(program.recording.abstract[name]["base"], placeholders([program.sites[name]])[name])


def _spread(ticks: np.ndarray, axis: int | None, shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(
        ticks[0] if axis is None else ticks.reshape(-1, *[1] * (len(shape) - axis - 1)), shape
    )


def _first_fault(program: Program, order: Order, labels: Sequence[np.ndarray]) -> tuple[str, int] | None:
    """A site and a row of it that reads something not yet drawn. A label is a tick, counted from one."""
    leaves = iter(labels)
    for name, (axis, ticks) in order.items():
        read = np.zeros(len(ticks))
        own = [next(leaves) for _ in jax.tree.leaves(program.recording.abstract[name]["base"])]
        for leaf, axes in zip(
            own, [()] * len(own) if axis is None else _leaf_axes(program, name), strict=True
        ):
            if axes is None:  # the distribution does not use this leaf
                continue
            if (along := None if axis is None else axes[axis]) is None:
                read = np.maximum(read, leaf.max(initial=0))
            else:
                read = np.maximum(read, np.moveaxis(leaf, along, 0).reshape(len(ticks), -1).max(1))
        if (late := read >= ticks + 1).any():
            return name, int(late.argmax())
    return None


def _turns(program: Program, name: str, axis: int | None, ticks: np.ndarray) -> Turns:
    if axis is None:
        return Turns(axis, ticks, None)
    along = tuple(axes[axis] if axes else None for axes in _leaf_axes(program, name))
    cut = can_draw_a_row(program.recording.abstract[name]["base"], program.sites[name].shape, axis, along)
    return Turns(axis, ticks, along if cut else None)


def _with_first_values(problem: Problem, name: str, axis: int | None, every: dict[str, Series]) -> Series:
    """The series with the rows before its own, if no site observes them and they could be its values."""
    series, array = every[name], problem.inputs[every[name].path]
    if axis is None:
        return series
    rows = np.moveaxis(series.positions, axis, 0)
    step = int(np.ravel(rows[1] - rows[0])[0])
    strides = [int(np.prod(array.shape[k + 1 :])) if array.shape[k] > 1 else 0 for k in range(array.ndim)]
    if step not in strides or (np.diff(rows, axis=0) != step).any():
        return series
    lead = int(np.min(np.unravel_index(rows[0], array.shape)[strides.index(step)]))
    first = np.add.outer(np.arange(-lead, 0) * step, rows[0])
    taken = (other.positions for other in every.values() if other.path == series.path)
    if (
        any(np.isin(first, positions).any() for positions in taken)
        or not np.isfinite(array.flat[first]).all()
    ):
        return series
    return Series(series.path, np.moveaxis(np.concatenate([first, rows]), 0, axis), axis, lead)


def _reached(starts: set[str], steps: dict[str, frozenset[str]]) -> set[str]:
    reached, waiting = set(starts), list(starts)
    while waiting:
        waiting += (new := steps[waiting.pop()] - reached)
        reached |= new
    return reached


def _varying(problem: Problem, series: dict[str, Series]) -> tuple[dict[Place, Any], dict[Place, Any]]:
    """The arrays that the distributions are computed from, and labels that tell which are constant."""
    paths = {each.path for each in series.values()}
    values = placeholders(site for site in problem.sites.values() if site.name not in series)
    arrays: dict[Place, Any] = {("input", path): array for path, array in problem.inputs.items()}
    arrays |= {("site", name): np.ones(kind.shape, kind.dtype) for name, kind in values.items()}
    labels = {p: np.full(a.shape, VARIES * (p[0] == "site" or p[1] in paths)) for p, a in arrays.items()}
    return arrays, labels


def find_recursion(problem: Problem, paths: dict[str, str], reads: dict[str, frozenset[str]]) -> Recursion:
    """How to draw the sites that observe the arguments at ``paths``, which other sites read as in ``reads``.

    Raises ``NoOrderError`` if that cannot be done. Call it under ``jax.enable_x64(True)``.
    """
    program, sites = problem.program, problem.sites
    series = _observed_entries(problem, paths)
    parents = {name: site.parents | reads.get(name, frozenset()) for name, site in sites.items()}
    children = {name: frozenset(other for other in sites if name in parents[other]) for name in sites}
    later = _reached(set(series), children)
    names = tuple(filter((later & _reached(set(series), parents)).__contains__, sites))
    for name in names:
        if sites[name].noisy or not np.all(problem.observations[name].mask):
            what = "takes noise from numpyro.prng_key()" if sites[name].noisy else "has masked values"
            raise NoOrderError(
                f"Site {name!r} {what}, and is in a recursion that reads argument {min(paths.values())}. "
                "Write the recursion with NumPyro's scan, and carry the value that the site returns"
            )
    arrays, blank = _varying(problem, series)
    faults = []
    for order in _orders(problem, series, names):
        labels = jax.tree.map(np.copy, blank)
        for name, (axis, ticks) in order.items():
            each = _spread(ticks + 1.0, axis, sites[name].shape)
            if name in series:
                labels["input", paths[name]].flat[series[name].positions] = each
            else:
                labels["site", name] = each
        exact, stepwise, reached = jax.tree.map(np.asarray, _labels_read(program, names, arrays, labels))
        if fault := _first_fault(program, order, exact):
            faults.append(fault)
            continue
        now = np.arange(1, 2 + max(ticks.max() for _, ticks in order.values()))
        finished = tuple(steps.searchsorted(now) for steps in reached)
        return Recursion(
            _whole_series(problem, series, order, later),
            {name: _turns(program, name, *rows) for name, rows in order.items()},
            reads,
            frozenset(later),
            None if _first_fault(program, order, stepwise) else finished,
        )
    name, row = faults[min(1, len(faults) - 1)]
    which = f"Row {row} of site {name!r}" if len(faults) > 1 and sites[name].shape else f"Site {name!r}"
    raise NoOrderError(
        f"{which} reads values of argument {paths.get(name, min(paths.values()))} that are not drawn "
        "before it, so the model is circular and cannot be simulated. Let each row read only earlier ones: "
        "replace a statistic of the whole series, such as y.var(), by a fixed number or a parameter, and "
        "pass a total such as y.sum() as its own argument"
    )


def _whole_series(
    problem: Problem, series: dict[str, Series], order: Order, later: set[str]
) -> dict[str, Series]:
    """With their first values, unless a prior reads those: it would change with them."""
    priors = [site.name for site in problem.program.of_kind("latent") if site.name not in later]
    fixed = problem.program.inputs_read(priors, "base")
    return {
        name: each if each.path in fixed else _with_first_values(problem, name, order[name][0], series)
        for name, each in series.items()
    }
