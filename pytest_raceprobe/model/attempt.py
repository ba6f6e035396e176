"""One run under one schedule, as the search and the explaining see it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from pytest_raceprobe.model.schedule import ConditionValue, Schedule
from pytest_raceprobe.model.trace import Trace


@dataclass(frozen=True)
class Attempt:
    """A schedule, and what came of it."""

    schedule: Schedule
    trace: Trace
    seconds: float
    failure: str | None = None  # the id of its finding
    is_timing: bool = False  # it failed only because our pauses used up one of its timers
    seeds: Mapping[str, ConditionValue] = field(default_factory=dict)  # that it had, by kind

    @property
    def seeded_schedule(self) -> Schedule:
        return replace(self.schedule, conditions={**self.schedule.conditions, **self.seeds})


class Executor(Protocol):
    """Runs the test once: for real, or in a simulator. `origin` is who asks, for --race-debug."""

    def __call__(self, schedule: Schedule, origin: str) -> Attempt: ...
