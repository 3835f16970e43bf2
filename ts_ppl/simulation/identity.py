"""The records by which a cache recognises its model and seed, in any release."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ts_ppl.distributions.code_digest import code_digest
from ts_ppl.model.problem import Problem
from ts_ppl.model.signature import Signature, law_parts
from ts_ppl.simulation.boxes import black_boxes
from ts_ppl.simulation.cache import Cache, Record
from ts_ppl.storage.files import checksum


def require_facts(cache: Cache, topic: str, facts: Mapping[str, Any]) -> None:
    """For plain settings, which must be equal."""
    facts = json.loads(json.dumps(facts))

    def differs(record: Record) -> str | None:
        name = next((name for name in facts if facts[name] != record.facts.get(name)), None)
        return name and f"{name} is {facts[name]}, not {record.facts.get(name)}"

    cache.require(topic, lambda: Record(facts, {}), differs)


def law_digest(law: Any) -> str:
    """Of a distribution outside a model: its family, and its parameters to single precision."""
    parts = {p: own if isinstance(own, str) else np.float32(own).tolist() for p, own in law_parts(law)}
    return f"{parts['kind']} {checksum(json.dumps(parts), {})[:8]}"


def _code(problem: Problem) -> dict[str, str]:
    """By site, a digest of the user's own code that draws it."""
    found = {
        site.name: code_digest(site.family)
        for site in problem.sites.values()
        if site.family and site.family.__module__.partition(".")[0] not in ("numpyro", "ts_ppl")
    }
    return found | {name: own[0].identity for name, own in black_boxes(problem).items()}


def require_model(cache: Cache, problem: Problem, seed: int) -> None:
    """The priors, the sampling distribution, the design and the seed. Observed values do not count."""
    derived = [name for name in problem.targets if not problem.sites[name].sampled]
    signature, code = Signature.of(problem, derived), _code(problem)
    masks = {
        name: checksum("", {"mask": np.broadcast_to(found.mask, problem.sites[name].shape).astype(bool)})
        for name, found in problem.observations.items()
        if not found.mask.all()
    }

    def make() -> Record:
        sketches = {s: {path: a.tolist() for path, a in own.items()} for s, own in signature.sketches.items()}
        return Record({"labels": signature.labels, "sketches": sketches, "code": code, "masks": masks}, {})

    def differs(record: Record) -> str | None:
        facts = record.facts
        for site, digest in facts["code"].items():
            if code.get(site, digest) != digest:
                remedy = f" (if it draws as before, pass identity={digest!r} to BlackBox)"
                return (
                    f"the code that draws site {site!r}, or a value that it reads, has changed"
                    f"{remedy if site in black_boxes(problem) else ''}"
                )
        sketches = {s: {path: np.array(a) for path, a in own.items()} for s, own in facts["sketches"].items()}
        hidden = [name for name in problem.sites if masks.get(name) != facts["masks"].get(name)]
        found = Signature(facts["labels"], sketches).difference(signature)
        return found or (f"site {hidden[0]!r} hides other entries" if hidden else None)

    cache.require("model", make, differs)
    cache.require(
        "seed", lambda: Record(seed, {}), lambda record: None if record.facts == seed else "seed= has changed"
    )
