"""One run under one schedule, as the search and the explaining see it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple, Protocol

from pytest_raceprobe.model.schedule import ConditionValue, Schedule
from pytest_raceprobe.model.trace import Timer, Trace


@dataclass(frozen=True)
class Attempt:
    """A schedule, and what came of it."""

    schedule: Schedule
    trace: Trace
    seconds: float
    failure: str | None = None  # the id of its finding
    is_timing: bool = False  # it failed only because a pause outlasted a limit, which it reported
    seeds: Mapping[str, ConditionValue] = field(default_factory=dict)  # that it had, by kind
    timer: Timer | None = None  # with more time on this, it passed

    @property
    def seeded_schedule(self) -> Schedule:
        return replace(self.schedule, conditions={**self.schedule.conditions, **self.seeds})


class Purpose(Enum):
    """What a run is for. That decides its budget, its shortcuts and whether it's counted."""

    TRIAL = auto()  # it enters the rates
    RECHECK = auto()  # an earlier report's replay
    SIMPLIFY = auto()  # a step towards a cause
    CONFIRM = auto()  # a replay, run as a user would paste it
    CONTROL = auto()  # that replay without its pauses
    MARGIN = auto()  # lateness beyond `max_pause`, which can give a figure and no finding
    CHECK = auto()  # it tells whether another run counts


class RunLabel(NamedTuple):
    """What a run is for, and who asked for it."""

    purpose: Purpose
    by: str  # the strategy or pass. Only --race-debug reads it
    trial: int | None = None  # its number, if it's one


class Run(Protocol):
    """Runs the test once: for real, or in a simulator."""

    def __call__(self, schedule: Schedule, label: RunLabel) -> Attempt: ...
