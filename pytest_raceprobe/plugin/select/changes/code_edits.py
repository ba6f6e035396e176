"""The edits to a file that may change what it does: which functions, and at which lines."""

import ast
import difflib
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from pytest_raceprobe.plugin.select.changes.definitions import parse

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_TOP_LEVEL = "its top level"


class CodeEdits(NamedTuple):
    """Of one file. Comments, docstrings and layout are no edits."""

    names: list[str]  # qualified: of functions, and of variables of the module or a class
    lines: set[int]  # in functions: those that are new, and those around the ones that went


def code_edits(before: bytes, after: bytes) -> CodeEdits:
    """Raises SyntaxError or ValueError if either is no Python."""
    tree = parse(after)
    old, new = _meanings(parse(before)), _meanings(tree)
    # A plain name that comes or goes matters only to its users, which were edited too.
    names = [
        name
        for name in dict.fromkeys((*new, *old))
        if old.get(name) != new.get(name)
        if (name in old and name in new) or _acts_by_itself(name, old.get(name) or new[name])
    ]
    functions = [
        node
        for name, node in _members(tree)
        if isinstance(node, _Function) and old.get(name) != new[name]
    ]
    return CodeEdits(names, _edited_lines(before, after, functions))


class _Meaning(NamedTuple):
    """One statement, without its comments and its place."""

    dump: str
    is_decorated: bool


def _acts_by_itself(name: str, meanings: list[_Meaning]) -> bool:
    """A method may override another, and a decorator may register its function."""
    return "." in name or name == _TOP_LEVEL or any(one.is_decorated for one in meanings)


def _meanings(tree: ast.Module) -> dict[str, list[_Meaning]]:
    for node in ast.walk(tree):
        if isinstance(node, _Function | ast.ClassDef | ast.Module) and ast.get_docstring(node):
            del node.body[0]
    meanings = defaultdict(list)
    for name, node in _members(tree):
        meanings[name].append(_Meaning(ast.dump(node), bool(getattr(node, "decorator_list", ()))))
    return dict(meanings)


def _members(block: ast.AST, scope: str = "") -> Iterator[tuple[str, ast.AST]]:
    """Take a module apart, and give each part the qualified name that it belongs to."""
    for node in ast.iter_child_nodes(block):
        if isinstance(node, _Function):
            yield scope + node.name, node
        elif isinstance(node, ast.ClassDef):
            yield from _members(node, f"{scope}{node.name}.")
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = scope + (alias.asname or alias.name.partition(".")[0])
                yield name, ast.alias(f"{getattr(node, 'module', '')} {alias.name}")
        elif isinstance(getattr(node, "body", None), list):  # if, try, with, for
            yield from _members(node, scope)
        else:
            names = (one for one in ast.walk(node) if isinstance(one, ast.Name))
            stored = [scope + one.id for one in names if isinstance(one.ctx, ast.Store)]
            for name in stored or [scope.removesuffix(".") or _TOP_LEVEL]:
                yield name, node


def _edited_lines(before: bytes, after: bytes, functions: list[_Function]) -> set[int]:
    # With its indent, since a line that leaves a `with lock` is edited.
    matcher = difflib.SequenceMatcher(None, before.splitlines(), after.splitlines())
    stretches = [
        (start + 1, end) for tag, _, _, start, end in matcher.get_opcodes() if tag != "equal"
    ]
    lines: set[int] = set()
    for function in functions:
        inner = (node for node in ast.walk(function) if node is not function)
        starts = sorted({node.lineno for node in inner if isinstance(node, ast.stmt)})
        for first, last in stretches:
            if last + 1 >= function.lineno and first - 1 <= (function.end_lineno or 0):
                # What went may have kept the statements on either side in order.
                lines.update([line for line in starts if line < first][-1:])
                lines.update(line for line in starts if first <= line <= last)
                lines.update([line for line in starts if line > last][:1])
    return lines
