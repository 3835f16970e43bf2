"""Which latent sites are the parameters of the likelihood, and which are random effects."""

from ts_ppl.model.problem import Problem
from ts_ppl.model.program import Program
from ts_ppl.model.roles import local_sites
from ts_ppl.model.sites import Site


def _read_by_likelihood(program: Program) -> set[str]:
    return set().union(*(site.parents for site in program.of_kind("data", "factor")))


def parameters(program: Program) -> list[Site]:
    """The latent sites, without predictions: draws that depend on other sites and reach no data."""
    reaching = _read_by_likelihood(program)
    for site in reversed(program.latents):
        if site.name in reaching:
            reaching |= site.parents
    return [site for site in program.latents if site.name in reaching or not site.parents]


def random_effects(problem: Problem) -> list[Site]:
    """The latent sites that the likelihood of the other parameters has to sum or integrate out.

    Maximising over them does not give the MLE, and holding them fixed does not give its bound.
    """
    program = problem.program
    sites, read = parameters(program), _read_by_likelihood(program)
    names = {site.name for site in sites}
    size = sum(site.size for site in program.of_kind("data"))
    # With ten observations each and a fixed prior, group means count as parameters.
    local = {site.name for site in local_sites(program) if not site.joint and 10 * site.size > size} & names
    reported = set(problem.targets).union(
        *(site.parents for site in program.of_kind("deterministic") if site.name in problem.targets)
    )

    def is_effect(site: Site) -> bool:
        has_hyperparameter = bool((site.parents & names) - read - {site.name})
        per_row = site.scanned or (site.name in local and local != names)
        per_group = any(site.dims) and site.name not in reported
        return site.discrete or has_hyperparameter or per_row or per_group

    return [site for site in sites if is_effect(site)]
