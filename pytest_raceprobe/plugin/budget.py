"""Shares --race-budget among the tests that this process will probe."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import pytest

from pytest_raceprobe.agent.shared_state import now


class Budget:
    def __init__(
        self,
        seconds: float,
        items: Sequence[pytest.Item],
        workers: int = 1,
        batch_of: Callable[[pytest.Item], Hashable] = id,
    ) -> None:
        """A worker isn't told ahead which items it will get. It expects an even part of them,
        and the whole of any batch that it has begun."""
        self._seconds, self._batch_of = seconds, batch_of
        self._expected = math.ceil(len(items) / workers)
        self._left_in_batch = Counter(map(batch_of, items))
        self._ends: float | None = None

    def take(self, item: pytest.Item) -> float:
        """The seconds for this item. What it leaves unused goes to the later ones."""
        self._ends = self._ends or now() + self._seconds
        batch = self._batch_of(item)
        sharers = max(1, self._expected, self._left_in_batch[batch])
        self._expected -= 1
        self._left_in_batch[batch] -= 1
        return max(0.0, self._ends - now()) / sharers
