"""What can be checked of Windows and macOS without running there."""

import ast
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
NOT_ON_WINDOWS = {"fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"}


def modules(*folders):
    for folder in folders:
        for path in sorted((CHECKOUT / folder).rglob("*.py")):
            yield path.relative_to(CHECKOUT), ast.parse(path.read_text("utf-8"))


def unix_imports(module):
    """Those that run when the module is imported."""
    names = set()
    for statement in module.body:
        if isinstance(statement, ast.Import):
            names |= {alias.name for alias in statement.names}
        elif isinstance(statement, ast.ImportFrom):
            names.add(statement.module)
    return names & NOT_ON_WINDOWS


def uses_the_locales_encoding(node):
    if not isinstance(node, ast.Call) or any(keyword.arg == "encoding" for keyword in node.keywords):
        return False
    name = getattr(node.func, "attr", None)
    return (name, len(node.args)) in {("read_text", 0), ("write_text", 1), ("open", 0)}


@pytest.mark.parametrize("code", ["import os, fcntl", "from resource import getrusage"])
def test_a_unix_import_is_seen(code):
    assert unix_imports(ast.parse(code))


def test_every_module_imports_without_those_of_unix():
    assert [path for path, module in modules("src", "scripts", "tests") if unix_imports(module)] == []


def test_no_path_is_read_or_written_in_the_locales_encoding():
    assert uses_the_locales_encoding(ast.parse("path.read_text()", mode="eval").body)
    found = [
        f"{path}:{node.lineno}"
        for path, module in modules("src", "scripts")
        for node in ast.walk(module)
        if uses_the_locales_encoding(node)
    ]
    assert found == []
