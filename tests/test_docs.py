"""The manual: each page's Python blocks run as one script, its links hold, and the reference is whole."""

import inspect
import re
from pathlib import Path

import pytest

import ts_ppl as ts

ROOT = Path(__file__).resolve().parents[1]
PAGES = {
    page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
SCRIPTS = {
    page.name: "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.S | re.M))
    for page, text in PAGES.items()
}


@pytest.mark.filterwarnings("ignore::ts_ppl.ReliabilityWarning")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[] if page == "README.md" else pytest.mark.slow)
        for page, script in SCRIPTS.items()
        if script
    ],
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    exec(compile(SCRIPTS[page], page, "exec"), namespace)
    assert "ts" in namespace


def test_links_lead_to_files_and_headings():
    for page, text in PAGES.items():
        for path, anchor in re.findall(
            r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", text)
        ):
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.M)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, (page.name, path, anchor)


def test_the_reference_has_every_public_name_and_signature():
    text = PAGES[ROOT / "docs" / "reference.md"]
    for name in ts.__all__:
        value = getattr(ts, name)
        if inspect.isfunction(value):
            bare = [p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()]
            name += str(inspect.Signature(bare))
        assert f"`ts.{name}`" in text
        for member in getattr(value, "__all__", []):
            assert f"`{member}`" in text
