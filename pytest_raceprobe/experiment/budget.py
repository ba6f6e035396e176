"""Nested deadlines. Each step takes a part of its caller's time, and so can't overrun it."""

import math
from collections.abc import Callable


class OutOfTime(Exception):
    """There is no time for another run."""


class Budget:
    """The time that some work may still take."""

    def __init__(
        self, now: Callable[[], float], seconds_left: Callable[[], float] = lambda: math.inf
    ) -> None:
        self.now, self._seconds_left = now, seconds_left

    @property
    def seconds_left(self) -> float:
        return self._seconds_left()

    def part(self, share: float = 1.0, *, most: float = math.inf, least: float = 0.0) -> "Budget":
        """Return a share of what is left now. Only its first `least` seconds may overrun this."""
        began = self.now()
        ends = began + min(most, share * self.seconds_left)

        def seconds_left() -> float:
            now = self.now()
            return max(began + least - now, min(ends - now, self.seconds_left))

        return Budget(self.now, seconds_left)

    def allows(self, seconds: float = 0.0) -> bool:
        return self.seconds_left > seconds

    def require(self, seconds: float = 0.0) -> None:
        """Raise OutOfTime unless more than this is left."""
        if not self.allows(seconds):
            raise OutOfTime
