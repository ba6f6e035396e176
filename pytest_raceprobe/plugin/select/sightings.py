"""How each test failed in another run, and which tests had run before it."""

import functools
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_raceprobe.diagnose import tracebacks
from pytest_raceprobe.diagnose.tracebacks import Line, Printed
from pytest_raceprobe.model.target import AsSeen
from pytest_raceprobe.plugin.select.junit import Index, Ran, Trouble
from pytest_raceprobe.report import words
from pytest_raceprobe.system import source

_IN_FIXTURE = re.compile(r'failed on (?:setup|teardown) with "(.*)"', re.DOTALL)
_WORKER_CRASHED = re.compile(r"worker '.*' crashed while running")
_TIMED_OUT = re.compile(r"Timeout \(?>[\d.]+s")  # pytest-timeout's
_FROM_A_THREAD = "PytestUnhandledThreadExceptionWarning"  # where warnings are errors
_LONGEST_TEXT = 200


@dataclass(frozen=True)
class Sighting:
    """One test's failure in that run."""

    target: AsSeen | None
    leads: tuple[tuple[str, int], ...]  # the traceback's lines, as they are here
    notes: tuple[str, ...]
    suite: Sequence[tuple[pytest.Item | None, float]]  # None for a test that isn't collected here
    position: int  # of the failure, in `suite`


def sightings(
    suites: Sequence[Sequence[Ran]], collected: Sequence[pytest.Item], root: Path
) -> dict[pytest.Item, Sighting]:
    index = Index(collected, root)
    seen: dict[pytest.Item, list[Sighting]] = defaultdict(list)
    for suite in suites:
        named = [index.named(ran.case) for ran in suite]
        order = [
            (next(iter(items), None), ran.seconds) for items, ran in zip(named, suite, strict=True)
        ]
        for position, (items, ran) in enumerate(zip(named, suite, strict=True)):
            for item in items if ran.troubles else ():
                folders = [str(root), *map(str, item.path.parents[:-1]), *sys.path]
                seen[item] += [
                    Sighting(*read_target(trouble, folders), (), order, position)
                    for trouble in ran.troubles
                ]
    return {item: _commonest(ones) for item, ones in seen.items()}


def _commonest(seen: Sequence[Sighting]) -> Sighting:
    """Choose among the failures of a test that several runs or reruns have had."""

    def kind(one: Sighting) -> object:
        return one.target and (one.target.kind, one.target.name, one.target.place)

    counts = Counter(map(kind, seen))
    chosen = max(seen, key=lambda one: (one.target is not None, counts[kind(one)]))
    others = {kind(one): one.target for one in reversed(seen) if kind(one) != kind(chosen)}
    notes = [
        f"it has also failed with {other.text}. To go after that, give --race-match"
        for other in others.values()
        if other is not None
    ]
    if chosen.target is None:
        notes = [
            "its failure names no exception, so any counts: to go after one, give --race-match"
        ]
    return Sighting(chosen.target, chosen.leads, tuple(notes), chosen.suite, chosen.position)


def read_target(
    trouble: Trouble, folders: Sequence[str]
) -> tuple[AsSeen | None, tuple[tuple[str, int], ...]]:
    """Return the failure if it can be read, and its lines in files that are in these folders."""
    folders = tuple(folders)
    message = found[1] if (found := _IN_FIXTURE.fullmatch(trouble.message)) else trouble.message
    if _WORKER_CRASHED.match(message):
        return AsSeen("a crash of the test's process", "crash"), ()
    raised = _exception(trouble._replace(message=message))
    lines = [*tracebacks.lines_in(trouble.text), *(raised.lines if raised else ())]
    leads = tuple(dict.fromkeys(filter(None, (_here(line, folders) for line in lines))))
    if raised is None:
        return None, leads
    text = words.one_line(str(raised).partition("\n")[0])[:_LONGEST_TEXT]
    if raised.name == "Failed" and _TIMED_OUT.match(raised.message):
        return AsSeen(f"a hang ({text})", "hang"), leads
    # A number alone may be of another version of the file.
    places = [_here(line, folders) for line in raised.lines if line.text]
    own = [one for one in places if one and source.classify(one[0], (), ()) == source.OWN]
    place = own[-1] if own else None
    text += f", at {os.path.basename(place[0])}:{place[1]}" if place else ""
    return AsSeen(text, "error", raised.name, raised.message, place), leads


def _exception(trouble: Trouble) -> Printed | None:
    shown = tracebacks.as_pytest_shows(trouble.text)
    # pytest cuts a long message short in the attribute, so the text's own comes first.
    first_line, _, more = trouble.message.partition("\n")
    as_native = trouble.text.partition(f"\n{first_line}\n")[2] if more else ""
    for quoting in (shown.message if shown else as_native, trouble.message):
        if inner := tracebacks.passed_on(quoting):
            return inner
    printed = tracebacks.passed_on(trouble.text)
    outer = _headline(trouble) or shown
    if outer is None or outer.name.endswith("ExceptionGroup"):
        return printed or outer
    if outer.name == _FROM_A_THREAD and (cause := tracebacks.cause_in(trouble.text)):
        return _exception(Trouble(text=cause)) or outer
    return outer._replace(lines=tracebacks.lines_of_last(trouble.text))


def _headline(trouble: Trouble) -> Printed | None:
    """pytest puts the type in the message, and other runners in an attribute of its own."""
    said = tracebacks.headline(trouble.message)
    if kind := _class_name(trouble.type):
        return said if said and said.name == kind else Printed(kind, trouble.message)
    is_bare_assert = trouble.message.startswith("assert ")
    return said if is_bare_assert or _class_name(trouble.message.partition(":")[0]) else None


def _class_name(text: str) -> str | None:
    """A plain word in lower case, such as `failure`, is no exception's name."""
    found = tracebacks.headline(text)
    return found.name if found and ("." in text or not text.islower()) else None


@functools.lru_cache(maxsize=4096)  # many failures share most of their lines
def _here(line: Line, folders: tuple[str, ...]) -> tuple[str, int] | None:
    """Find a line of another checkout in this one, where edits may have moved it."""
    for file in _files_like(line.file, folders):
        if not line.text:
            return file, line.number
        texts = enumerate(map(str.strip, source.source_lines(file)), 1)
        same = [number for number, text in texts if _code(text) == _code(line.text)]
        if same:
            return file, min(same, key=lambda number: abs(number - line.number))
    return None


def _code(text: str) -> str:
    return text.partition("  #")[0]


def _files_like(path: str, folders: Sequence[str]) -> Iterator[str]:
    """Yield the files here whose paths end as this one does, the longest likeness first."""
    parts = [part for part in re.split(r"[/\\]", path) if part not in ("", ".", "..")]
    for start in range(len(parts)):
        for folder in folders:
            if os.path.isfile(file := os.path.join(folder, *parts[start:])):
                yield os.path.abspath(file)
