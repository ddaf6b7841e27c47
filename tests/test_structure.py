"""The package's layout. import-linter checks its layers and import cycles."""

import ast
from pathlib import Path

import gpubp

PACKAGE = Path(gpubp.__file__).parent
ARCHITECTURE = (PACKAGE.parent / "docs" / "architecture.md").read_text("utf-8")


def count_body_lines(function):
    """Return the line count of a function's body, without its docstring."""
    body = function.body[1:] if ast.get_docstring(function) else function.body
    return function.end_lineno - body[0].lineno + 1 if body else 0


def test_package_root_has_only_two_modules():
    assert sorted(path.name for path in PACKAGE.glob("*.py")) == ["__init__.py", "__main__.py"]


def test_no_function_body_exceeds_50_lines():
    long_functions = [
        f"{path.name}: {node.name}"
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.FunctionDef) and count_body_lines(node) > 50
    ]
    assert long_functions == []


def test_architecture_page_names_every_subpackage():
    subpackages = [path.parent.relative_to(PACKAGE) for path in PACKAGE.rglob("*/__init__.py")]
    assert [name for name in subpackages if f"`{name.as_posix()}/`" not in ARCHITECTURE] == []
