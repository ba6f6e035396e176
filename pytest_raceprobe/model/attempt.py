"""One run under one schedule, as the search and the explaining see it."""

from dataclasses import dataclass
from typing import Protocol

from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.trace import Trace


@dataclass(frozen=True)
class Attempt:
    """A schedule, and what came of it."""

    schedule: Schedule
    trace: Trace
    seconds: float
    failure: str | None = None  # the id of its finding
    is_timing: bool = False  # it failed only because our pauses used up one of its timers


class Executor(Protocol):
    """Runs the test once: for real, or in a simulator. `origin` is who asks, for --race-debug."""

    def __call__(self, schedule: Schedule, origin: str) -> Attempt: ...
