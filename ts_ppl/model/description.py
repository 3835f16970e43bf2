"""The text that ``print(problem)`` shows."""

from ts_ppl.model.obstacles import likelihood_obstacle, simulation_obstacles
from ts_ppl.model.problem import Problem
from ts_ppl.model.sites import Site


def _role(problem: Problem, site: Site) -> str:
    if site.kind == "data":
        return "data" if site.observed else "data, not observed"
    if site.kind == "param":
        return "numpyro.param, held at its value"
    if site.name in problem.targets:
        return "target"
    return {"latent": "nuisance", "deterministic": "derived, not reported"}.get(site.kind, site.kind)


def describe(problem: Problem) -> str:
    rows = [("site", "shape", "distribution", "role")]
    for site in problem.sites.values():
        family = site.family.__name__ if site.sampled and site.family else "-"
        rows.append((site.name, str(site.shape or "scalar"), family, _role(problem, site)))
    if len(rows) > 22:
        rows[16:-4] = [(f"({len(rows) - 20} more)", "", "", "")]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"Problem {problem.name}"]
    lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    obstacles = {
        "ts.simulate, ts.train": next((found.message for found in simulation_obstacles(problem)), None),
        "ts.weighted": likelihood_obstacle(problem),
        "ts.posterior, ts.nuts, ts.mle": likelihood_obstacle(problem, gradient=True),
    }
    lines += [
        "Methods",
        *(f"  {names}: {'no. ' + why if why else 'yes'}" for names, why in obstacles.items()),
    ]
    return "\n".join(lines)
