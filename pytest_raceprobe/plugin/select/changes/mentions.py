"""Guesses from names alone how many calls lie between some code and an edited function.

A whole suite may import the edited file, and a budget reaches only its first tests. The guess puts
them in order, and never decides whether a test is chosen.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable

from pytest_raceprobe.plugin.select.changes.definitions import Definitions, is_special

# A method may be called by a base class or a framework, so naming its class counts for something.
_STEPS_FROM_CLASS = 3


class Mentions:
    """The names that lead to the edited ones."""

    def __init__(self, modules: Iterable[Definitions], edited: Iterable[str]) -> None:
        """`edited` has qualified names, such as `Store.save`."""
        users = defaultdict(set)
        for module in modules:
            for user, words in module.words_by_function.items():
                for word in words:
                    users[word].add(user)
        self._steps: dict[str, int] = {}
        queue = sorted(start for name in edited for start in _starts(name))
        while queue:
            steps, word = heapq.heappop(queue)
            if word not in self._steps:
                self._steps[word] = steps
                for user in users[word] - self._steps.keys():
                    heapq.heappush(queue, (steps + 1, user))

    def nearest(self, words: Iterable[str]) -> tuple[int, str] | None:
        """Return the one of these words that is fewest steps from an edit, after those steps."""
        return min(((self._steps[one], one) for one in words if one in self._steps), default=None)


def _starts(qualified: str) -> list[tuple[int, str]]:
    *owners, name = qualified.split(".")
    if owners and is_special(name):
        return [(0, owners[-1])]
    return [(0, name), *((_STEPS_FROM_CLASS, owner) for owner in owners)]
