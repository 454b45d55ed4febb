"""Rules of the package that no linter checks."""

import ast
import builtins
import re

import pytest
from nbutils import errors

from tests.helpers import ROOT

SOURCES = {
    path.name + f" in {path.parent.name}": path.read_text("utf-8")
    for path in (ROOT / "nbutils").rglob("*.py")
}


def test_errors_for_the_user_are_our_own_classes():
    """A notebook would show a built-in one with a traceback."""
    protocols = {"AttributeError", "NotImplementedError"}
    for name, source in SOURCES.items():
        raises = [
            node.exc for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Raise) and node.exc
        ]
        classes = {getattr(getattr(raised, "func", raised), "id", "") for raised in raises}
        assert not classes & {*vars(builtins)} - protocols, name


def test_our_errors_are_caught_as_built_in_ones():
    ours = [kind for kind in vars(errors).values() if isinstance(kind, type) and kind is not errors.UserError]
    assert issubclass(errors.RepairError, ValueError) and len(ours) > 10
    for kind in ours:
        assert kind("cause")._render_traceback_() == ["cause"]
        assert issubclass(
            kind,
            ValueError
            | TypeError
            | OSError
            | RuntimeError
            | MemoryError
            | ArithmeticError
            | ImportError
            | AssertionError,
        )


@pytest.mark.parametrize(
    ("home", "private"),
    [
        ("torch_internals.py", r"\btorch(\.\w+)*\._[A-Za-z]|\._schema\b|\._op_dk\b"),
        (
            "transformers_internals.py",
            r"transformers\.(core_|conversion_|quantizers|models\.auto)|_model_mapping|_is_hf_",
        ),
    ],
)
def test_a_librarys_private_names_are_in_one_file(home, private):
    assert [name.split()[0] for name, source in SOURCES.items() if re.search(private, source)] == [home]
