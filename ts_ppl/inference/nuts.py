"""``nuts``: NumPyro's NUTS, compiled once for each model, with ArviZ's diagnostics."""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.hmc import hmc

from ts_ppl._core.limits import require_count, require_probability
from ts_ppl._core.progress import progress
from ts_ppl._core.seeds import Seed, as_key, generator, key_words
from ts_ppl._core.threads import usable_cores
from ts_ppl.batching.batch import Batch, Group
from ts_ppl.inference.density import Coordinates, LogDensity, log_density
from ts_ppl.inference.importance import prepare_sampling
from ts_ppl.inference.search.modes import INCOMPLETE, SUBSTANTIAL, Modes, modes_or_starts
from ts_ppl.inference.solver import MOST_DRAWS, Solver, require_room_for_draws, thinned_for
from ts_ppl.model.problem import Problem
from ts_ppl.model.program import Program
from ts_ppl.results.posterior import Posterior
from ts_ppl.results.sample import Sample, gathered_angles

_METHOD = "NUTS"
_WORST_R_HAT, _STUCK_R_HAT = 1.01, 1.1
_LEAST_EFFECTS = 8
_LEAST_BFMI = 0.3
_STATS = ("energy", "diverging", "lp", "n_steps")


def nuts(
    problem: Problem | Batch,
    *,
    seed: Seed = 0,
    num_warmup: int = 500,
    num_samples: int = 1000,
    num_chains: int = 4,
    target_accept_prob: float = 0.8,
    max_tree_depth: int = 10,
    dense_mass: bool = False,
) -> Posterior:
    """The posterior from NumPyro's NUTS, whose options these are. ``num_samples`` is for each chain.

    After divergences it runs again with a target acceptance of 0.95, then 0.99. Chains that only just fail
    to mix are run once more, four times as long, and thinned to the same number of draws.
    """
    require_count("num_warmup", num_warmup, 0, MOST_DRAWS)
    require_count("num_chains", num_chains, 1, 1024)
    require_count("num_samples", num_samples, 8, MOST_DRAWS // num_chains)
    require_count("max_tree_depth", max_tree_depth, 1, 20)
    require_probability("target_accept_prob", target_accept_prob)
    require_room_for_draws(problem, num_samples * num_chains)
    chain = _ChainOptions(num_warmup, num_samples, max_tree_depth, dense_mass)
    sampler, rng = NutsSampler(chain, num_chains, target_accept_prob), generator(seed)

    def solve(group: Group, members: np.ndarray) -> Iterator[Sample | None]:
        density = LogDensity(group)
        prepare_sampling(density)
        for member, modes in zip(members, modes_or_starts(density, members, rng), strict=True):
            yield thinned_for(problem, sampler.run(density, member, modes, rng)) if modes.possible else None

    return Posterior(*Solver(_METHOD, solve, most_members=1).run(problem))


class _ChainOptions(NamedTuple):
    """Those that the compiled code depends on."""

    num_warmup: int = 500
    num_samples: int = 1000
    max_tree_depth: int = 10
    dense_mass: bool = False


class _ChainStart(NamedTuple):
    """A chain moves over z, for the point ``origin + scale @ z``. A vector stands for a diagonal scale."""

    key: np.ndarray
    origin: np.ndarray
    scale: np.ndarray
    z: np.ndarray


@dataclass(frozen=True)
class NutsSampler:
    chain: _ChainOptions = _ChainOptions()  # noqa: RUF009
    num_chains: int = 4
    target_accept_prob: float = 0.8
    thinning: int = 1

    def run(self, density: LogDensity, member: int, modes: Modes, rng: np.random.Generator) -> Sample:
        """One data set's chains, from the modes unless those mislead."""
        density = replace(density, periodic=True)
        maxima, starts = (each.in_turns(density.in_turns) for each in (modes.maxima, modes.starts))
        modes = replace(modes, maxima=maxima, starts=starts)
        # The joint mode of a hierarchy may lie deep in a funnel's neck, and its scale then fits nowhere else.
        if modes.maxima.converged.any() and _is_hierarchical(density.problem.program):
            no_modes = replace(modes, maxima=modes.maxima[:0], log_masses=modes.log_masses[:0])
            sample = self._run_until_good(density, member, no_modes, rng)
            if sample.diagnostics["r_hat"] < _STUCK_R_HAT:
                return sample
        return self._run_until_good(density, member, modes, rng)

    def _run_until_good(
        self, density: LogDensity, member: int, modes: Modes, rng: np.random.Generator
    ) -> Sample:
        """Chains that are run again with smaller steps after divergences, or longer if nearly good."""
        sampler, least_bfmi = self, np.inf
        while True:
            sample = sampler._run_once(density, member, _chain_starts(density, modes, self.num_chains, rng))
            checks = sample.diagnostics
            checks["bfmi"] = min(checks["bfmi"], least_bfmi)
            if checks["divergences"] and sampler.target_accept_prob < 0.99:
                higher = 0.95 if sampler.target_accept_prob < 0.95 else 0.99
                sampler = replace(sampler, target_accept_prob=higher)
                continue
            reason = _faults(sample, modes)
            hopeful = checks["r_hat"] < _STUCK_R_HAT and checks["bfmi"] >= _LEAST_BFMI
            if not reason or not hopeful or checks["divergences"] or sampler.thinning > 1:
                return replace(
                    sample, reason=reason, diagnostics=checks | {"modes": max(modes.num_substantial, 1)}
                )
            sampler, least_bfmi = replace(sampler, thinning=4), checks["bfmi"]  # thinning flatters BFMI

    def _run_once(self, density: LogDensity, member: int, starts: list[_ChainStart]) -> Sample:
        inputs, tuning = density.group.inputs(member), (self.target_accept_prob, self.thinning)
        model = density.group.program, density.coordinates
        with jax.enable_x64(True):  # compiled here, once for all the threads
            compiled = _chain.lower(model, self.chain, inputs, starts[0], tuning).compile()

        def run(start: _ChainStart) -> Any:
            with jax.enable_x64(True):
                return jax.device_get(compiled(inputs, start, tuning))

        chains = []
        with ThreadPoolExecutor(usable_cores()) as pool, progress(_METHOD, len(starts), "chains") as bar:
            for chain in pool.map(run, starts):
                chains.append(chain)
                bar.update()
        points, records = map(np.concatenate, zip(*chains, strict=True))
        values = density.with_values(np.array([member]), points[None])[1][0]
        weights = np.full(len(points), 1 / len(points))
        values = gathered_angles(values, weights, density.angle_centres)
        stats = dict(zip(_STATS, records.T, strict=True))
        ess, diagnostics = self._diagnose(values, stats)
        stats |= {"diverging": stats["diverging"] > 0, "n_steps": stats["n_steps"].astype(int)}
        return Sample(
            density, member, _METHOD, points, values, weights, ess, diagnostics, "", len(chains), stats
        )

    @np.errstate(all="ignore")
    def _diagnose(self, values: np.ndarray, stats: dict[str, Any]) -> tuple[float, dict[str, float]]:
        """The least bulk effective size and the worst diagnostics. R-hat also covers the log density."""
        from arviz_stats.base import array_stats

        series = np.column_stack([values, stats["lp"]])
        # Constant entries, such as the zeros of a Cholesky factor, have no diagnostics.
        moving = np.ptp(series, axis=0) > 1e-14 * np.abs(series).max(0)
        chains = series.T[moving].reshape(-1, self.num_chains, self.chain.num_samples)
        diagnostics = {
            "r_hat": np.inf,
            "ess_tail": 1.0,
            "divergences": stats["diverging"].sum(),
            "bfmi": array_stats.bfmi(stats["energy"].reshape(self.num_chains, -1)).min(),
            "target_accept_prob": self.target_accept_prob,
        }
        ess = 1.0
        if moving[:-1].any():
            reported, half = chains[: moving[:-1].sum()], self.chain.num_samples // 2
            ess = array_stats.ess(reported).min()
            diagnostics["ess_tail"] = array_stats.ess(reported, method="tail", prob=(0.05, 0.95)).min()
            # ArviZ wants two chains or more.
            halves = chains if self.num_chains > 1 else chains[..., : 2 * half].reshape(-1, 2, half)
            diagnostics["r_hat"] = array_stats.rhat(halves).max()
        return float(ess), {name: float(value) for name, value in diagnostics.items()}


def _is_hierarchical(program: Program) -> bool:
    latents = {site.name: site for site in program.latents if not site.discrete}
    return any(site.size >= _LEAST_EFFECTS and site.parents & latents.keys() for site in latents.values())


def _chain_starts(
    density: LogDensity, modes: Modes, count: int, rng: np.random.Generator
) -> list[_ChainStart]:
    """Chains start apart, and at every mode that matters, so that R-hat shows a failure to mix.

    A mode's scale spares the warm-up from parameters of very unequal sizes. A funnel has no mode, and its
    chains start where the searches did.
    """
    if (smooth := modes.maxima.converged).any():
        log_masses = modes.log_masses[smooth]
        origins = modes.maxima[smooth][np.arange(count) % (log_masses > log_masses[0] + SUBSTANTIAL).sum()]
        z = rng.normal(size=(count, 1, density.dimension)) * 1.5
        z = z[:, 0] * np.isfinite(density(origins.members, origins.displaced(z)))
    else:
        origins = modes.starts[np.argsort(-modes.starts.log_densities)]
        origins = origins[np.arange(count) % np.isfinite(origins.log_densities).sum()]
        z = np.zeros_like(origins.points)
    return [_ChainStart(key_words(rng), origins.points[i], origins.scales[i], z[i]) for i in range(count)]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _chain(
    model: tuple[Program, Coordinates],
    options: _ChainOptions,
    inputs: Any,
    start: _ChainStart,
    tuning: tuple[float, int],
) -> tuple[Any, Any]:
    """One chain's points and ``_STATS``. ``tuning`` holds the target acceptance and the thinning."""
    (program, coordinates), (target_accept_prob, thinning) = model, tuning

    def point(z: Any) -> Any:
        return start.origin + (start.scale @ z if start.scale.ndim == 2 else start.scale * z)

    init_kernel, sample_kernel = hmc(
        lambda z: -log_density(program, inputs, point(z), True, coordinates), algo="NUTS"
    )
    state = init_kernel(
        start.z,
        options.num_warmup,
        target_accept_prob=target_accept_prob,
        max_tree_depth=options.max_tree_depth,
        dense_mass=options.dense_mass,
        trajectory_length=None,
        rng_key=as_key(start.key),
    )

    # One loop for the warm-up and the draws, so that the kernel is compiled once.
    def step(i: Any, carry: Any) -> Any:
        state, points, stats = carry
        state, slot = sample_kernel(state), jnp.maximum(i - options.num_warmup, 0) // thinning
        diverged = (i >= options.num_warmup) * (state.diverging + stats[slot, 1])
        record = jnp.stack([state.energy, diverged, -state.potential_energy, state.num_steps])
        return state, points.at[slot].set(point(state.z)), stats.at[slot].set(record)

    empty = jnp.zeros((options.num_samples, len(start.z))), jnp.zeros((options.num_samples, len(_STATS)))
    steps = options.num_warmup + options.num_samples * thinning
    return jax.lax.fori_loop(0, steps, step, (state, *empty))[1:]


def _faults(sample: Sample, modes: Modes) -> str:
    checks, faults = sample.diagnostics, []
    if checks["divergences"]:
        hierarchy = sample.likelihood.group.problem.program.has_hierarchy
        remedy = "Use a non-centred form for the hierarchy, or" if hierarchy else "Reparameterise, or use"
        faults.append(
            f"{checks['divergences']:.0f} transitions diverged at a target acceptance of "
            f"{checks['target_accept_prob']:g}. {remedy} ts.weighted if the data's support depends on a "
            "parameter."
        )
    if not checks["r_hat"] <= _WORST_R_HAT:
        advice = "The posterior has several modes; ts.posterior weights them."
        advice = advice if modes.num_substantial > 1 else "Draw more, and check that the posterior is proper."
        faults.append(f"The chains disagree (R-hat is {checks['r_hat']:.3f}, above {_WORST_R_HAT}). {advice}")
    elif not (least := min(sample.ess, checks["ess_tail"])) >= 100 * min(sample.chains, 4):
        faults.append(f"The chains are worth only {least:.0f} independent draws. Raise num_samples.")
    if checks["bfmi"] < _LEAST_BFMI:
        faults.append(
            f"The chains explore the energy poorly (BFMI is {checks['bfmi']:.2f}, below {_LEAST_BFMI}). "
            "Reparameterise the model."
        )
    if not modes.complete:
        faults.append(INCOMPLETE)
    return " ".join(faults)
