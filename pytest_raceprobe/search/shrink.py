"""Two searches for the least that still fails."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from pytest_raceprobe.plan import Plan

T = TypeVar("T")


def ddmin(items: Sequence[T], fails: Callable[[tuple[T, ...]], bool]) -> tuple[T, ...]:
    """Zeller and Hildebrandt's delta debugging: no single item can go from the result."""
    kept, chunks = tuple(items), 2
    while len(kept) > 1:
        size = math.ceil(len(kept) / chunks)
        starts = range(0, len(kept), size)
        without = (kept[:start] + kept[start + size :] for start in starts)
        smaller = next((rest for rest in without if fails(rest)), None)
        if smaller is not None:
            kept, chunks = smaller, max(2, chunks - 1)
        elif size == 1:
            break
        else:
            chunks *= 2
    return kept


def fewest_holds(plan: Plan, fails: Callable[[Plan], bool]) -> Plan:
    return replace(plan, holds=ddmin(plan.holds, lambda kept: fails(replace(plan, holds=kept))))


def last_true(count: int, holds: Callable[[int], bool]) -> int:
    """The end of the run of indexes from 0 for which `holds`; -1 if it's empty."""
    good, step = -1, 1
    while good + step < count and holds(good + step):
        good, step = good + step, step * 2
    bad = min(count, good + step)
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if holds(middle) else (good, middle)
    return good
