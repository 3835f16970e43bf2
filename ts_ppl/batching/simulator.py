"""``simulator``: a NumPyro model that can be bound to data, one data set or many."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

from ts_ppl.batching.batch import Batch
from ts_ppl.model.arguments import Arguments
from ts_ppl.model.problem import Declaration, Problem
from ts_ppl.model.requirements import is_only_simulated, likelihood_refusal, simulation_refusals
from ts_ppl.model.sites import Site


class Simulator(Declaration):
    """A NumPyro model with a ``bind`` method. Calling it runs the model as before."""

    def __init__(self, model: Callable[..., Any], targets: Sequence[str] | None, data: Sequence[str] | None):
        if not callable(model):
            raise TypeError(f"ts.simulator takes a NumPyro model, which is a function, not {model!r}.")
        functools.update_wrapper(self, model, updated=())
        self.model = model
        self.targets = [targets] if isinstance(targets, str) else targets
        self.data = [data] if isinstance(data, str) else data

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> "Simulator":
        return self if instance is None else self.with_model(self.model.__get__(instance, owner))

    def bind(self, /, *args: Any, **kwargs: Any) -> Problem:
        """The model as it is now, with these arguments.

        Raises ``DataError`` or ``ModelError`` if they cannot be used.
        """
        return Problem.bind(self, Arguments.bind(self.model, args, kwargs))

    def with_model(self, model: Callable[..., Any]) -> "Simulator":
        return Simulator(model, self.targets, self.data)

    def batch_of(self, problem: Problem, arguments: Mapping[str, Any]) -> Batch:
        return Batch.of(problem, arguments)

    def describe(self, problem: Problem) -> str:
        rows = [("site", "shape", "distribution", "role")]
        for site in problem.sites.values():
            family = site.family.__name__ if site.sampled and site.family else "-"
            rows.append((site.name, str(site.shape or "scalar"), family, _role(problem, site)))
        if len(rows) > 22:
            rows[16:-4] = [(f"({len(rows) - 20} more)", "", "", "")]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        refusals = {
            "ts.simulate, ts.train": next(
                (refusal.message for refusal in simulation_refusals(problem)), None
            ),
            "ts.weighted": likelihood_refusal(problem),
            "ts.posterior, ts.nuts, ts.mle": likelihood_refusal(problem, gradient=True),
        }
        if is_only_simulated(problem):
            refusals["ts.nuts, ts.mle"] = refusals.pop("ts.posterior, ts.nuts, ts.mle")
            refusals["ts.posterior, by simulation"] = None
        table = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        methods = [f"  {names}: {'no. ' + why if why else 'yes'}" for names, why in refusals.items()]
        return "\n".join([f"Problem {problem.name}", *table, "Methods", *methods])


def _role(problem: Problem, site: Site) -> str:
    if site.kind == "data":
        return "data" if site.observed else "data, not observed"
    if site.kind == "param":
        return "numpyro.param, held at its value"
    if site.name in problem.targets:
        return "target"
    return {"latent": "nuisance", "deterministic": "derived, not reported"}.get(site.kind, site.kind)


@overload
def simulator(
    model: Callable[..., Any], *, targets: Sequence[str] | None = None, data: Sequence[str] | None = None
) -> Simulator: ...
@overload
def simulator(
    *, targets: Sequence[str] | None = None, data: Sequence[str] | None = None
) -> Callable[[Callable[..., Any]], Simulator]: ...
def simulator(
    model: Callable[..., Any] | None = None,
    *,
    targets: Sequence[str] | None = None,
    data: Sequence[str] | None = None,
) -> Any:
    """Declare a NumPyro model as a simulator, with or without options.

    ``data`` names the sites that estimators read; the default is the observed ones. ``targets`` names the
    sites to estimate; the default is the continuous latent sites and the quantities derived from them.
    """
    if model is None:
        return lambda model: Simulator(model, targets, data)
    return Simulator(model, targets, data)
