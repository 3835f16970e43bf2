"""Recorded pairs as a source of training examples."""

from collections.abc import Iterator

import numpy as np

from ts_ppl._core.arrays import as_numbers
from ts_ppl._core.errors import DataError
from ts_ppl._core.seeds import generator
from ts_ppl.distributions import BlackBox
from ts_ppl.simulation import Simulations
from ts_ppl.simulation.chunking import Chunk
from ts_ppl.summaries.block import Block
from ts_ppl.two_stage.first_stage import Ranks
from ts_ppl.two_stage.layout import model_blocks, recorded_blocks
from ts_ppl.two_stage.sources import ModelSource, Source

_SHUFFLED = 2**16


class RecordedSource(Source):
    """Given pairs. A model, if there is one, says what the data are like."""

    def __init__(
        self,
        pairs: Simulations,
        seed: int,
        model: ModelSource | None = None,
        repeats: int = 1,
        limit: int | None = None,
    ):
        self.seed, self.available = seed, len(pairs) // repeats * repeats
        self._model = model
        self._arrays = pairs.params | pairs.data
        if shared := pairs.params.keys() & pairs.data.keys():
            raise DataError(f"{min(shared)!r} names both a parameter and data. Give them different names.")
        # Recorded pairs often come sorted, and the held-out ones must be like the rest.
        self._draws, self._repeats = generator(seed, 2).permutation(len(pairs) // repeats), repeats
        # The later ones only join sums and random batches, and a file is read fastest in order.
        self._draws[_SHUFFLED : limit and limit // repeats].sort()
        if model is None:
            self.problem = None
            self.shapes = {name: values.shape[1:] for name, values in pairs.params.items()}
            self.data_shapes = {name: values.shape[1:] for name, values in pairs.data.items()}
            self.blocks, self.data_domains = recorded_blocks(
                {name: self.sample[name] for name in pairs.data}, pairs.data
            )
            return
        self.problem, self.shapes = model.problem, model.shapes
        self.data_shapes, self.data_domains = model.data_shapes, model.data_domains
        for name, shape in (self.shapes | self.data_shapes).items():
            if name not in self._arrays or self._arrays[name].shape[1:] != shape:
                raise DataError(
                    f"simulations= must hold site {name!r} with shape {shape} for each draw, but it holds "
                    f"{pairs!r}. Make them with ts.simulate from this problem."
                )
        opaque = all(model.problem.sites[name].family is BlackBox for name in self.data_shapes)
        self.blocks = (
            model_blocks(model.problem, list(self.shapes), lambda: self.sample) if opaque else model.blocks
        )

    def chunks(self, start: int, stop: int, ranks: Ranks) -> Iterator[Chunk]:
        step = int(np.clip(2**20 // self.data_size, 1, 2**14))
        for first in range(start, stop, step):
            draws, copies = np.divmod(np.arange(first, min(first + step, stop)), self._repeats)
            rows = self._draws[draws] * self._repeats + copies
            yield {name: as_numbers(self._arrays[name][rows]) for name in self.shapes | self.data_shapes}  # type: ignore[misc]

    def is_smooth(self, block: Block) -> bool:
        return self._model is not None and self._model.is_smooth(block)
