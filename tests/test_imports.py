"""The rules of docs/contributing.md on what may import what."""

import ast
import graphlib

from tests.helpers import ROOT


def imports(path, at_top_only):
    tree = ast.parse(path.read_text(encoding="utf-8"))
    for node in tree.body if at_top_only else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


MODULES = {".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in (ROOT / "nbutils").rglob("*.py")}


def importers(library, at_top_only):
    """The parts of the package that import it."""
    return {
        name.split(".")[1]
        for name, path in MODULES.items()
        if any(f"{imported}.".startswith(f"{library}.") for imported in imports(path, at_top_only))
    }


def test_imports_point_one_way():
    assert importers("nbutils.ui", at_top_only=True) == {"ui"}
    assert importers("nbutils.checkpoint", at_top_only=False) == {"checkpoint", "__main__"}
    assert "openvino" not in importers("torch", at_top_only=True)
    for library in ("openvino", "nbutils.openvino"):
        assert not {"pytorch", "kernels"} & importers(library, at_top_only=False)


def test_there_is_no_circle_but_for_a_report_and_its_plot():
    graph = {
        name: {used for used in imports(path, False) if used in MODULES and not used.startswith("nbutils.ui")}
        for name, path in MODULES.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)  # a circle raises
