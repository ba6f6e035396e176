"""Shows how a test's trials are going: live on a terminal, a line now and then in a log."""

import math
from collections.abc import Callable
from typing import NamedTuple

from pytest_raceprobe.system.clock import now

_LIVE_SECONDS = 0.1
_FIRST_LINE_SECONDS, _LATER_LINES_SECONDS = 10.0, 30.0
_SAVE, _RESTORE, _CLEAR = "\x1b7", "\x1b8", "\x1b[K"


class Progress(NamedTuple):
    """How far a test's trials have come."""

    trials: int
    requested: int | None
    failures: int
    seconds_left: float | None  # None during the runs that enter no rate
    replays: int = 0  # runs that recheck earlier findings, which come before any trial
    doing: str = "explaining"  # once the trials are over

    def __str__(self) -> str:
        if self.replays and not self.trials:
            return f"replaying earlier findings, run {self.replays}"
        done = f"{self.trials}" if self.requested is None else f"{self.trials}/{self.requested}"
        if self.seconds_left is None:
            state = self.doing if self.trials else "starting"
        else:
            state = f"{clock_text(self.seconds_left)} left"
        return f"{done} trials, {self.failures} failed, {state}"


class RunProgress(NamedTuple):
    """How far a run with a budget has come."""

    test: int  # from 1
    tests: int
    budget: float
    seconds: float

    def beside(self, test: Progress) -> str:
        """The test's progress and the run's. A test that has no time left says nothing of it."""
        if self.seconds > self.budget:
            state = f"{clock_text(self.seconds - self.budget)} over the budget"
        else:
            state = f"{clock_text(self.budget - self.seconds)} left of the budget"
        own = str(test) if test.seconds_left is None else str(test).rpartition(", ")[0]
        return f"{own}; test {self.test} of {self.tests}, {state}"


def clock_text(seconds: float) -> str:
    minutes, rest = divmod(math.ceil(seconds), 60)
    return f"{minutes}:{rest:02}"


class Display:
    """Writes the progress, no more often than a terminal or a log can bear."""

    def __init__(
        self,
        write: Callable[[str], object],
        write_line: Callable[[str], object],
        room: Callable[[], int] | None,
    ) -> None:
        """`room` gives the columns left on the cursor's line; it's None if this is no terminal."""
        self._write, self._write_line, self._room = write, write_line, room
        self._is_showing = False
        self.of_run: Callable[[], RunProgress] | None = None
        self._due = now() + (_LIVE_SECONDS if room else _FIRST_LINE_SECONDS)

    def restart(self) -> None:
        """A new test begins. A log is told of the whole run however short its tests are."""
        if self._room is not None:
            self._due = now() + _LIVE_SECONDS
        elif self.of_run is None:
            self._due = now() + _FIRST_LINE_SECONDS

    def _text(self, progress: Progress) -> str:
        return self.of_run().beside(progress) if self.of_run else str(progress)

    def update(self, name: str, progress: Callable[[], Progress]) -> None:
        if now() < self._due:
            return
        if self._room is None:
            self._due = now() + _LATER_LINES_SECONDS
            self._write_line(f"raceprobe: {name}: {self._text(progress())}")
            return
        self._due = now() + _LIVE_SECONDS
        text = f" {self._text(progress())}"
        if self._room() <= len(text):
            self._write_line("")
        self._write(f"{_SAVE}{text[: self._room() - 1]}{_CLEAR}{_RESTORE}")
        self._is_showing = True

    def say(self, line: str) -> None:
        """Write a line of its own, now."""
        self.clear()
        self._write_line(f"raceprobe: {line}")

    def clear(self) -> None:
        if self._is_showing:
            self._write(_CLEAR)
            self._is_showing = False
