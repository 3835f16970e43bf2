"""A tree and its tensors in one safetensors file, written atomically and read with every check."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from ts_ppl._core.errors import DataError
from ts_ppl.storage.files import checksum, write_atomically
from ts_ppl.storage.tree import Registry, Tensors

Migration = Callable[[dict[str, Any], Tensors], None]
_KEY = "ts_ppl"
_DAMAGED = "Copy it again from its source, or make it and save it again."


@dataclass(frozen=True, eq=False)
class FileFormat:
    """The files of one kind of object, in every version.

    Attributes:
        kind: What a file holds, such as ``"estimator"``. It is the key of the tree.
        migrations: Entry i turns the tree and the tensors of version i + 1 into those of i + 2, in place.
    """

    kind: str
    registry: Registry
    migrations: Sequence[Migration]

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def save(self, path: Path, value: Any) -> None:
        self.write(path, *self.registry.encode(value))

    def load(self, path: Path) -> Any:
        tree, tensors = self.read(path)
        try:
            return self.registry.decode(tree, tensors)
        except (KeyError, TypeError, ValueError) as failure:
            raise DataError(
                f"{path} holds a part that this release does not know ({type(failure).__name__}: {failure}). "
                "It may come from a newer one: upgrade ts_ppl."
            ) from failure

    def write(self, path: Path, tree: Any, tensors: Tensors) -> None:
        target = path.resolve()  # a link keeps pointing to the file
        if target.is_dir():
            raise IsADirectoryError(
                f"{path} is a folder. Name a file, such as {path / self.kind}.safetensors."
            )
        if not target.parent.is_dir():
            raise FileNotFoundError(
                f"Cannot save {path}: there is no folder {target.parent}. Create it first."
            )
        document = {"format_version": self.version, self.kind: tree}
        text = json.dumps(document, allow_nan=False, separators=(",", ":"))
        content = safetensors.numpy.save(tensors, {_KEY: text, "sha256": checksum(text, tensors)})
        try:
            write_atomically(target, content)
        except OSError as failure:
            reason = f"Nothing was saved: {failure.strerror or failure}"
            raise OSError(failure.errno, reason, str(path)) from failure

    def read(self, path: Path) -> tuple[Any, Tensors]:
        """The tree and the tensors, in the current version."""
        foreign = f"ts.load reads what {self.kind}.save wrote."
        with path.open("rb") as file:
            start = file.read(9)
        if start[8:] != b"{":
            raise DataError(
                f"{path} is not a ts_ppl {self.kind}, or its start is damaged: it is no safetensors file. "
                f"{foreign}"
            )
        try:
            with safetensors.safe_open(path, "numpy") as opened:
                metadata = opened.metadata() or {}
                document = json.loads(metadata[_KEY]) if _KEY in metadata else None
                version: Any = document and document["format_version"]
                known = version in range(1, self.version + 1)
                tensors = {name: opened.get_tensor(name) for name in opened.keys()} if known else {}  # noqa: SIM118
        except (safetensors.SafetensorError, ValueError, TypeError, KeyError) as failure:
            raise DataError(f"{path} is damaged or truncated ({failure}). {_DAMAGED}") from failure
        if document is None:
            raise DataError(f"{path} is a safetensors file, but not a ts_ppl {self.kind}. {foreign}")
        if isinstance(version, int) and version > self.version:
            raise DataError(
                f"{path} has format version {version}, which is newer than this release reads "
                f"(up to {self.version}). Upgrade ts_ppl."
            )
        if not known or metadata.get("sha256") != checksum(metadata[_KEY], tensors):
            raise DataError(f"{path} is damaged: its contents do not match their checksum. {_DAMAGED}")
        for migrate in self.migrations[version - 1 :]:
            migrate(document[self.kind], tensors)
        return document[self.kind], tensors
