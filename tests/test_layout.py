"""Rules for the source that import-linter cannot express. ``make lint`` runs these too."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import grimp

PACKAGE = Path(__file__).resolve().parents[1] / "ts_ppl"
NODES = {
    path.relative_to(PACKAGE).as_posix(): list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    for path in sorted(PACKAGE.rglob("*.py"))
}
# The manual fixes these names, each in two public modules.
PUBLIC_TWINS = {"Huber": {"losses.py", "matching"}, "Moments": {"summaries", "matching"}}


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("ts_ppl", cache_dir=None)
    # The top package only names its exports, and loads each on first use.
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules - {"ts_ppl"}}
    graphlib.TopologicalSorter(imports).prepare()  # raises a CycleError that lists the circle


def test_no_class_name_is_defined_twice():
    files = defaultdict(list)
    for file, nodes in NODES.items():
        for node in nodes:
            if isinstance(node, ast.ClassDef):
                files[node.name].append(file)
    repeated = {name: homes for name, homes in files.items() if len(homes) > 1}
    for name, packages in PUBLIC_TWINS.items():
        assert sorted(file.split("/")[0] for file in repeated.pop(name)) == sorted(packages)
    assert not repeated


def test_only_the_model_package_uses_numpyros_handlers():
    def dotted_names(node):
        if isinstance(node, ast.ImportFrom):
            return [f"{node.module}.{alias.name}" for alias in node.names]
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        return [ast.unparse(node)] if isinstance(node, ast.Attribute) else []

    users = {
        file
        for file, nodes in NODES.items()
        if any(name.startswith("numpyro.handlers") for node in nodes for name in dotted_names(node))
    }
    assert not {file for file in users if not file.startswith("model/")}
