"""Picks the part of a commit's diff that touches the functions of a finding's cause."""

import ast
import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from pytest_raceprobe.cli.bisect.checkout import Checkout
from pytest_raceprobe.cli.bisect.repository import GitError
from pytest_raceprobe.model import sites
from pytest_raceprobe.report import words
from pytest_raceprobe.report.model import Finding

_MOST_LINES = 60
_HUNK = re.compile(r"^@@ -(\d+)(?:,\d+)? \+(\d+)(?:,\d+)? @@", re.MULTILINE)
_PLAIN_DIFF = ("--no-color", "--no-ext-diff", "--no-textconv", "--no-renames")


class _Function(NamedTuple):
    name: str  # qualified, without "<locals>"
    first: int
    last: int


class _Hunk(NamedTuple):
    path: str
    text: str
    functions: set[str]  # in which it adds or removes a line


def cause_files(finding: Finding) -> set[str]:
    return {file for file, _ in _cause_lines(finding)}


def excerpt(checkout: Checkout, commit: str, finding: Finding) -> list[str]:
    """Return a heading and the diff's lines. Without such a part: the cause's files, or all."""
    if not (parents := checkout.describe(commit, "%P").split()):
        return []
    paths = checkout.paths("diff", "--name-only", *_PLAIN_DIFF, parents[0], commit)
    python = [path for path in paths if path.endswith(".py")]
    hunks = [hunk for path in python for hunk in _hunks(checkout, parents[0], commit, path)]
    names = _cause_functions(checkout, finding)
    in_functions = [
        one for one in hunks if any(_are_related(name, names) for name in one.functions)
    ]
    in_files = [one for one in hunks if any(_is_file(one.path, f) for f in cause_files(finding))]
    if in_functions:
        return _shown("Its changes to the cause's functions:", in_functions, commit)
    if in_files:
        return _shown("Its changes to the cause's files, in other functions:", in_files, commit)
    has_lines = bool(cause_files(finding))  # a seed has none
    heading = "It changes none of the cause's files, but these:" if has_lines else "Its changes:"
    if hunks:
        return _shown(heading, hunks, commit)
    return [heading, *(f"  {path}" for path in paths[:_MOST_LINES])]


def _shown(heading: str, hunks: list[_Hunk], commit: str) -> list[str]:
    lines, path = [], None
    for hunk in hunks:
        lines += [f"--- {hunk.path}"] if hunk.path != path else []
        lines += hunk.text.rstrip("\n").split("\n")
        path = hunk.path
    if (more := len(lines) - _MOST_LINES) > 0:
        lines[_MOST_LINES:] = [f"... and {words.count(more, 'line')}: git show {commit[:12]}"]
    return [heading, *(f"  {line}" for line in lines)]


def _cause_lines(finding: Finding) -> list[tuple[str, int]]:
    lines = [(pause.file, pause.line) for pause in finding.pauses]
    for step in (*finding.order, finding.timer):
        lines += [(step.file, step.line)] if step else []
        lines += [(step.via.file, step.via.line)] if step and step.via else []
    return [(file, line) for file, line in lines if file]


def _cause_functions(checkout: Checkout, finding: Finding) -> set[str]:
    """Name them as the finding does, and by their lines at HEAD where it gives only those."""
    names = {step.function for step in finding.order}
    names |= {sites.split(pause.at)[1] for pause in finding.pauses}
    tracked = checkout.paths("ls-tree", "-r", "--name-only", checkout.head)
    for file, line in _cause_lines(finding):
        for path in (path for path in tracked if _is_file(path, file)):
            names |= _around(_functions(checkout, checkout.head, path), line)
    return {name.replace("<locals>.", "") for name in names}


def _is_file(path: str, file: str) -> bool:
    """A finding's paths start from pytest's rootdir or from a package, and not from the top."""
    return f"/{path}".endswith(f"/{file}")


def _are_related(name: str, others: set[str]) -> bool:
    """Whether it's one of them, or lies around or within one."""
    return any(f"{name}.".startswith(f"{one}.") or one.startswith(f"{name}.") for one in others)


def _hunks(checkout: Checkout, parent: str, commit: str, path: str) -> Iterator[_Hunk]:
    diff = checkout.git("diff", *_PLAIN_DIFF, "--unified=3", parent, commit, "--", path)
    before, after = (_functions(checkout, one, path) for one in (parent, commit))
    headers = list(_HUNK.finditer(diff))
    for header, end in zip(headers, [*(one.start() for one in headers[1:]), None], strict=False):
        text, old, new = diff[header.start() : end], int(header[1]), int(header[2])
        touched: set[str] = set()
        for mark in (line[:1] for line in text.split("\n")[1:]):
            touched |= _around(before, old) if mark == "-" else set()
            touched |= _around(after, new) if mark == "+" else set()
            old, new = old + (mark not in ("+", "\\")), new + (mark not in ("-", "\\"))
        yield _Hunk(path, text, touched)


def _around(functions: list[_Function], line: int) -> set[str]:
    """Name the innermost function that has a line, if any has."""
    return set([one.name for one in functions if one.first <= line <= one.last][-1:])


def _functions(checkout: Checkout, commit: str, path: str) -> list[_Function]:
    """List a file's functions, each before those within it."""
    with contextlib.suppress(GitError, SyntaxError, ValueError):
        text = checkout.git("cat-file", "blob", f"{commit}:{path}")
        return list(_defined_in(ast.parse(text.encode(errors="surrogateescape")), ""))
    return []


def _defined_in(parent: ast.AST, prefix: str) -> Iterator[_Function]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first = min(one.lineno for one in (node, *node.decorator_list))
            yield _Function(prefix + node.name, first, node.end_lineno or first)
        is_named = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        yield from _defined_in(
            node, f"{prefix}{getattr(node, 'name', '')}." if is_named else prefix
        )
