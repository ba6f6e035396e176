"""How long one run of each test took, by some JUnit XML files."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

import pytest

from pytest_raceprobe.plugin.select import junit

_TIMED_OUT = re.compile(r"time(d)?[ -]?out", re.IGNORECASE)


def in_suites(suites: Sequence[Element]) -> list[tuple[junit.Case, float]]:
    """The shortest time of each test, since the others may have been held up."""
    shortest: dict[junit.Case, float] = {}
    for suite in suites:
        for element in suite.iterfind("{*}testcase"):
            if (seconds := _seconds(element)) is not None:
                case = junit.case_of(element)
                shortest[case] = min(seconds, shortest.get(case, seconds))
    return list(shortest.items())


def _seconds(case: Element) -> float | None:
    """A test that was skipped, or that hung until its limit, says nothing of its usual time."""
    if case.find("{*}skipped") is not None:
        return None
    if any(_TIMED_OUT.search(child.get("message", "")) for child in case):
        return None
    trials = case.find("{*}properties/{*}property[@name='raceprobe_trials']")
    try:
        seconds = float(case.get("time", ""))
        seconds /= 1 if trials is None else int(trials.get("value", ""))
    except (ValueError, ZeroDivisionError, OverflowError):
        return None
    return seconds if 0 <= seconds < math.inf else None


def of_items(
    durations: Sequence[tuple[junit.Case, float]], items: Sequence[pytest.Item], root: Path
) -> dict[pytest.Item, float]:
    namesakes = defaultdict(list)
    for item in items:
        namesakes[item.name].append(item)
    return {
        item: seconds
        for case, seconds in durations
        if case.name in namesakes
        for item in junit.match([case], namesakes[case.name], root)[0]
    }
