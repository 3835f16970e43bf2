"""The two ways in which a second sample enters the measurements: added, or paired with the reference."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ts_ppl.matching.samples import MAX_NUMBERS, check_count


@dataclass(frozen=True, eq=False)
class Noise:
    """Independent additive noise: ``x = transform(z, params) + w``.

    Args:
        samples: Samples of the noise, of shape ``(l,)`` or ``(l, d)``; ``l`` need not equal ``m``.
        transform: ``transform(w, params)`` maps the noise samples before they are added. It gets the same
            ``params`` as the main transform, so noise parameters go into ``init`` beside the others.
        draws: How many noise samples are added to each reference sample. The default, 8 to 32, uses every
            noise sample equally often and keeps memory linear. ``draws=l`` forms all ``m * l`` sums.
    """

    samples: Any
    transform: Callable[[Any, Any], Any] | None = None
    _: KW_ONLY
    draws: int | None = None

    def __post_init__(self) -> None:
        if self.draws is not None:
            check_count(self.draws, "draws", 1, MAX_NUMBERS)

    def draws_for(self, references: int, noises: int) -> int:
        """The number of sums formed per reference sample, at these sample sizes."""
        enough_to_use_all = -(-noises // references)
        return min(noises, self.draws or max(enough_to_use_all, min(max(20_000 // references, 8), 32)))


@dataclass(frozen=True, eq=False)
class Paired:
    """Samples ``w`` recorded row by row with ``z``: ``x = transform(z, w, params)``."""

    samples: Any
