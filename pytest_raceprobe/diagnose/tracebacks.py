"""Reads an exception and its lines from text, as Python or pytest has printed them."""

import itertools
import re
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from pytest_raceprobe.diagnose.echoes import is_echo

_HEADER = re.compile(r"Traceback \(most recent call last\):$", re.MULTILINE)
_FRAME = re.compile(r'\s*File "(?P<file>.+)", line (?P<line>\d{1,9})(, in .*)?$')
# pytest's long style ends a frame with this, and its short style begins one.
_LOCATION = re.compile(r"(?P<file>\S.*\.py):(?P<line>\d{1,9}):( in (?P<function>.+)| [\w.]*)?$")
_EXCEPTION = re.compile(r"(?:[\w<>]+\.)*(?P<name>[^\W\d]\w*)(?::(?P<message>\s.*|)|)$", re.DOTALL)
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_GROUP_MARGIN = re.compile(r"^ *[|+]( |$)", re.MULTILINE)


class Line(NamedTuple):
    """One frame. Its file is named as on the machine that printed it."""

    file: str
    number: int
    text: str = ""


class Printed(NamedTuple):
    """An exception."""

    name: str
    message: str
    lines: tuple[Line, ...] = ()  # outermost first

    def __str__(self) -> str:
        return f"{self.name}: {self.message}" if self.message else self.name


def headline(text: str) -> Printed | None:
    """Read `ExceptionType: message`, or a bare `assert` as pytest shows one."""
    text = text.strip()
    if text.startswith("assert "):
        return Printed("AssertionError", text)
    found = _EXCEPTION.match(text)
    return Printed(found["name"], (found["message"] or "").strip()) if found else None


def passed_on(text: str) -> Printed | None:
    """Find the exception of a child, a rank or a group, whose traceback is quoted in `text`."""
    raised = [one for one in _tracebacks(text) if not one.name.endswith("ExceptionGroup")]
    return min(raised, key=lambda one: is_echo(str(one)), default=None)


def _tracebacks(text: str) -> Iterator[Printed]:
    """Yield the last exception of each chain that Python has printed."""
    for part in _HEADER.split(_GROUP_MARGIN.sub("", text))[1:]:
        rows = part.strip("\n").split("\n")
        depth = _indent(rows[0])
        body = list(itertools.takewhile(lambda row: _indent(row) >= depth, rows))  # noqa: B023
        rest = textwrap.dedent("\n".join(rows[len(body) :]))
        if not any(words in rest for words in _CHAINED):
            found = headline(rest.partition("\n")[0])
            yield from [found._replace(lines=tuple(lines_in("\n".join(body))))] if found else []


def _indent(row: str) -> int:
    return len(row) - len(row.lstrip())


def lines_in(text: str) -> Iterator[Line]:
    """Yield the frames of a traceback in Python's style or in any of pytest's."""
    rows = [re.sub(r"^E {3}", "", row) for row in text.split("\n")]
    marked = ""
    for row, following in itertools.pairwise([*rows, ""]):
        if row.startswith(">"):
            marked = row[1:].strip()
        elif found := _FRAME.match(row):
            has_text = _indent(following) > _indent(row)
            yield Line(found["file"], int(found["line"]), following.strip() if has_text else "")
        elif found := _LOCATION.match(row):
            shown = following.strip() if found["function"] else marked
            yield Line(found["file"], int(found["line"]), shown)
            marked = ""


def lines_of_last(text: str) -> tuple[Line, ...]:
    """Return the frames of a chain's last exception, and of the worker that first raised it."""
    *causes, last = re.split("|".join(_CHAINED), text)
    remote = [cause for cause in causes[-1:] if "RemoteTraceback" in cause]
    return tuple(line for part in (last, *remote) for line in lines_in(part))


def cause_in(text: str) -> str:
    """Return the part of a chain that tells of the exception before its last."""
    return "".join(re.split("|".join(_CHAINED), text)[-2:-1])


def as_pytest_shows(text: str) -> Printed | None:
    """Read the last exception whose lines begin with `E`."""
    blocks = re.findall(r"(?:^E(?: .*)?\n?)+", text, re.MULTILINE)
    return headline(textwrap.dedent(re.sub(r"(?m)^E", "", blocks[-1]))) if blocks else None
