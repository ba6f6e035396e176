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

    def __str__(self) -> str:
        done = f"{self.trials}" if self.requested is None else f"{self.trials}/{self.requested}"
        if self.seconds_left is None:
            state = "explaining" if self.trials else "starting"
        else:
            minutes, seconds = divmod(math.ceil(self.seconds_left), 60)
            state = f"{minutes}:{seconds:02} left"
        return f"{done} trials, {self.failures} failed, {state}"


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
        self.restart()

    def restart(self) -> None:
        self._due = now() + (_LIVE_SECONDS if self._room else _FIRST_LINE_SECONDS)

    def update(self, name: str, progress: Callable[[], Progress]) -> None:
        if now() < self._due:
            return
        if self._room is None:
            self._due = now() + _LATER_LINES_SECONDS
            self._write_line(f"raceprobe: {name}: {progress()}")
            return
        self._due = now() + _LIVE_SECONDS
        text = f" {progress()}"
        if self._room() <= len(text):
            self._write_line("")
        self._write(f"{_SAVE}{text[: self._room() - 1]}{_CLEAR}{_RESTORE}")
        self._is_showing = True

    def clear(self) -> None:
        if self._is_showing:
            self._write(_CLEAR)
            self._is_showing = False
