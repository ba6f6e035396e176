"""Finds the shortest list, or the least number, with which a failure still comes.

These only search. What they find is claimed after `compare` has confirmed it.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from pytest_raceprobe.experiment.budget import OutOfTime

# The search ends once the lateness is known to this share, or to these seconds.
PRECISION, FINEST_SECONDS = 0.12, 0.002
_MOST_RUNS = 10

T = TypeVar("T")


def fewest(members: Sequence[T], fails: Callable[[list[T]], bool]) -> list[T]:
    """Halve a list that fails, keeping its order. Where neither half does, each needs the other.

    This is the recursive form of delta debugging: Zeller, "Yesterday, my program worked" (1999).
    """

    def within(before: list[T], part: list[T], after: list[T]) -> list[T]:
        if len(part) < 2:
            return part
        first, second = part[: len(part) // 2], part[len(part) // 2 :]
        for half in (second, first):
            if fails([*before, *half, *after]):
                return within(before, half, after)
        first = within(before, first, [*second, *after])
        return [*first, *within([*before, *first], second, after)]

    return within([], list(members), [])


def least(fails: Callable[[float], bool], guess: float, most: float) -> float | None:
    """Bisect for the least lateness that fails, starting near a guess. None if none is found."""
    low, high = 0.0, math.inf
    step = max(FINEST_SECONDS, PRECISION * guess) / 2.1
    first = [min(most, guess + step), guess - step]
    with contextlib.suppress(OutOfTime):
        for _ in range(_MOST_RUNS):
            first = [one for one in first if low < one < high]
            if first:
                seconds = first.pop(0)
            elif high == math.inf:
                seconds = min(most, 2 * low + FINEST_SECONDS)
            else:
                seconds = math.sqrt(low * high) if low else high / 4
            low, high = (low, seconds) if fails(seconds) else (seconds, high)
            if low >= most or high - low <= max(FINEST_SECONDS, PRECISION * low):
                break
    if high == math.inf:
        return None
    return guess if low < guess < high <= guess + 2 * step else high
