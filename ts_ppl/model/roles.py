"""Which sites are the data, which are estimated, and which are nuisance."""

from collections.abc import Sequence

from ts_ppl._core.errors import ModelError
from ts_ppl.model.program import Program
from ts_ppl.model.sites import Site

# The helper sites of NumPyro's reparameterisers, which leave the user's name on a deterministic site.
_HELPER_SUFFIXES = ("_decentered", "_base", "_unwrapped", "_normal")


def _known(program: Program, names: Sequence[str], option: str) -> None:
    for name in names:
        if name not in program.sites:
            raise ModelError(
                f"{option}= names {name!r}, which is no site. Choose from {list(program.sites)}."
            )


def choose_data(program: Program, named: Sequence[str] | None) -> tuple[str, ...]:
    if named is not None:
        _known(program, named, "data")
        return tuple(named)
    if not program.of_kind("data", "factor"):
        raise ModelError(
            f"The model has no data site: none of {list(program.sites)} is observed. Pass the data with "
            "obs=, or name the site with @ts.simulator(data=[...]) to train before any data exist."
        )
    return tuple(site.name for site in program.of_kind("data"))


def local_sites(program: Program) -> list[Site]:
    """Latent and deterministic sites with one entry per row of the data, or per step of a scan."""
    data = [site for site in program.of_kind("data") if site.shape]

    def is_local(site: Site) -> bool:
        if site.scanned or program.is_imputed(site):
            return True
        if not site.shape or site.shape[0] == 1:
            return False
        plate = site.dims[0]
        # Without plates only the length tells; latent noise may run a few lags longer than the series.
        return any(
            plate == rows.dims[0] if plate and rows.dims[0] else 0 <= site.shape[0] - rows.shape[0] <= lags
            for rows in data
            for lags in [0 if rows.sampled and rows.shape[0] < 100 else min(rows.shape[0] // 10, 20)]
        )

    return [site for site in program.of_kind("latent", "deterministic") if is_local(site)]


def choose_targets(program: Program, named: Sequence[str] | None) -> tuple[str, ...]:
    if named is not None:
        _known(program, named, "targets")
        for name in named:
            if (kind := program.sites[name].kind) not in ("latent", "deterministic"):
                raise ModelError(
                    f"targets= names {name!r}, a {kind} site. Name latent or deterministic sites."
                )
        targets = list(named)
    else:
        derived = {site.name for site in program.of_kind("deterministic")}
        helpers = {name + suffix for name in derived for suffix in _HELPER_SUFFIXES}
        latents = {site.name for site in program.latents}
        targets = [
            site.name
            for site in program.sites.values()
            if site.name not in helpers
            and (
                (site.name in latents and not site.discrete)
                or (site.name in derived and site.parents and site.parents <= latents)
            )
        ]
        # Fitted values per row would swamp every table, so they are reported only on request.
        per_row = {s.name for s in local_sites(program) if s.kind == "deterministic"}
        per_row -= {name for name in derived if any(name + s in latents for s in _HELPER_SUFFIXES)}
        targets = [name for name in targets if name not in per_row or program.sites[name].size <= 16]
    if not targets:
        raise ModelError(
            f"The model has nothing to estimate: none of {list(program.sites)} is a continuous latent site. "
            "Give each parameter a prior with numpyro.sample, or name sites with "
            "@ts.simulator(targets=[...])."
        )
    return tuple(targets)
