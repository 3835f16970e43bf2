"""The sites of a problem that are drawn by the user's own code."""

import threading
from collections.abc import Container
from typing import Any
from weakref import WeakKeyDictionary

import jax

from ts_ppl.distributions import BlackBox
from ts_ppl.model.execution import unwrap
from ts_ppl.model.problem import Problem

# NumPyro's handler stack is global, so only one thread at a time may run a model.
tracing = threading.RLock()
_found: WeakKeyDictionary[Problem, dict[str, list[BlackBox]]] = WeakKeyDictionary()


def boxes_in(law: Any) -> list[BlackBox]:
    leaves = jax.tree.leaves(law, is_leaf=lambda node: isinstance(node, BlackBox))
    return [leaf for leaf in leaves if isinstance(leaf, BlackBox)]


def black_boxes(problem: Problem) -> dict[str, list[BlackBox]]:
    """In program order, each site whose law is or wraps a ``BlackBox``. Parameters are mere placeholders."""

    def look() -> None:
        trace = problem.program.trace(problem.inputs, {})
        laws = {name: unwrap(trace[name]["fn"])[0] for name, site in problem.sites.items() if site.sampled}
        _found[problem] = {name: own for name, law in laws.items() if (own := boxes_in(law))}

    with tracing, jax.enable_x64(True):
        if problem not in _found:
            jax.make_jaxpr(look)()
        return _found[problem]


def ancestors(problem: Problem, names: tuple[str, ...], known: Container[str] = ()) -> set[str]:
    """``names`` and all the sites that they are drawn from, short of the ``known`` ones."""
    found: set[str] = set()
    waiting = list(names)
    while waiting:
        if (name := waiting.pop()) not in found and name not in known:
            found.add(name)
            waiting += problem.sites[name].parents
    return found
