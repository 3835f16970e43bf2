"""The records by which a cache recognises its model and seed, in any release."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ts_ppl.distributions.inspection import parts_of
from ts_ppl.distributions.traced import TracedDistribution
from ts_ppl.model.problem import Problem
from ts_ppl.simulation.boxes import changed_box
from ts_ppl.simulation.cache import Cache, Record
from ts_ppl.simulation.probe_signature import ProbeSignature
from ts_ppl.simulation.signature import Signature, is_box_identity
from ts_ppl.storage.files import checksum


def require_facts(cache: Cache, topic: str, facts: Mapping[str, Any]) -> None:
    """For plain settings, which must be equal."""
    facts = json.loads(json.dumps(facts))

    def differs(record: Record) -> str | None:
        name = next((name for name in facts if facts[name] != record.facts.get(name)), None)
        return name and f"{name} is {facts[name]}, not {record.facts.get(name)}"

    cache.require(topic, lambda: Record(facts, {}), differs)


def distribution_digest(distribution: Any) -> str:
    """Of a distribution outside a model: its family, and its parameters to single precision."""
    labels, arrays, _ = parts_of(distribution)
    parts: dict[str, Any] = {}
    for path, label in labels.items():
        parts[path] = label
        if (name := path.removesuffix(".kind")) in arrays:
            parts[name] = np.asarray(arrays[name], np.float32).tolist()
    return f"{labels['kind']} {checksum(json.dumps(parts), {})[:8]}"


def _record(signature: Signature, facts: dict[str, Any]) -> Record:
    arrays = {json.dumps([name]): points for name, points in signature.points.items()}
    arrays |= {json.dumps([n, path]): a for n, sums in signature.sums.items() for path, a in sums.items()}
    return Record({"labels": signature.labels} | facts, arrays)


def _signature(record: Record) -> Signature | ProbeSignature:
    labels = record.facts["labels"]
    if sketches := record.facts.get("sketches"):
        return ProbeSignature(
            labels, {n: {p: np.array(a) for p, a in s.items()} for n, s in sketches.items()}
        )
    signature = Signature(labels, {}, {name: {} for name in labels})
    for (name, *path), array in zip(map(json.loads, record.arrays), record.arrays.values(), strict=True):
        (signature.sums[name] if path else signature.points)[path[0] if path else name] = array
    return signature


def _identities(record: Record) -> dict[str, list[str]]:
    """By site, the ``identity=`` of each box; ``"None"`` where it had none."""
    labels = record.facts["labels"].items()
    return {site: [label for path, label in parts.items() if is_box_identity(path)] for site, parts in labels}


def _settings(problem: Problem) -> dict[str, list[str]]:
    return {site: [box.settings for box in boxes] for site, boxes in problem.program.black_boxes.items()}


def _doubt(problem: Problem, record: Record) -> str | None:
    """What to say if stored draws cannot be made again; None if there is no need to try."""
    program, name = problem.program, record.checksum[:16]
    settings = _settings(problem)
    stored_settings = record.facts.get("settings", settings)
    for site, stored in _identities(record).items():
        for box, identity in zip(program.black_boxes.get(site, ()), stored, strict=False):
            if box.identity not in (identity, name) or stored_settings.get(site) != settings[site]:
                return changed_box(site, name if identity == "None" else identity)
    # A format-1 record does not show what a distribution of the user's own draws.
    bases = (message.get("base") for message in program.recording.abstract.values())
    unseen = "sketches" in record.facts and any(isinstance(base, TracedDistribution) for base in bases)
    return "the code that draws its sites has changed" if unseen or program.has_callbacks else None


def require_model(cache: Cache, problem: Problem, seed: int) -> None:
    """The priors, the sampling distribution, the design and the seed. Observed values do not count."""
    masks = {
        name: checksum("", {"mask": np.broadcast_to(seen.mask, problem.sites[name].shape).astype(bool)})
        for name, seen in problem.observations.items()
        if not seen.mask.all()
    }

    def differs(record: Record) -> str | None:
        if clause := _signature(record).difference(problem, problem.targets):
            return clause
        for site, stored in _identities(record).items():
            for box, identity in zip(problem.program.black_boxes.get(site, ()), stored, strict=False):
                if identity != "None" and box.identity not in (None, identity):
                    return changed_box(site, identity)
        hidden = [name for name in problem.sites if masks.get(name) != record.facts["masks"].get(name)]
        return f"site {hidden[0]!r} hides other entries" if hidden else None

    facts = {"masks": masks, "settings": _settings(problem)}
    record = cache.require("model", lambda: _record(Signature.of(problem, problem.targets), facts), differs)
    cache.doubt = _doubt(problem, record)
    cache.require(
        "seed", lambda: Record(seed, {}), lambda record: None if record.facts == seed else "seed= has changed"
    )
