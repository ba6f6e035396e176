"""What each statement of a function may touch, read from its syntax."""

from __future__ import annotations

import ast
from typing import Literal, NamedTuple

from pytest_raceprobe.system import source

# A variable, then attributes. A subscript is a 1-tuple of its constant, or a Variable.
Path = tuple[object, ...]
How = Literal["load", "store", "mutate", "delete", "call", "enter", "iterate"]

_ANONYMOUS = {
    "<lambda>": ast.Lambda,
    "<listcomp>": ast.ListComp,
    "<setcomp>": ast.SetComp,
    "<dictcomp>": ast.DictComp,
    "<genexpr>": ast.GeneratorExp,
}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_VIEWS = ("items", "keys", "values")
# The one argument of a comprehension's own frame.
ITERATOR = ".0"
_MOST_TREES, _MOST_LINES = 50, 200
_trees: dict[str, ast.Module | None] = {}


class Variable(NamedTuple):
    """A subscript or an argument whose value is known only when the line runs."""

    name: str


class Touch(NamedTuple):
    """One chain of names in a statement, and what is done with its last link."""

    path: Path
    how: How
    argument: object = None  # a call's first, as a subscript; or the path behind an ITERATOR


class Statement:
    """A simple statement, or the head of a compound one."""

    def __init__(self, first: int, last: int, block_end: int) -> None:
        self.first, self.last, self.block_end = first, last, block_end
        self.touches: list[Touch] = []
        self.stores: list[Touch] = []
        self.is_with = False
        self.has_calls = False
        self.awaits = False


def _parse(lines: list[str]) -> ast.Module | None:
    # An unknown escape in a string would raise a warning in the process under test.
    head, *rest = "\n".join(lines).replace("\\\\", "__").split("\\")
    text = head + "".join(("\\" if part[:1] in "\r\n'\"" else "_") + part for part in rest)
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError, SystemError, MemoryError):
        return None  # part of a longer statement, or the file has changed since it was imported


def parse_file(file: str) -> ast.Module | None:
    if file not in _trees:
        if len(_trees) >= _MOST_TREES:
            _trees.clear()
        _trees[file] = _parse(source.source_lines(file))
    return _trees.get(file)


def of_function(
    file: str, name: str, first: int, last: int, *, whole: bool
) -> dict[int, Statement]:
    """By line. Only with `whole` is more than the function read.

    Each child of each trial reads its files anew, so a long one is read whole only if need be.
    """
    lines, found = source.source_lines(file), {}
    if not whole or (len(lines) > _MOST_LINES and name != "<module>"):
        own = lines[first - 1 : last]
        tree = _parse(["if 1:" if own and own[0][:1].isspace() else "", *own])
        found = _in_tree(tree, name, first, last, shift=first - 2)
    return _in_tree(parse_file(file), name, first, last, shift=0) if whole and not found else found


def _in_tree(
    tree: ast.Module | None, name: str, first: int, last: int, *, shift: int
) -> dict[int, Statement]:
    found: dict[int, Statement] = {}
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.Module) and name == "<module>":
            _add_block(node.body, shift, found)
        elif isinstance(node, _DEFINITIONS) and node.name == name:
            if min(one.lineno for one in (node, *node.decorator_list)) + shift != first:
                continue
            _add_block(node.body, shift, found)
        elif (
            isinstance(node, _ANONYMOUS.get(name, ()))
            and getattr(node, "lineno", 0) + shift == first
        ):
            statement = Statement(first, last, last)
            _add_touches(node.body if isinstance(node, ast.Lambda) else node, statement)
            for loop in getattr(node, "generators", ())[:1]:
                if path := _iterated(loop.iter):
                    statement.touches.append(Touch((ITERATOR,), "iterate", path))
            found = dict.fromkeys(range(first, last + 1), statement)
        else:
            continue
        break
    return found


def _add_block(block: list[ast.stmt], shift: int, found: dict[int, Statement]) -> None:
    for node in block:
        if isinstance(node, _DEFINITIONS):
            continue
        parts = list(ast.iter_child_nodes(node))
        inner = [part for part in parts if isinstance(part, ast.stmt)]
        for part in parts:
            if isinstance(part, ast.ExceptHandler | ast.match_case):
                inner += part.body
        end = node.end_lineno or node.lineno
        last = max(node.lineno, min(one.lineno for one in inner) - 1) if inner else end
        statement = found.get(node.lineno + shift) or Statement(
            node.lineno + shift, last + shift, end + shift
        )
        statement.is_with |= isinstance(node, ast.With | ast.AsyncWith)
        statement.awaits |= isinstance(node, ast.AsyncWith | ast.AsyncFor)
        for part in parts:
            if isinstance(part, ast.withitem):
                _add_touches(part.context_expr, statement, "enter")
            elif isinstance(node, ast.For) and part is node.iter:
                _add_loop(node.iter, statement)
            elif isinstance(part, ast.expr):
                _add_touches(part, statement)
        if isinstance(node, ast.AugAssign):
            _add_touches(node.target, statement, "load")
        found.update(dict.fromkeys(range(statement.first, last + shift + 1), statement))
        _add_block(inner, shift, found)


def _key(node: ast.expr) -> object:
    if isinstance(node, ast.Name):
        return Variable(node.id)
    return (node.value,) if isinstance(node, ast.Constant) else None


def _path(node: ast.AST) -> Path | None:
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute | ast.Subscript) and (owner := _path(node.value)):
        link = node.attr if isinstance(node, ast.Attribute) else _key(node.slice)
        return None if link is None else (*owner, link)
    return None


def _iterated(node: ast.expr) -> Path | None:
    """The container that a loop goes through, unless it may go through a copy."""
    match node:
        case ast.Call(ast.Attribute(owner, view), []) if view in _VIEWS:
            return _path(owner)
        case ast.Call(ast.Name("enumerate" | "reversed"), [inner, *_]):
            return _iterated(inner)
    return _path(node)


def _add_loop(iterable: ast.expr, statement: Statement) -> None:
    if path := _iterated(iterable):
        statement.touches.append(Touch(path, "iterate"))
        statement.has_calls |= isinstance(iterable, ast.Call)
    else:
        _add_touches(iterable, statement)


def _add_touches(node: ast.AST, statement: Statement, how: How | None = None) -> None:
    is_target = how is None and isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
    if isinstance(node, ast.Lambda):
        return
    if isinstance(node, ast.comprehension):
        _add_loop(node.iter, statement)
        for part in node.ifs:  # its target is a variable of its own
            _add_touches(part, statement)
        return
    if isinstance(node, ast.Await | ast.Call):
        statement.has_calls = True
        statement.awaits |= isinstance(node, ast.Await)
    if isinstance(node, ast.Call) and (path := _path(node.func)):
        statement.touches.append(Touch(path, "call", _key(node.args[0]) if node.args else None))
        children: list[ast.AST] = [*node.args, *node.keywords]
    elif is_target and isinstance(node, ast.Subscript) and (path := _path(node.value)):
        statement.stores.append(
            Touch(path, "delete" if isinstance(node.ctx, ast.Del) else "mutate")
        )
        children = [node.slice]
    elif path := _path(node):
        touches = statement.stores if is_target else statement.touches
        touch = Touch(path, "store" if is_target else how or "load")
        if touch not in touches:
            touches.append(touch)
        return
    else:
        children = list(ast.iter_child_nodes(node))
    for child in children:
        _add_touches(child, statement)
