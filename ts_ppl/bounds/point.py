"""From the values that a user names with ``at=`` to values at the latent sites."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ts_ppl._core.arrays import as_numbers
from ts_ppl._core.errors import ModelError
from ts_ppl._core.labels import unflatten
from ts_ppl.model.problem import Problem
from ts_ppl.model.program import Program

Values = dict[str, np.ndarray]
_STARTS = 8


def _checked(problem: Problem, name: str, value: Any) -> np.ndarray:
    known = [site.name for site in problem.program.of_kind("latent", "deterministic")]
    if name not in known:
        raise ModelError(
            f"at= names {name!r}, which is no latent or deterministic site. Choose from {known}."
        )
    array, shape = as_numbers(value), problem.sites[name].shape
    if array is None or not np.isfinite(array).all():
        raise ModelError(f"at= needs finite numbers for site {name!r}, not {value!r}.")
    if array.ndim and array.shape != shape:
        raise ModelError(f"at= gives site {name!r} a value of shape {array.shape}. Give it shape {shape}.")
    return np.broadcast_to(array, shape).astype(int if problem.sites[name].discrete else float)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _misfit(
    program: Program, unknown: tuple[str, ...], inputs: Any, given: Any, wanted: Any, free: jax.Array
) -> tuple[Any, Any]:
    """The Jacobian of the errors at the ``wanted`` sites, the errors, and the values at ``unknown`` sites."""

    def errors(free: jax.Array) -> tuple[jax.Array, Any]:
        point = unflatten(free, {name: program.sites[name].free_shape or () for name in unknown})  # type: ignore[arg-type]
        trace = program.trace(inputs, given | point, free=unknown)
        parts = []
        for name, value in wanted.items():
            size = jnp.where(value == 0, 1.0, jnp.abs(value))  # relative errors, so that units do not matter
            parts.append(jnp.ravel(jnp.arcsinh((trace[name]["value"] - value) / size)))
        flat = jnp.concatenate(parts)
        return flat, (flat, {name: trace[name]["value"] for name in unknown})

    return jax.jacfwd(errors, has_aux=True)(free)


def _solve(problem: Problem, given: Values, wanted: Values) -> Values:
    """Values for the latent sites behind the ``wanted`` deterministic ones."""
    from scipy.optimize import least_squares

    behind = set().union(*(problem.sites[name].parents for name in wanted))
    for site in reversed(problem.program.latents):  # a support may read earlier sites
        if site.name in behind and any(site.moving_bounds):
            behind |= site.parents
    unknown = tuple(name for name in problem.program.free_slices if name in behind - given.keys())
    size = sum(int(np.prod(problem.sites[name].free_shape or ())) for name in unknown)
    ambiguous = ModelError(
        f"The values of {list(wanted)} in at= do not determine the sites {sorted(behind - given.keys())} "
        "that they are computed from. Give values for those sites instead."
    )
    if behind - given.keys() - set(unknown):
        raise ambiguous

    def evaluate(free: np.ndarray) -> Any:
        with jax.enable_x64(True):
            misfit = _misfit(problem.program, unknown, problem.inputs, given, wanted, free)
        return jax.tree.map(np.asarray, misfit)

    for free in np.random.default_rng(0).normal(0, 0.5, (_STARTS if unknown else 1, size)):
        if unknown and np.isfinite(evaluate(free)[1][0]).all():
            free = least_squares(
                lambda u: evaluate(u)[1][0], free, lambda u: evaluate(u)[0], x_scale="jac", gtol=None
            ).x
        jacobian, (errors, values) = evaluate(free)
        if (np.abs(errors) < (1e-6 if len(errors) <= size else 1e-4)).all():  # a surplus value may be rounded
            lengths = np.linalg.norm(jacobian, axis=0)
            if unknown and (not lengths.all() or np.linalg.matrix_rank(jacobian / lengths, 1e-9) < size):
                raise ambiguous
            return values
    raise ModelError(
        f"No values of the latent sites {sorted(behind)} give the values of {list(wanted)} in at=. "
        "Choose values that the model can produce, or name the latent sites alone."
    )


def latent_values(problem: Problem, at: Mapping[str, Any]) -> Values:
    """The latent sites that ``at`` names, and those that the deterministic sites in it determine."""
    if not isinstance(at, Mapping):
        raise TypeError(f"A point is a dict from site names to values, not {type(at).__name__}.")
    values = {name: _checked(problem, name, value) for name, value in at.items()}
    given = {name: value for name, value in values.items() if problem.sites[name].kind == "latent"}
    wanted = {name: value for name, value in values.items() if name not in given}
    return given | _solve(problem, given, wanted) if wanted else given
