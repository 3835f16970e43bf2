"""A folder of finished chunks, with records of what they were drawn from. docs/scaling.md has the format."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from ts_ppl._core.errors import DataError
from ts_ppl.simulation.chunking import Chunk, cut
from ts_ppl.storage.files import checksum, write_atomically

FORMAT = 2
_KEY = "ts_ppl_cache"


class Record(NamedTuple):
    facts: Any  # anything that JSON can hold
    arrays: Chunk
    checksum: str = ""


def _write(path: Path, record: Record) -> Record:
    # A site may have any name, and a tensor may not.
    text = json.dumps({"format_version": FORMAT, "facts": record.facts, "names": list(record.arrays)})
    tensors = {str(i): np.asarray(array, order="C") for i, array in enumerate(record.arrays.values())}
    digest = checksum(text, tensors)
    write_atomically(path, safetensors.numpy.save(tensors, {_KEY: text, "sha256": digest}))
    return record._replace(checksum=digest)


def _read(path: Path) -> Record | None:
    """None if the file is missing or damaged."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata()
            document = json.loads(metadata[_KEY])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if metadata["sha256"] != checksum(metadata[_KEY], tensors):
            return None
    except (FileNotFoundError, safetensors.SafetensorError, ValueError, TypeError, KeyError):
        return None
    if document["format_version"] > FORMAT:
        raise DataError(
            f"{path} has cache format {document['format_version']}, and this release reads up to {FORMAT}. "
            "Upgrade ts_ppl, or name another folder."
        )
    arrays = {name: tensors[str(i)] for i, name in enumerate(document["names"])}
    return Record(document["facts"], arrays, metadata["sha256"])


class Cache:
    """Chunks are filed under the records that were required so far, so they never outlive those.

    Attributes:
        doubt: If no record can vouch for the code that draws, how to say that stored draws differ from its.
    """

    def __init__(self, folder: str | os.PathLike[str]):
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(f"cache= takes the path of a folder, not {folder!r}.")
        self.folder = Path(folder).expanduser().absolute()
        if self.folder.exists() and not self.folder.is_dir():
            raise NotADirectoryError(f"cache= takes a folder, but {self.folder} is a file.")
        self._required: dict[str, str] = {}
        self.doubt: str | None = None

    def require(
        self, topic: str, make: Callable[[], Record], differs: Callable[[Record], str | None]
    ) -> Record:
        """Refuse the folder if its record on ``topic`` differs; write one if it has none."""
        path = self.folder / f"ts_ppl-{topic}.safetensors"
        if (record := _read(path)) is None:
            record = make()
            self.folder.mkdir(parents=True, exist_ok=True)
            record = _write(path, record)
        elif how := differs(record):
            raise self.refusal(topic, how)
        self._required[topic] = record.checksum
        return record

    def refusal(self, topic: str, how: str) -> DataError:
        return DataError(
            f"The cache {self.folder} was made with another {topic}: {how}. Nothing in it was used or "
            "changed. Name another folder, or go back to what made it."
        )

    def stream(self, facts: Any, arrays: Mapping[str, np.ndarray], topics: tuple[str, ...]) -> "Stream":
        """The numbered draws that ``facts`` and ``arrays`` describe, under the records on ``topics``."""
        text = json.dumps([facts, [self._required[topic] for topic in topics]])
        return Stream(self.folder, checksum(text, arrays)[:16])


class Stream(NamedTuple):
    folder: Path
    name: str

    def _path(self, first: int, last: int) -> Path:
        return self.folder / f"ts_ppl-{self.name}-{first}-{last}.safetensors"

    def save(self, first: int, last: int, chunk: Chunk) -> None:
        _write(self._path(first, last), Record([self.name, first, last], chunk))

    def load(self, first: int, last: int, rows: tuple[int, int]) -> Chunk | None:
        """Draws ``rows`` of a saved chunk; None if it is damaged."""
        record = _read(self._path(first, last))
        if record is None or record.facts != [self.name, first, last]:
            return None
        return cut(record.arrays, slice(rows[0] - first, rows[1] - first))

    def saved(self) -> Iterator[tuple[int, int]]:
        """The ranges of the saved chunks, in order. They may overlap."""
        pattern = re.compile(rf"ts_ppl-{self.name}-([0-9]+)-([0-9]+)\.safetensors")
        matches = filter(None, map(pattern.fullmatch, os.listdir(self.folder)))
        return iter(sorted((int(match[1]), int(match[2])) for match in matches))
