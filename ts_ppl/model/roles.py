"""Which sites are the data, which are estimated, which are parameters, and which are random effects."""

from collections.abc import Collection, Sequence

from ts_ppl._core.errors import ModelError
from ts_ppl.model.program import Program
from ts_ppl.model.rows import local_sites
from ts_ppl.model.sites import Site


def _require_sites(program: Program, names: Sequence[str], option: str) -> None:
    for name in names:
        if name not in program.sites:
            raise ModelError(
                f"{option}= names {name!r}, which is no site. Choose from {list(program.sites)}."
            )


def choose_data(program: Program, named: Sequence[str] | None) -> tuple[str, ...]:
    if named is not None:
        _require_sites(program, named, "data")
        return tuple(named)
    if not program.of_kind("data", "factor"):
        raise ModelError(
            f"The model has no data site: none of {list(program.sites)} is observed. Pass the data with "
            "obs=, or name the site with @ts.simulator(data=[...]) to train before any data exist."
        )
    return tuple(site.name for site in program.of_kind("data"))


def _reparameterised(program: Program) -> dict[str, str]:
    """For each latent site that a reparameteriser added, the deterministic one that has the user's name."""
    derived = [site for site in program.of_kind("deterministic") if not site.part_of]
    added = (site.name for site in program.latents if site.part_of == "reparam")
    users = {name: next((site.name for site in derived if name in site.parents), None) for name in added}
    return {name: user for name, user in users.items() if user is not None}


def _default_targets(program: Program) -> list[str]:
    latents, replaced = {site.name for site in program.latents}, _reparameterised(program)
    sites = [
        site
        for site in program.sites.values()
        if (site.name in latents and not site.discrete and site.name not in replaced)
        or (site.kind == "deterministic" and not site.part_of and site.parents and site.parents <= latents)
    ]
    # Fitted values per row would swamp every table, so they are reported only on request.
    long = {s.name for s in sites if s.kind == "deterministic" and s.size > 16} - set(replaced.values())
    fitted = long and long & {site.name for site in local_sites(program)}
    return [site.name for site in sites if site.name not in fitted]


def choose_targets(program: Program, named: Sequence[str] | None) -> tuple[str, ...]:
    _require_sites(program, named or (), "targets")
    for name in named or ():
        if (kind := program.sites[name].kind) not in ("latent", "deterministic"):
            raise ModelError(f"targets= names {name!r}, a {kind} site. Name latent or deterministic sites.")
    if not (targets := _default_targets(program) if named is None else named):
        raise ModelError(
            f"The model has nothing to estimate: none of {list(program.sites)} is a continuous latent site. "
            "Give each parameter a prior with numpyro.sample, or name sites with "
            "@ts.simulator(targets=[...])."
        )
    return tuple(targets)


def _read_by_likelihood(program: Program) -> set[str]:
    return set().union(*(site.parents for site in program.of_kind("data", "factor")))


def parameters(program: Program) -> list[Site]:
    """The latent sites, without predictions: draws that depend on other sites and reach no data."""
    reaching = program.ancestors(_read_by_likelihood(program))
    return [site for site in program.latents if site.name in reaching or not site.parents]


def continuous_parameters(program: Program) -> list[Site]:
    """Those that are left when the discrete ones are summed out."""
    return [site for site in parameters(program) if not site.discrete]


def random_effects(program: Program, targets: Collection[str]) -> list[Site]:
    """The latent sites that the likelihood of the other parameters has to sum or integrate out.

    Maximising over them does not give the MLE, and holding them fixed does not give its bound.
    """
    sites, read = parameters(program), _read_by_likelihood(program)
    names = {site.name for site in sites}
    size = sum(site.size for site in program.of_kind("data"))
    # With ten observations each and a fixed prior, group means count as parameters.
    local = {site.name for site in local_sites(program) if not site.joint and 10 * site.size > size} & names
    reported = set(targets).union(*(s.parents for s in program.of_kind("deterministic") if s.name in targets))

    def is_effect(site: Site) -> bool:
        has_hyperparameter = bool((site.parents & names) - read - {site.name})
        per_row = site.scanned or (site.name in local and local != names)
        per_group = any(site.dims) and site.name not in reported
        return site.discrete or has_hyperparameter or per_row or per_group

    return [site for site in sites if is_effect(site)]
