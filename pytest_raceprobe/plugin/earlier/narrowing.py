"""Narrows a list to the fewest of its members that still bring a failure on."""

from collections.abc import Callable, Sequence
from typing import TypeVar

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
