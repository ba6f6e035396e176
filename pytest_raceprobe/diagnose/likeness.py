"""Tells whether a run's failure is the one that was asked for."""

import re
from collections.abc import Iterator

from pytest_raceprobe.diagnose import tracebacks
from pytest_raceprobe.diagnose.evidence import Incident
from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.model.target import AsSeen, Matching, SameFinding, Sought
from pytest_raceprobe.report.model import Finding
from pytest_raceprobe.system import source

_ANY = "*"
# Paths, and words with a digit in them: ids, ports, addresses, counts and times.
_VARYING = re.compile(r"""[^\s'"]*[/\\][^\s'"]*|[\w.+-]*\d[\w.+-]*""")
_VALUES = re.compile(r"""(?<!\w)b?('[^']*'|"[^"]*")|[\[{].*[\]}]|\b(None|True|False)\b""")
_EXCEPTION_NAME = re.compile(r"\b\w*(?:Error|Exception)\b")
_TIMEOUT = re.compile(r"time(d |d|-| )?out|^Empty:", re.IGNORECASE)
_LONGEST_COMPARED = 400


def is_target(outcome: Outcome, target: Sought) -> bool:
    if (finding := outcome.finding) is None:
        return False
    if isinstance(target, SameFinding):
        return finding.id == target.id
    if isinstance(target, Matching):
        said = [f"{one.name}: {one.message}" for one in _incidents(outcome)]
        if finding.kind in ("hang", "crash"):
            said.append(f"{finding.summary}: {finding.message}")
        return any(map(target.pattern.search, said))
    if target.kind == "hang":
        return outcome.hung
    if target.kind == "crash":
        return finding.kind == "crash"
    if outcome.hung and _would_time_out(finding, target):
        return True
    return any(_is_like(one, target) for one in _incidents(outcome))


def _would_time_out(hang: Finding, seen: AsSeen) -> bool:
    """Our time limit may end a hang before the test's own does, at the line where that ran out."""
    if seen.place is None or not _TIMEOUT.search(f"{seen.name}: {seen.message}"):
        return False
    file, line = seen.place
    frames = (frame for stack in hang.stacks for frame in stack.frames)
    return any(frame.line == line and file.endswith(frame.file) for frame in frames)


def _incidents(outcome: Outcome) -> Iterator[Incident]:
    """Yield the first cause, and what plain pytest would have shown, which may be its echo."""
    if outcome.cause is not None:
        yield outcome.cause
    if (failure := outcome.result.failure) is not None and not outcome.hung:
        yield failure.incident
        if (inner := tracebacks.passed_on(failure.incident.message)) is not None:
            frames = [(source.real_file(one.file), one.number, "") for one in inner.lines]
            yield Incident("process", "", inner.name, inner.message, frames)


def _is_like(incident: Incident, seen: AsSeen) -> bool:
    if incident.name != seen.name:
        return False
    is_placed = seen.place is not None and bool(incident.frames)
    if is_placed and seen.place not in [frame[:2] for frame in incident.frames]:
        return False
    return says_the_same(seen.message, incident.message, is_same_line=is_placed)


def says_the_same(seen: str, ours: str, *, is_same_line: bool) -> bool:
    """Compare two messages, less what varies. At one line, the values in them may differ too."""
    seen, ours = _first_line(seen), _first_line(ours)
    is_of_values = seen.startswith("assert ") or ours.startswith("assert ")  # pytest wrote it
    if not is_same_line:
        return _words(ours) == _words(seen) if is_of_values else _begins(_words(ours), _words(seen))
    # One `assert not errors` stands for as many failures as there are kinds of error.
    quoted, our_quoted = (set(_EXCEPTION_NAME.findall(text)) for text in (seen, ours))
    if quoted and our_quoted and not quoted & our_quoted:
        return False
    return is_of_values or _begins(_words(_VALUES.sub(_ANY, ours)), _words(_VALUES.sub(_ANY, seen)))


def _first_line(message: str) -> str:
    return message.strip().partition("\n")[0][:_LONGEST_COMPARED]


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", _VARYING.sub(_ANY, text.removesuffix("...")))


def _begins(ours: list[str], seen: list[str]) -> bool:
    """Another runner may have cut its message short, even within a word."""
    return " ".join(ours).startswith(" ".join(seen))
