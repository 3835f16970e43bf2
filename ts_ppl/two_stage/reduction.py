"""A source's pairs reduced to summaries, wherever they are drawn. Only those travel and are cached."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from ts_ppl._core.errors import ModelError
from ts_ppl._core.labels import flatten
from ts_ppl.distributions.code_digest import code_digest
from ts_ppl.simulation.boxes import tracing
from ts_ppl.simulation.cache import Cache, Record
from ts_ppl.simulation.chunking import Chunk, cut, length, padded, spans
from ts_ppl.simulation.runner import Work
from ts_ppl.summaries.function import FunctionPart
from ts_ppl.summaries.score import ScorePart
from ts_ppl.two_stage.first_stage import FirstStage, Ranks
from ts_ppl.two_stage.sources import Source

_PROBES, _PROBE_VALUES = 8, 2**16


@dataclass(frozen=True, eq=False)
class Reduction:
    """Its chunks hold ``"targets"``, and each summary under its position."""

    source: Source
    first_stage: FirstStage
    ranks: Ranks

    def run(self, start: int, stop: int) -> Generator[Chunk, None, None]:
        source = self.source
        if source.kept and (kept := min(length(source.kept), stop)) > start:
            yield from self._reduced([cut(source.kept, slice(start, kept))], start)
            start = kept
        work = Work(
            self,
            source.grain(self.ranks),
            min(source.data_size, 128) + sum(int(np.prod(shape)) for shape in source.shapes.values()),
            source.slow,
            source.stream,
        )
        yield from source.runner.run(work, start, stop)

    def __call__(self, start: int, stop: int) -> Iterator[Chunk]:
        return self.of_one_width(self._reduced(self.source.chunks(start, stop, self.ranks), start))

    def _reduced(self, chunks: Iterable[Chunk], start: int) -> Iterator[Chunk]:
        for chunk in chunks:
            offset, start = start, start + length(chunk)
            if not self.source.slow:
                yield self._summaries(chunk)
                continue
            # A slow source's chunks can be of any size, and the last bits of a summary may depend on it.
            size = 16 if self.source.data_size <= 2**16 else 1
            for span in spans(offset, start, size):
                numbers, rows = padded(*span, size)
                yield cut(self._summaries(cut(chunk, numbers - offset)), rows)

    def _summaries(self, chunk: Chunk) -> Chunk:
        runs_model = any(isinstance(part, ScorePart) for part in self.first_stage.parts)
        with tracing if runs_model else nullcontext():
            summaries = self.first_stage.summarise(chunk, self.ranks)
        return {str(i): own for i, own in enumerate(summaries)} | {
            "targets": flatten(chunk, self.source.shapes)
        }

    def of_one_width(self, chunks: Iterable[Chunk], widths: set[int] | None = None) -> Iterator[Chunk]:
        """The same chunks, unless their widths differ from one another or from the ``widths`` seen before."""
        widths = set() if widths is None else widths
        for chunk in chunks:
            widths.add(sum(values.shape[1] for name, values in chunk.items() if name != "targets"))
            if len(widths) > 1:
                raise ModelError(
                    f"The summary {self.first_stage.description} gives {max(widths)} numbers "
                    f"for some data sets and {min(widths)} for others. Make its length fixed."
                )
            yield chunk


def require_summary(cache: Cache, source: Source, first_stage: FirstStage) -> None:
    """A cache knows its summary by the values that it gives for a few stored data sets, and by its code."""
    parts = first_stage.parts
    code = [code_digest(part.function) if isinstance(part, FunctionPart) else None for part in parts]

    def values(data: Chunk) -> list[np.ndarray]:
        return [np.asarray(part.summarise(data)) for part in parts]

    def make() -> Record:
        pairs = source.first(int(np.clip(_PROBE_VALUES // source.data_size, 1, _PROBES)))
        data = {site: pairs[site] for site in source.data_shapes}
        arrays = {f"data {site}": own for site, own in data.items()}
        arrays |= {f"summary {i}": own for i, own in enumerate(values(data))}
        return Record({"description": first_stage.description, "code": code}, arrays)

    def differs(record: Record) -> str | None:
        how = (
            f"it holds {record.facts['description']}, and {first_stage.description} has other code or values"
        )
        data = {site: record.arrays.get(f"data {site}") for site in source.data_shapes}
        if record.facts["code"] != code or any(own is None for own in data.values()):
            return how
        for i, found in enumerate(values(data)):  # type: ignore[arg-type]
            stored = record.arrays[f"summary {i}"]
            noise = 1e-9 * np.abs(stored[np.isfinite(stored)]).clip(max=1).max(initial=0)
            if found.shape != stored.shape or not np.allclose(found, stored, 1e-6, noise, equal_nan=True):
                return how
        return None

    cache.require("summary", make, differs)
