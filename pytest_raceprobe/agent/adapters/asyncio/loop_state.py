"""What a trial knows of each event loop and timer."""

from __future__ import annotations

from typing import Any, NamedTuple

from pytest_raceprobe.agent.accesses.strands import Activation, Strand, Wait
from pytest_raceprobe.agent.accesses.tasks import TaskState
from pytest_raceprobe.agent.adapters.asyncio.arrivals import Arrivals, tasks_behind


class Timeout(NamedTuple):
    """A timer that a task has set, other than to sleep."""

    task: TaskState
    began: float
    seconds: float
    calls: list[Activation]  # that the task was in


class LoopState:
    """One event loop in one trial."""

    def __init__(self) -> None:
        self.tasks: dict[int, TaskState] = {}
        self.held: dict[int, TaskState] = {}  # those with holds
        self.held_since = 0.0  # the latest of them
        self.strands: set[Strand] = set()  # that have run since it last stopped
        self.running: TaskState | None = None
        self.is_the_tests = False
        self.arrivals = Arrivals(self.claim)

    def bind(self, state: TaskState, task: Any) -> TaskState:
        state.bind(task)
        self.tasks[id(task)] = state
        if state.strand.holds:
            self.held[id(task)] = state
        return state

    def claim(self, callback: Any, args: Any) -> Wait | None:
        """Use up the hold of a task that this callback would wake."""
        for key in tasks_behind(callback, args) if self.held else ():
            if (task := self.held.get(key)) is not None and (wait := task.take_hold()) is not None:
                return wait
        return None
