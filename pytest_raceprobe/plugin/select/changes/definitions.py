"""The names that a module defines: the text behind each, and what that text mentions."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pytest_raceprobe.plugin import internals

# Stands for the statements that may make tests with no `def`, as a call of setattr does.
GENERATORS = "<generators>"
# Stands for the statements that may skip the whole module.
SKIPS = "<skips>"
STAR = "*"  # what `from module import *` binds

_Named = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_Located = ast.stmt | ast.expr | ast.keyword | ast.pattern
_SKIPPING = ("skip", "importorskip")


class Import(NamedTuple):
    """One name of an import statement."""

    module: str
    name: str = ""  # for `from module import name`
    level: int = 0  # of a relative import


def parse(source: bytes) -> ast.Module:
    return internals.despite_other_parsers(lambda: ast.parse(source))


def is_special(method: str) -> bool:
    """Whether Python calls it, so that a caller names only its class."""
    return method.startswith("__") and method.endswith("__")


def edited_names(before: bytes, after: bytes) -> set[str]:
    """The qualified names of a module whose text differs, or that use a name whose text does."""
    old, new = Definitions(before), Definitions(after)
    edited = {name for name in {*old.text, *new.text} if old.text[name] != new.text[name]}
    users = defaultdict(set)
    for name, used in new.uses.items():
        for one in used:
            users[one].add(name)
    edited = _closure(edited, users)
    return edited if old.text[SKIPS] else edited - {SKIPS}  # a new skip makes no test run


def _closure(names: Iterable[str], edges: defaultdict[str, set[str]]) -> set[str]:
    pending = list(found := set(names))
    while pending:
        new = edges[pending.pop()] - found
        found |= new
        pending += new
    return found


class Definitions:
    """One module, by name. A class's text leaves out its tests."""

    def __init__(self, source: bytes) -> None:
        self.text: dict[str, list[bytes | str]] = defaultdict(list)
        self.uses: defaultdict[str, set[str]] = defaultdict(set)  # names
        self.words: dict[str, set[str]] = defaultdict(set)  # names and attributes
        self.words_by_function: dict[str, set[str]] = defaultdict(set)  # a method by its own name
        self.arguments: dict[str, set[str]] = defaultdict(set)  # which may be fixtures
        self.strings: dict[str, set[str]] = defaultdict(set)
        self.imports: dict[str, set[Import]] = defaultdict(set)  # that bind it, or are inside it
        self.defined: set[str] = set()  # by `def` or `class`
        self.bound: set[str] = set()  # by an import
        self._lines = source.splitlines()
        self._read_block(parse(source), ())

    def reached_from(self, names: Iterable[str]) -> set[str]:
        return _closure(names, self.uses)

    def _read_block(self, block: ast.AST, heads: Sequence[_Located]) -> None:
        """`heads` are those of the if, for and with statements around it, which govern it all."""
        for node in ast.iter_child_nodes(block):
            if isinstance(node, _Named):
                self._define(node.name, node, heads)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                # One by one, since a new test often adds a name to a line of imports.
                for name, imported in _imports(node):
                    self.bound.add(name)
                    self.text[name].append(repr(imported))
                    self.imports[name].add(imported)
                    self._add(name, heads)
            elif isinstance(getattr(node, "body", None), list) or isinstance(node, ast.Match):
                self._read_block(node, [*heads, *_heads(node)])
            elif isinstance(node, ast.stmt):
                for name in self._changed_by(node):
                    self._add(name, [*heads, node])

    def _changed_by(self, statement: ast.stmt) -> set[str]:
        names = [one for one in ast.walk(statement) if isinstance(one, ast.Name)]
        changed = {one.id for one in names if isinstance(one.ctx, ast.Store)}
        call = getattr(statement, "value", None)
        called = call.func if isinstance(call, ast.Call) else None
        last_word = getattr(called, "attr", None) or getattr(called, "id", None)
        if isinstance(statement, ast.Raise) or last_word in _SKIPPING:
            return changed | {SKIPS}
        if changed or not names:
            return changed
        first = min(names, key=lambda name: (name.lineno, name.col_offset)).id
        if isinstance(statement, ast.Expr) and isinstance(called, ast.Name):
            # A function may change its arguments, and the variables that it uses.
            reached = self.reached_from(one.id for one in names)
            return {GENERATORS} | (reached & self.text.keys()) - self.defined - self.bound
        if first in ("globals", "locals", "vars") or first in self.defined:
            return {GENERATORS, first}
        return {first}  # CASES.append(...) and CASES[0] = ... store no name, but do change one

    def _define(self, name: str, node: _Named, heads: Sequence[_Located]) -> None:
        self.defined.add(name)
        self._add(name, [*heads, *node.decorator_list])
        if not isinstance(node, ast.ClassDef):
            self._add(name, [node])
            self.arguments[name].update(one.arg for one in (*node.args.args, *node.args.kwonlyargs))
            return
        self.text[name].append("class")
        self._add(name, [*node.bases, *node.keywords])
        for member in node.body:
            if isinstance(member, _Named) and member.name.lower().startswith("test"):
                self._define(f"{name}.{member.name}", member, ())
            else:
                method = getattr(member, "name", "")
                nodes = [*getattr(member, "decorator_list", ()), member]
                self._add(name, nodes, "" if is_special(method) else method)

    def _add(self, name: str, nodes: Sequence[_Located], method: str = "") -> None:
        words = set()
        for node in nodes:
            self.text[name] += self._lines[node.lineno - 1 : node.end_lineno]
            for inner in ast.walk(node):
                if isinstance(inner, ast.Name):
                    self.uses[name].add(inner.id)
                    words.add(inner.id)
                elif isinstance(inner, ast.Attribute):
                    words.add(inner.attr)
                elif isinstance(inner, ast.Constant) and isinstance(inner.value, str):
                    self.strings[name].add(inner.value)
                elif isinstance(inner, ast.Import | ast.ImportFrom):
                    self.imports[name].update(imported for _, imported in _imports(inner))
        self.words[name] |= words
        self.words_by_function[method or name] |= words


def _heads(compound: ast.AST) -> Iterator[_Located]:
    for child in ast.iter_child_nodes(compound):
        if isinstance(child, ast.withitem):
            yield child.context_expr
        elif isinstance(child, ast.expr | ast.pattern):
            yield child


def _imports(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Import]]:
    """Each name that the statement binds, with what it's bound to."""
    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            yield alias.asname or alias.name, Import(node.module or "", alias.name, node.level)
            continue
        package = alias.name.partition(".")[0]
        yield alias.asname or package, Import(alias.name)
        if alias.asname is None and package != alias.name:
            yield package, Import(package)
