"""What import-linter cannot see: whether an import is at the top of its module, and circles of modules."""

import ast
import graphlib

import grimp

from tests.helpers import ROOT


def imported_at_the_top(path):
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def importers(library):
    """The parts of the package that load it."""
    return {
        path.relative_to(ROOT).parts[1]
        for path in (ROOT / "nbutils").rglob("*.py")
        if any(f"{name}.".startswith(f"{library}.") for name in imported_at_the_top(path))
    }


def test_plots_and_torch_are_loaded_late():
    assert importers("nbutils.ui") == {"ui"}
    assert "pytorch" in importers("torch") and not {"openvino", "store"} & importers("torch")


def test_there_is_no_circle():
    package = grimp.build_graph("nbutils", cache_dir=None)
    graph = {name: package.find_modules_directly_imported_by(name) for name in package.modules}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == package.modules  # a circle raises
