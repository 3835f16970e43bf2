"""Writes the files of the current format that the tests keep for good: python tests/storage/write_format.py

Each estimator gets a .safetensors file, and a .npz file with data and the results before it was saved.
fields.json lists the fields of every stored class.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from stored_estimators import TRAINERS, needs, new_data, results

import ts_ppl as ts
from ts_ppl.two_stage.saving.registry import CLASSES, FORMAT, REGISTRY

FORMATS = Path(__file__).parent / "formats"


def stored_fields():
    return {tag: sorted(REGISTRY.fields(kind)) for tag, kind in sorted(CLASSES.items())}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--replace", action="store_true", help="only for a format that no release has written"
    )
    folder = FORMATS / str(FORMAT.version)
    if not parser.parse_args().replace and folder.exists():
        parser.error(f"{folder} exists. Add a migration for a new format, or pass --replace.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, train in TRAINERS.items():
        estimator, data, path = train(), new_data(name), folder / f"{name}.safetensors"
        estimator.save(path)
        expected = results(estimator, data)
        np.testing.assert_equal(results(ts.load(path, **needs(name)), data), expected)
        np.savez(path.with_suffix(".npz"), **{f"data {site}": own for site, own in data.items()}, **expected)
        print(f"{path.name}: {path.stat().st_size:,} bytes")
    lines = [f"  {json.dumps(tag)}: {json.dumps(names)}" for tag, names in stored_fields().items()]
    (folder / "fields.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
