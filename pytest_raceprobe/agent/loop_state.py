"""What a trial knows of each event loop, task, timer and callback."""

from __future__ import annotations

from _weakref import ref
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from pytest_raceprobe.agent.arrivals import Arrivals, Wait, tasks_behind
from pytest_raceprobe.agent.recording import Activation, Strand
from pytest_raceprobe.model.tasks import Wake

_T = TypeVar("_T")
Hold = Callable[[], Wait]  # notes that the pause begins


class Notes(Generic[_T]):
    """What is known of some objects, without keeping them alive or asking for their hash."""

    def __init__(self) -> None:
        self._notes: dict[int, tuple[Callable[[], object], _T]] = {}

    def get(self, thing: object) -> _T | None:
        note = self._notes.get(id(thing))
        return note[1] if note is not None and note[0]() is thing else None

    def set(self, thing: object, value: _T) -> _T:
        self._notes[id(thing)] = (ref(thing), value)
        return value


class Cause(NamedTuple):
    """Why a callback is run."""

    waker: Strand | None = None
    time: float = 0.0
    wake: Wake | None = None  # the latest arrival that led to it; with no actor until a task has it


class TaskState:
    """One task in one trial."""

    def __init__(self, strand: Strand) -> None:
        self.strand = strand
        self.task: Callable[[], Any] = lambda: None  # an eager one runs before it's known
        self.holds: list[tuple[Activation, Hold]] = []  # for the statements that it's in
        self.awaited: list[Strand] = []  # that have ended since its last step


class Timeout(NamedTuple):
    """A timer that a task has set, other than to sleep."""

    task: TaskState
    began: float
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
        state.task, self.tasks[id(task)] = ref(task), state
        if state.holds:
            self.held[id(task)] = state
        return state

    def claim(self, callback: Any, args: Any) -> Wait | None:
        """Uses up the hold of a task that this callback would wake."""
        for key in tasks_behind(callback, args) if self.held else ():
            if (wait := self.take(key)) is not None:
                return wait
        return None

    def take(self, key: int) -> Wait | None:
        task = self.held.get(key)
        try:
            hold = task.holds.pop()[1] if task else None
        except IndexError:
            return None
        return None if hold is None else hold()
