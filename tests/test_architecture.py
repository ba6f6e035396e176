"""The rules of docs/how-it-works/architecture.md that the import contracts can't hold."""

import ast
from pathlib import Path

import pytest_raceprobe

PACKAGE = Path(pytest_raceprobe.__file__).parent
AGENT = [path for path in (PACKAGE / "agent").rglob("*.py") if path.parent.name != "boot"]


def nodes(paths, kind):
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, kind):
                yield path.name, node


def test_the_agent_never_reads_f_locals():
    assert [name for name, node in nodes(AGENT, ast.Attribute) if node.attr == "f_locals"] == []


def test_the_agent_calls_the_system_through_unpatched():
    """A module that the test shares is imported as `shared_NAME`, and none of it is called."""
    aliases = [(name, alias) for name, node in nodes(AGENT, ast.Import) for alias in node.names]
    guarded = [(name, alias) for name, alias in aliases if alias.name in ("os", "time", "_thread")]
    assert [name for name, alias in guarded if alias.asname != f"shared_{alias.name}"] == []
    called = [ast.unparse(node.func) for _, node in nodes(AGENT, ast.Call)]
    assert [one for one in called if one.startswith("shared_") and one.count(".") == 1] == []


def test_only_internals_reaches_into_pytests_objects():
    theirs = {"item", "config", "session", "request", "node", "report", "twin", "fixturedef"}
    others = [path for path in (PACKAGE / "plugin").rglob("*.py") if path.name != "internals.py"]
    assert [
        (name, ast.unparse(node))
        for name, node in nodes(others, ast.Attribute)
        if node.attr.startswith("_") and not node.attr.startswith("__")
        if ast.unparse(node.value).rpartition(".")[2].lstrip("_") in theirs
    ] == []


def test_no_folder_is_a_heap():
    sizes = {
        folder.parent: len(list(folder.parent.glob("*.py"))) for folder in PACKAGE.rglob("*.py")
    }
    assert max(sizes.values()) <= 17, sizes
