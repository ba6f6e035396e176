"""Lets one thread of a process run at a time, until it blocks.

Which thread gets the GIL after some I/O is a matter of luck. Without that luck, the pauses alone
decide the order of a trial, so a short schedule fails every time or never.
"""

from __future__ import annotations

from pytest_raceprobe.agent.pausing.waiting import Waiting
from pytest_raceprobe.system import kernel

# A thread that spins never blocks. After it has kept another waiting twice, turns are given up.
_LONGEST_SECONDS, _MOST_OVERRUNS = 0.5, 2
_CALM_LOOKS = 2


class Turns:
    """Whose turn it is, by native thread id."""

    def __init__(self, waiting: Waiting) -> None:
        self._waiting = waiting
        self.holder = 0
        self._overruns = self._calm = 0

    def take(self, tid: int) -> None:
        if self.holder and self._overruns < _MOST_OVERRUNS and kernel.IS_AVAILABLE:
            self._overruns += not self._waiting.wait_for_turn(self._is_free, _LONGEST_SECONDS)
        self.holder, self._calm = tid, 0

    def _is_free(self) -> bool:
        is_ready = self._waiting.is_ready(self.holder) if self.holder else None
        if is_ready is None:
            return True
        self._calm = 0 if is_ready else self._calm + 1
        return self._calm >= _CALM_LOOKS
