"""Arranges the data sites as blocks of rows, and finds out what kind of rows each has."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import permutations

import numpy as np
import numpyro.distributions as dist

from ts_ppl._core.domain import Domain
from ts_ppl.distributions import BlackBox
from ts_ppl.model.generative import data_domains, data_shapes, leads
from ts_ppl.model.problem import Problem
from ts_ppl.model.rows import local_sites
from ts_ppl.model.sites import Site
from ts_ppl.model.structure import Parameter, are_exchangeable, covariances, curves, parameters_at
from ts_ppl.summaries.block import Block, Data
from ts_ppl.summaries.regression.least_squares import span
from ts_ppl.two_stage.empirical import condition_curves, empirical_domains, with_empirical_kind

_NOISE_FIELDS = {"scale", "variance", "covariance_matrix", "scale_tril"}
_NORMAL = (dist.Normal, dist.LogNormal, dist.MultivariateNormal)
_PROBE_VALUES = 2**22


def _groups(
    shapes: Mapping[str, tuple[int, ...]], masks: Mapping[str, np.ndarray], statement: Callable[[str], str]
) -> list[Block]:
    """A loop's sites share a ``statement``, and are stacked. Other sites of one length are paired."""
    loops: dict[tuple[str, tuple[int, ...]], list[str]] = {}
    for name, shape in shapes.items():
        loops.setdefault((name if name in masks else statement(name), shape), []).append(name)
    blocks = []
    paired: dict[tuple[int, bytes], list[str]] = {}
    keeps: dict[str, np.ndarray] = {}
    for (_, shape), names in loops.items():
        size = int(np.prod(shape))
        if len(names) > max(2, size):
            blocks.append(Block(tuple(names), len(names), size, stacked=True))
            continue
        for name in names:
            if name in masks:
                by_row = masks[name].reshape(len(masks[name]) if shape else 1, -1)
                if (by_row != by_row[:, :1]).any():  # holes inside rows: the entries are all that is left
                    blocks.append(Block((name,), int(by_row.sum()), kind="plain", keep=by_row.ravel()))
                    continue
                keeps[name] = by_row[:, 0]
            if size == 1 or shape[0] == 1:
                blocks.append(Block((name,), size, kind="plain"))
            else:
                paired.setdefault((shape[0], keeps[name].tobytes() if name in keeps else b""), []).append(
                    name
                )
    for (rows, _), names in paired.items():
        keep = keeps.get(names[0])
        columns = sum(int(np.prod(shapes[name][1:])) for name in names)
        blocks.append(Block(tuple(names), rows if keep is None else int(keep.sum()), columns, keep=keep))
    return [block for block in blocks if block.rows]


def _with_domain(block: Block, domains: Mapping[str, Domain], shapes: Mapping[str, tuple[int, ...]]) -> Block:
    ends = []
    for side, widen in (("low", -0.5), ("high", 0.5)):
        bounds = {
            name: np.broadcast_to(
                getattr(domains[name], side) + widen * domains[name].discrete, shapes[name]
            )[None]
            for name in block.sites
        }
        ends.append(block.read(bounds)[0])
    # Bounds that differ by row, such as binomial totals, are design: summaries of exchangeable rows never
    # meet them.
    low, high = (end[:, :1] if (end == end[:, :1]).all() else end for end in ends)
    discrete = all(domains[name].discrete for name in block.sites)
    circular = all(domains[name].circular for name in block.sites)
    return replace(block, domain=Domain(low, high, discrete=discrete, circular=circular))


def model_blocks(problem: Problem, targets: Sequence[str], draws: Callable[[], Data]) -> list[Block]:
    """The blocks of a problem. ``draws`` gives prior draws of every site, and is called only if needed."""
    shapes, masks, domains = data_shapes(problem), data_masks(problem), data_domains(problem)
    blocks = []
    for block in _groups(shapes, masks, lambda name: problem.sites[name].statement):
        block = _described(problem, _with_domain(block, domains, shapes))
        first = problem.sites[block.sites[0]]
        if any(problem.sites[n].family is BlackBox or problem.sites[n].noisy for n in block.sites):
            blocks.append(_opaque(problem, block, targets, draws()))
            continue
        # A table of scalar draws with a distribution for each cell, or with holes, is one long column.
        cells = len(block.sites) == 1 and len(first.shape) > 1 and first.sampled and not first.event_dim
        if block.kind != "plain" and not _plainly_iid(problem, block):
            block = _examined(problem, block, targets, draws())
        if cells and (block.kind == "design" or (block.kind == "plain" and block.rows > 1)):
            keep = masks[first.name].ravel() if first.name in masks else None
            block = Block(block.sites, first.size if keep is None else int(keep.sum()), keep=keep)
            block = _examined(
                problem,
                _described(problem, _with_domain(block, domains, shapes)),
                targets,
                draws(),
                first.shape,
            )
        blocks.append(block)
    return blocks + [_with_domain(block, domains, shapes) for block in _complete_rows(problem, masks)]


def _complete_rows(problem: Problem, masks: Mapping[str, np.ndarray]) -> list[Block]:
    """Sites with different masks stand apart. Where their rows depend on each other, these keep the pairs."""
    by_length: dict[int, list[Site]] = {}
    for site in map(problem.sites.__getitem__, problem.data_sites):
        if site.size > 1 and site.shape[0] > 1:
            by_length.setdefault(site.shape[0], []).append(site)
    local, blocks = {site.name for site in local_sites(problem.program)}, []
    for rows, sites in by_length.items():
        seen = np.array(
            [np.broadcast_to(masks.get(s.name, True), s.shape).reshape(rows, -1).all(1) for s in sites]
        )
        linked = any(a.name in b.parents or a.parents & b.parents & local for a, b in permutations(sites, 2))
        if linked and (seen != seen[0]).any() and (keep := np.asarray(seen.all(0))).sum() > 2:
            columns = sum(site.size for site in sites) // rows
            blocks.append(Block(tuple(site.name for site in sites), int(keep.sum()), columns, keep=keep))
    return blocks


def _opaque(problem: Problem, block: Block, targets: Sequence[str], draws: Data) -> Block:
    """A black box, or a site made of raw random numbers, shows its structure and support only in draws."""
    sample = {name: draws[name] for name in block.sites}
    declared = {name: problem.domain(name) for name in sample}
    domains = empirical_domains(sample, sample) | {
        name: domain for name, domain in declared.items() if np.isfinite(domain.low).any() or domain.discrete
    }
    block = _with_domain(block, domains, {name: problem.sites[name].shape for name in sample})
    boxes = problem.program.black_boxes
    only = boxes.get(block.sites[0], []) if len(sample) == 1 else []
    iid = bool(only) and all(box.has_iid_rows for box in only)
    if block.kind == "plain" or (iid and not problem.sites[block.sites[0]].scanned):
        return block
    inputs = (problem.inputs[path] for path in sorted(problem.program.inputs_read(block.sites, "base")))
    conditions = [values.reshape(block.rows, -1) for values in inputs if values.shape[:1] == (block.rows,)]
    known = np.hstack([np.zeros((block.rows, 0)), *conditions])
    curves = condition_curves(known) if known.size and np.isfinite(known).all() else None
    return with_empirical_kind(block, draws, {name: problem.sites[name].shape for name in targets}, curves)


def _described(problem: Problem, block: Block) -> Block:
    """``block`` with what its distribution tells. A censoring limit holds mass, so it is no bound."""
    site, domain, limits = problem.sites[block.sites[0]], block.domain, []
    if site.censored[0] and not domain.discrete:
        limits.append(domain.low)
        domain = replace(domain, low=np.array(0.0 if site.censored_positive else -np.inf))
    if site.censored[1] and not domain.discrete:
        limits.append(domain.high)
        domain = replace(domain, high=np.array(np.inf))
    normal = all(problem.sites[name].family in _NORMAL for name in block.sites)
    labels = [problem.domain(p) for p in site.parents if problem.sites[p].discrete and problem.sites[p].shape]
    counts = [int(np.max(d.high - d.low)) + 1 for d in labels if np.isfinite(d.high - d.low).all()]
    clusters = max([site.components, *counts])
    return replace(block, domain=domain, limits=tuple(limits), normal=normal, clusters=clusters)


def data_masks(problem: Problem) -> dict[str, np.ndarray]:
    """For each data site with hidden entries: which entries count."""
    masks = {
        name: problem.observations[name].mask for name in problem.data_sites if problem.sites[name].sampled
    }
    return {
        name: np.broadcast_to(mask, problem.sites[name].shape)
        for name, mask in masks.items()
        if not mask.all()
    }


def _plainly_iid(problem: Problem, block: Block) -> bool:
    return not block.stacked and all(
        problem.sites[name].shared and not problem.sites[name].parents & set(problem.data_sites)
        for name in block.sites
    )


def _examined(
    problem: Problem, block: Block, targets: Sequence[str], draws: Data, cells: tuple[int, ...] | None = None
) -> Block:
    """``block`` with its kind and design, from how the parameters of its rows or ``cells`` differ."""
    size = sum(max(site.size, site.footprint) for site in problem.sites.values())
    draws = {name: values[: max(4, _PROBE_VALUES // size)] for name, values in draws.items()}
    rows = block.rows if block.keep is None else len(block.keep)
    nuisance = [s.name for s in local_sites(problem.program) if s.kind == "latent" and s.name not in targets]
    first = {lead for name, lead in leads(problem).items() if name in block.sites}
    lengths = {(rows - lead,) for lead in (0, *first)}
    by_row = [*block.sites, *(name for name in nuisance if problem.sites[name].shape[:1] in lengths)]
    if not (block.stacked or cells or first) and are_exchangeable(problem, draws, by_row):
        return block
    # Holding the noise still leaves the part of each distribution that the covariates shape.
    noise = [name for name in (*problem.data_sites, *nuisance) if problem.sites[name].sampled]
    still = {n: np.full_like(draws[n], np.sort(draws[n], axis=None)[draws[n].size // 2]) for n in noise}
    central = {n: _pulled_in(values) for n, values in draws.items() if n not in noise}
    by_role: dict[str, list[np.ndarray]] = {}
    for values in ({**draws, **still}, {**central, **still}):
        parameters = parameters_at(problem, values)
        by_site = [parameters[name] for name in by_row]
        if first:
            by_site = [{path: _from_the_start(p, rows) for path, p in site.items()} for site in by_site]
        if block.stacked:
            paths = [path for path in by_site[0] if all(path in site for site in by_site)]
            by_site = [{path: _stacked([site[path] for site in by_site]) for path in paths}]
        if cells:
            by_site = [{path: _per_cell(parameter, cells) for path, parameter in by_site[0].items()}]
        for site_parameters in by_site:
            for name, matrix in curves(site_parameters, rows).items():
                for role in _roles(name, block):
                    by_role.setdefault(role, []).append(matrix if block.keep is None else matrix[block.keep])
    sites = [problem.sites[name] for name in block.sites]
    ordered = any(s.scanned or s.event_dim == len(s.shape) > 0 or s.name in s.parents for s in sites)
    linked = ordered or any(s.parents & set(noise) for s in sites)
    if block.stacked:
        linked = any(len(s.parents) != len(sites[0].parents) or s.parents != sites[0].parents for s in sites)
        if not linked and not by_role and len({site.family for site in sites}) == 1:
            return block
    if cells and not linked and not by_role:
        return block
    block = replace(block, kind="series" if linked else "design")
    if linked and "location" in by_role:
        # A recursion's start-up leaves faint curves that are no design.
        spread = np.nanmedian(block.domain.to_real(block.read(draws)).std(-1))
        if np.quantile(np.concatenate(by_role["location"], axis=1).std(0), 0.9) < 0.05 * spread:
            del by_role["location"]
    if "location" in by_role:
        most = max(24, 2 * sum(problem.sites[name].size for name in targets))
        block = replace(
            block, design=span(np.concatenate(by_role["location"], axis=1)[:, :2048], most)[:, 1:]
        )
    if ordered and len(sites) == 1 and block.columns == 1 and block.keep is None:
        tamed = {n: values if n in noise else _tamed(values) for n, values in draws.items()}
        block = replace(block, covariance=covariances(parameters_at(problem, tamed)[sites[0].name], rows))
    if "noise" in by_role and not ordered:
        log_scale = np.concatenate(by_role["noise"], axis=1)
        centred = log_scale - log_scale.mean(0)
        typical = np.median(centred, axis=1)
        block = replace(block, precision=np.exp(-2 * typical))
        # A random effect adds its variance to the known one, which bends the pattern.
        bent = np.column_stack([typical, typical**2]) if linked else log_scale[:, :2048]
        if linked or not np.allclose(centred, typical[:, None], atol=1e-6):
            by_role.setdefault("shape", []).append(bent)
    if "shape" in by_role and not ordered:
        block = replace(block, dispersion=span(np.concatenate(by_role["shape"], axis=1)[:, :4096], 12)[:, 1:])
    return block


def _roles(parameter: str, block: Block) -> list[str]:
    """Does a parameter move the data, scale their noise, or change their shape and so perhaps both?"""
    fields = parameter.split(".")
    additive = block.normal or not (np.isfinite(block.domain.low).any() or block.domain.discrete)
    if additive and _NOISE_FIELDS & set(fields):
        return ["noise"]
    return ["location", "shape"] if "concentration" in parameter or "df" in fields else ["location"]


def _stacked(parameters: Sequence[Parameter]) -> Parameter:
    """One parameter of each site of a loop, as that of a site with a row for each."""
    columns = [np.reshape(values, (len(values), -1))[:, 0] for values, _, _ in parameters]
    return Parameter(np.stack(columns, 1), parameters[0].link, 1)


def _from_the_start(parameter: Parameter, rows: int) -> Parameter:
    """A parameter of a series, with its first row repeated for the first values."""
    values, _, axis = parameter
    if axis is None or values.shape[axis] == 1:
        return parameter
    return parameter._replace(
        values=values.take(np.arange(values.shape[axis] - rows, values.shape[axis]).clip(0), axis)
    )


def _per_cell(parameter: Parameter, cells: tuple[int, ...]) -> Parameter:
    """A parameter broadcast over a table and flattened. A category axis comes last and is kept."""
    count, *shape = parameter.values.shape
    values = parameter.values.reshape(count, *(1,) * (len(cells) - len(shape)), *shape[: len(cells)], -1)
    if any(a not in (1, b) for a, b in zip(values.shape[1:], cells, strict=False)):
        return parameter._replace(row_axis=None)
    spread = np.broadcast_to(values, (count, *cells, values.shape[-1]))
    return Parameter(spread.reshape(count, -1, values.shape[-1]), parameter.link, 1)


def _tamed(values: np.ndarray) -> np.ndarray:
    """Positive draws that span very many magnitudes, with most of them brought to ordinary ones."""
    if values.dtype.kind != "f" or not (values >= 0).all():
        return values
    logs = np.log(values.clip(1e-300, 1e300))
    is_moved = (logs.std(0) > 4) & (np.arange(len(values)) % 8 > 0).reshape(-1, *[1] * (values.ndim - 1))
    return np.where(is_moved, np.exp(logs * 1.5 / np.maximum(logs.std(0), 4)), values)


def _pulled_in(values: np.ndarray) -> np.ndarray:
    """Draws moved most of the way to their median, where links such as the logistic do not saturate."""
    if values.dtype.kind != "f":
        return values
    median = np.median(values, axis=0)
    return median + 0.01 * (values - median)


def recorded_blocks(sample: Data, data: Data) -> tuple[list[Block], dict[str, Domain]]:
    """Supports inferred from recorded ``data``, and blocks from a ``sample`` of the pairs."""
    shapes, domains = (
        {name: values.shape[1:] for name, values in data.items()},
        empirical_domains(sample, data),
    )
    # With no model, only their numbered names tell the sites of a loop.
    groups = _groups(shapes, {}, lambda name: re.sub(r"\d+", "0", name))
    blocks = [_with_domain(block, domains, shapes) for block in groups]
    parameters = {name: values.shape[1:] for name, values in sample.items() if name not in data}
    return [b if b.kind == "plain" else with_empirical_kind(b, sample, parameters) for b in blocks], domains
