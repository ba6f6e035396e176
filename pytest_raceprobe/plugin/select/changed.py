"""--race-changed: the tests that were added or edited since a git ref."""

import ast
import inspect
import os
import subprocess
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path

import pytest

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.plugin import internals

_WHOLE_FILE = "*"
_NAMED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Changes:
    """What differs between the working tree and the commit at which it parted from a ref."""

    def __init__(self, ref: str, folder: Path) -> None:
        self._top = folder
        top = self._git("rev-parse", "--show-toplevel", problem=f"{folder} isn't in a git checkout")
        self._top = Path(os.fsdecode(top.removesuffix(b"\n")))
        unknown = f"git doesn't know the ref {ref!r}. In a shallow clone, fetch it first"
        verify = ("rev-parse", "--quiet", "--verify", "--end-of-options", f"{ref}^{{commit}}")
        commit = self._git(*verify, problem=unknown).decode().strip()
        try:
            # What others have changed in the ref since then is no change of ours.
            self._base = self._git("merge-base", commit, "HEAD").decode().strip()
        except UsageError:
            self._base = commit  # a shallow clone has no common ancestor
        # Each changed file's earlier path, if it had one.
        self._was: dict[Path, str | None] = {}
        for name in self._words("ls-files", "-z", "--others", "--exclude-standard"):
            self._was[self._top / name] = None
        words = self._words("diff", "-z", "--name-status", "--find-renames", self._base, "--")
        for status in words:
            old = next(words)
            new = next(words) if status[0] in "RC" else old
            self._was[self._top / new] = None if status[0] in "AC" else old
        self._edited: dict[str | Path, set[str]] = {}

    def _git(self, *arguments: str, problem: str = "git failed") -> bytes:
        try:
            git = subprocess.run(
                ["git", *arguments], cwd=self._top, stdin=subprocess.DEVNULL, capture_output=True
            )
        except OSError as error:
            raise UsageError(f"--race-changed: can't run git: {error.strerror}") from None
        if git.returncode:
            said = git.stderr.decode(errors="replace").strip()
            raise UsageError(f"--race-changed: {problem}" + (f" ({said})" if said else ""))
        return git.stdout

    def _words(self, *arguments: str) -> Iterator[str]:
        return map(os.fsdecode, self._git(*arguments).split(b"\0")[:-1])

    def touch(self, item: pytest.Item) -> bool:
        """Whether the test is new, or it, its class or one of its fixtures was edited."""
        if not isinstance(item, pytest.Function):  # a doctest, or another plugin's kind of test
            return item.path.resolve() in self._was
        if "pytestmark" in self._edited_in(item.path):
            return True
        for file, qualname in _places(item):
            names = accumulate(qualname.split("."), lambda outer, inner: f"{outer}.{inner}")
            if not self._edited_in(file).isdisjoint((_WHOLE_FILE, *names)):
                return True
        return False

    def _edited_in(self, file: str | Path) -> set[str]:
        if file not in self._edited:
            self._edited[file] = self._compare(Path(file).resolve())
        return self._edited[file]

    def _compare(self, path: Path) -> set[str]:
        # A virtual environment inside the checkout may be untracked, and so look new.
        if path not in self._was or "site-packages" in path.parts:
            return set()
        if (old := self._was[path]) is None:
            return {_WHOLE_FILE}
        before = self._git("cat-file", "blob", f"{self._base}:{old}")
        try:
            return edited_names(before, path.read_bytes())
        except (SyntaxError, ValueError, OSError):
            return {_WHOLE_FILE}


def _places(item: pytest.Function) -> Iterator[tuple[str | Path, str]]:
    """The file and qualified name of each definition that the test is made of."""
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    yield item.path, ".".join([*classes, item.originalname])
    fixtures = [internals.fixtures_in_effect(item, name) for name in item.fixturenames]
    for function in (item.function, *(one for chain in fixtures for one in chain)):
        if code := getattr(inspect.unwrap(function), "__code__", None):
            yield code.co_filename, code.co_qualname
    for base in item.cls.__mro__ if item.cls else ():
        if file := getattr(inspect.getmodule(base), "__file__", None):
            yield file, base.__qualname__


def edited_names(before: bytes, after: bytes) -> set[str]:
    """The qualified names of a module whose text differs, or that use a name whose text does."""
    old, new = _Definitions(before), _Definitions(after)
    edited = {name for name in {*old.text, *new.text} if old.text[name] != new.text[name]}
    pending = list(edited)
    while pending:
        users = new.users[pending.pop()] - edited
        edited |= users
        pending += users
    return edited


class _Definitions:
    """The text behind each name of a module. A class's text leaves out its tests."""

    def __init__(self, source: bytes) -> None:
        self.text: dict[str, list[bytes | str]] = defaultdict(list)
        self.users: dict[str, set[str]] = defaultdict(set)
        self._lines = source.splitlines()
        self._read_block(internals.despite_other_parsers(lambda: ast.parse(source)))

    def _read_block(self, block: ast.AST) -> None:
        for node in ast.iter_child_nodes(block):
            if isinstance(node, _NAMED):
                self._define(node.name, node)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                # One by one, since a new test often adds a name to a line of imports.
                for alias in node.names:
                    name = alias.asname or alias.name.partition(".")[0]
                    self.text[name].append(f"{getattr(node, 'module', '')} {alias.name}")
            elif isinstance(getattr(node, "body", None), list):  # if, try, with, for
                self._read_block(node)
            elif isinstance(node, ast.stmt):
                names = [one for one in ast.walk(node) if isinstance(one, ast.Name)]
                stored = [one for one in names if isinstance(one.ctx, ast.Store)]
                # CASES.append(...) and CASES[0] = ... store no name, but do change one.
                for one in stored or sorted(names, key=lambda n: (n.lineno, n.col_offset))[:1]:
                    self._add(one.id, [node])

    def _define(
        self, name: str, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    ) -> None:
        if not isinstance(node, ast.ClassDef):
            self._add(name, [*node.decorator_list, node])
            return
        self.text[name].append("class")
        self._add(name, [*node.decorator_list, *node.bases, *node.keywords])
        for member in node.body:
            if isinstance(member, _NAMED) and member.name.lower().startswith("test"):
                self._define(f"{name}.{member.name}", member)
            else:
                self._add(name, [*getattr(member, "decorator_list", ()), member])

    def _add(self, name: str, nodes: Sequence[ast.stmt | ast.expr | ast.keyword]) -> None:
        for node in nodes:
            self.text[name] += self._lines[node.lineno - 1 : node.end_lineno]
            for inner in ast.walk(node):
                if isinstance(inner, ast.Name):
                    self.users[inner.id].add(name)
