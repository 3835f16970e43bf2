"""The Python blocks of each page of the manual run top to bottom as one script."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = {
    page.name: "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M))
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
}


@pytest.mark.filterwarnings("ignore::ts_ppl.errors.ReliabilityWarning")
@pytest.mark.parametrize("page", [page for page, script in SCRIPTS.items() if script])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    exec(compile(SCRIPTS[page], page, "exec"), namespace)
    assert "ts" in namespace
