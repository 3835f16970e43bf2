"""NumPyro's NUTS, compiled once for each model, with ArviZ's diagnostics."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.hmc import hmc

from ts_ppl._core.progress import progress
from ts_ppl._core.seeds import key_words
from ts_ppl.inference.climb import Climbers
from ts_ppl.inference.modes import INCOMPLETE, Modes
from ts_ppl.inference.sample import Sample
from ts_ppl.inference.target import Target, log_density
from ts_ppl.model.program import Program

METHOD = "NUTS"
_WORST_R_HAT, _STUCK_R_HAT = 1.01, 1.1
_LEAST_EFFECTS = 8
_LEAST_BFMI = 0.3
_STATS = ("energy", "diverging", "lp", "n_steps")


@dataclass(frozen=True)
class Settings:
    num_warmup: int = 500
    num_samples: int = 1000
    num_chains: int = 4
    target_accept_prob: float = 0.8
    max_tree_depth: int = 10
    dense_mass: bool = False
    thinning: int = 1


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def _chain(
    program: Program,
    num_warmup: int,
    num_samples: int,
    max_tree_depth: int,
    dense_mass: bool,
    inputs: Any,
    key: Any,
    origin: Any,
    frame: Any,
    start: Any,
    acceptance: Any,
    thinning: Any,
) -> tuple[Any, Any]:
    """One chain over z, for the point ``origin + frame @ z``. A vector stands for a diagonal frame."""

    def place(z: Any) -> Any:
        return origin + (frame @ z if frame.ndim == 2 else frame * z)

    begin, advance = hmc(lambda z: -log_density(program, inputs, place(z)), algo="NUTS")
    state = begin(
        start,
        num_warmup,
        target_accept_prob=acceptance,
        max_tree_depth=max_tree_depth,
        dense_mass=dense_mass,
        trajectory_length=None,
        rng_key=jax.random.wrap_key_data(key),
    )

    # One loop for the warm-up and the draws, so that the kernel is compiled once.
    def step(i: Any, carry: Any) -> Any:
        state, points, stats = carry
        state, slot = advance(state), jnp.maximum(i - num_warmup, 0) // thinning
        diverged = (i >= num_warmup) * (state.diverging + stats[slot, 1])
        record = jnp.stack([state.energy, diverged, -state.potential_energy, state.num_steps])
        return state, points.at[slot].set(place(state.z)), stats.at[slot].set(record)

    empty = jnp.zeros((num_samples, len(start))), jnp.zeros((num_samples, len(_STATS)))
    return jax.lax.fori_loop(0, num_warmup + num_samples * thinning, step, (state, *empty))[1:]


def _launches(target: Target, modes: Modes, count: int, rng: np.random.Generator) -> list[tuple[Any, ...]]:
    """Each chain's origin, frame and first position in that frame.

    Chains start apart, and at every mode that matters, so that R-hat shows a failure to mix. A mode's frame
    spares the warm-up from parameters of very unequal scales. A funnel has no mode, and gets plain starts.
    """
    peaks: Climbers = modes.peaks[modes.peaks.converged]
    if len(peaks):
        masses = modes.log_masses[modes.peaks.converged]
        peaks = peaks[np.arange(count) % (masses > masses[0] - np.log(1000)).sum()]
        starts = rng.normal(size=(count, 1, target.dimension)) * 1.5
        possible = np.isfinite(target(peaks.members, peaks.points[:, None] + starts @ peaks.frames.mT))
        return list(zip(peaks.points, peaks.frames, starts[:, 0] * possible, strict=True))
    plain = modes.fallback[np.argsort(-modes.fallback.heights)]
    plain = plain[np.arange(count) % np.isfinite(plain.heights).sum()]
    return [
        (point, frame, np.zeros_like(point)) for point, frame in zip(plain.points, plain.frames, strict=True)
    ]


def _run(target: Target, member: int, modes: Modes, settings: Settings, rng: np.random.Generator) -> Sample:
    inputs, program = target.group.inputs(member), target.group.program
    fixed = settings.num_warmup, settings.num_samples, settings.max_tree_depth, settings.dense_mass
    tuning = settings.target_accept_prob, settings.thinning
    launches = _launches(target, modes, settings.num_chains, rng)
    jobs = [(inputs, key_words(rng), *launch, *tuning) for launch in launches]
    with jax.enable_x64(True):  # compiled here, because NumPyro cannot trace a model in two threads at once
        compiled = _chain.lower(program, *fixed, *jobs[0]).compile()

    def run(job: tuple[Any, ...]) -> Any:
        with jax.enable_x64(True):
            return jax.device_get(compiled(*job))

    chains = []
    with ThreadPoolExecutor(os.cpu_count()) as pool, progress(METHOD, len(jobs), "chains") as bar:
        for chain in pool.map(run, jobs):
            chains.append(chain)
            bar.update()
    points, records = map(np.concatenate, zip(*chains, strict=True))
    values = target.with_values(np.array([member]), points[None])[1][0]
    stats = dict(zip(_STATS, records.T, strict=True))
    ess, diagnostics = _diagnose(np.column_stack([values, stats["lp"]]), stats, settings)
    stats |= {"diverging": stats["diverging"] > 0, "n_steps": stats["n_steps"].astype(int)}
    weights = np.full(len(points), 1 / len(points))
    return Sample(target, member, METHOD, points, values, weights, ess, diagnostics, "", len(chains), stats)


@np.errstate(all="ignore")
def _diagnose(
    series: np.ndarray, stats: dict[str, Any], settings: Settings
) -> tuple[float, dict[str, float]]:
    """The least bulk effective size and the worst diagnostics. ``series`` ends with the log density."""
    from arviz_stats.base import array_stats

    # Constant entries, such as the zeros of a Cholesky factor, have no diagnostics.
    moving = np.ptp(series, axis=0) > 1e-14 * np.abs(series).max(0)
    chains = series.T[moving].reshape(-1, settings.num_chains, settings.num_samples)
    diagnostics = {
        "r_hat": np.inf,
        "ess_tail": 1.0,
        "divergences": stats["diverging"].sum(),
        "bfmi": array_stats.bfmi(stats["energy"].reshape(settings.num_chains, -1)).min(),
        "target_accept_prob": settings.target_accept_prob,
    }
    ess = 1.0
    if moving[:-1].any():
        reported, half = chains[: moving[:-1].sum()], settings.num_samples // 2
        ess = array_stats.ess(reported).min()
        diagnostics["ess_tail"] = array_stats.ess(reported, method="tail", prob=(0.05, 0.95)).min()
        # ArviZ wants two chains or more.
        halves = chains if settings.num_chains > 1 else chains[..., : 2 * half].reshape(-1, 2, half)
        diagnostics["r_hat"] = array_stats.rhat(halves).max()
    return float(ess), {name: float(value) for name, value in diagnostics.items()}


def _faults(sample: Sample, modes: Modes) -> str:
    found, faults = sample.diagnostics, []
    if found["divergences"]:
        faults.append(
            f"{found['divergences']:.0f} transitions diverged at a target acceptance of "
            f"{found['target_accept_prob']:g}. Use a non-centred form for a hierarchy, or ts.weighted if the "
            "data's support depends on a parameter."
        )
    if not found["r_hat"] <= _WORST_R_HAT:
        advice = "The posterior has several modes; ts.posterior weights them."
        advice = advice if modes.substantial > 1 else "Draw more, and check that the posterior is proper."
        faults.append(f"The chains disagree (R-hat is {found['r_hat']:.3f}, above {_WORST_R_HAT}). {advice}")
    elif not (least := min(sample.ess, found["ess_tail"])) >= 100 * min(sample.chains, 4):
        faults.append(f"The chains are worth only {least:.0f} independent draws. Raise num_samples.")
    if found["bfmi"] < _LEAST_BFMI:
        faults.append(
            f"The chains explore the energy poorly (BFMI is {found['bfmi']:.2f}, below {_LEAST_BFMI}). "
            "Reparameterise the model."
        )
    if not modes.complete:
        faults.append(INCOMPLETE)
    return " ".join(faults)


def run_nuts(
    target: Target, member: int, modes: Modes, settings: Settings, rng: np.random.Generator
) -> Sample:
    """One data set's chains, from the modes unless those mislead."""
    latents = {site.name for site in target.problem.program.latents if not site.discrete}
    sites = [target.problem.sites[name] for name in latents]
    # The joint mode of a hierarchy may lie deep in a funnel's neck, and its frame then fits nowhere else.
    if modes.peaks.converged.any() and any(s.size >= _LEAST_EFFECTS and s.parents & latents for s in sites):
        plain = replace(modes, peaks=modes.peaks[:0], log_masses=modes.log_masses[:0])
        sample = _run_until_good(target, member, plain, settings, rng)
        if sample.diagnostics["r_hat"] < _STUCK_R_HAT:
            return sample
    return _run_until_good(target, member, modes, settings, rng)


def _run_until_good(
    target: Target, member: int, modes: Modes, settings: Settings, rng: np.random.Generator
) -> Sample:
    """Chains that are run again with smaller steps after divergences, or longer if nearly good."""
    least_bfmi = np.inf
    while True:
        sample = _run(target, member, modes, settings, rng)
        found = sample.diagnostics
        found["bfmi"] = min(found["bfmi"], least_bfmi)
        if found["divergences"] and settings.target_accept_prob < 0.99:
            settings = replace(
                settings, target_accept_prob=0.95 if settings.target_accept_prob < 0.95 else 0.99
            )
            continue
        reason = _faults(sample, modes)
        hopeful = found["r_hat"] < _STUCK_R_HAT and not found["divergences"] and found["bfmi"] >= _LEAST_BFMI
        if not (reason and hopeful and settings.thinning == 1):
            return replace(sample, reason=reason, diagnostics=found | {"modes": max(modes.substantial, 1)})
        settings, least_bfmi = replace(settings, thinning=4), found["bfmi"]  # thinning flatters BFMI
