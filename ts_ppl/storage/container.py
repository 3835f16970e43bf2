"""A tree and its tensors in one safetensors file, written atomically and read with every check."""

import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from ts_ppl._core.errors import DataError
from ts_ppl.storage.files import checksum, write_atomically
from ts_ppl.storage.tree import Tensors
from ts_ppl.two_stage.saving.registry import MIGRATIONS

_KEY = "ts_ppl"
_FOREIGN = "ts.load reads what estimator.save wrote."
_DAMAGED = "Copy it again from its source, or train and save again."


def current_format() -> int:
    return len(MIGRATIONS) + 1


def write(path: Path, tree: Any, tensors: Tensors) -> None:
    target = path.resolve()  # a link keeps pointing to the file
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file, such as {path / 'estimator.safetensors'}.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path}: there is no folder {target.parent}. Create it first.")
    document = {"format_version": current_format(), "estimator": tree}
    text = json.dumps(document, allow_nan=False, separators=(",", ":"))
    content = safetensors.numpy.save(tensors, {_KEY: text, "sha256": checksum(text, tensors)})
    try:
        write_atomically(target, content)
    except OSError as failure:
        raise OSError(
            failure.errno, f"Nothing was saved: {failure.strerror or failure}", str(path)
        ) from failure


def read(path: Path) -> tuple[Any, Tensors]:
    """The tree and the tensors, in the current format."""
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] != b"{":
        raise DataError(
            f"{path} is not a ts_ppl estimator, or its start is damaged: it is no safetensors file. "
            f"{_FOREIGN}"
        )
    try:
        with safetensors.safe_open(path, "numpy") as opened:
            metadata = opened.metadata() or {}
            document = json.loads(metadata[_KEY]) if _KEY in metadata else None
            version: Any = document and document["format_version"]
            known = version in range(1, current_format() + 1)
            tensors = {name: opened.get_tensor(name) for name in opened.keys()} if known else {}  # noqa: SIM118
    except (safetensors.SafetensorError, ValueError, TypeError, KeyError) as failure:
        raise DataError(f"{path} is damaged or truncated ({failure}). {_DAMAGED}") from failure
    if document is None:
        raise DataError(f"{path} is a safetensors file, but not a ts_ppl estimator. {_FOREIGN}")
    if isinstance(version, int) and version > current_format():
        raise DataError(
            f"{path} has format version {version}, which is newer than this release reads "
            f"(up to {current_format()}). Upgrade ts_ppl."
        )
    if not known or metadata.get("sha256") != checksum(metadata[_KEY], tensors):
        raise DataError(f"{path} is damaged: its contents do not match their checksum. {_DAMAGED}")
    for migrate in MIGRATIONS[version - 1 :]:
        migrate(document["estimator"], tensors)
    return document["estimator"], tensors
