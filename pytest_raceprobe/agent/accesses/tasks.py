"""Makes an event loop's tasks actors, and records what woke each. An adapter says when."""

from __future__ import annotations

from _weakref import ref
from collections.abc import Callable, Iterator
from types import CoroutineType, FrameType
from typing import Any, Generic, NamedTuple, TypeVar

from pytest_raceprobe.agent.accesses.recording import Recorder
from pytest_raceprobe.agent.accesses.strands import Activation, Strand, Wait
from pytest_raceprobe.agent.session.participant import Participant
from pytest_raceprobe.model import tasks
from pytest_raceprobe.model.records import TasksRan
from pytest_raceprobe.model.tasks import Wake
from pytest_raceprobe.model.trace import Access
from pytest_raceprobe.system.attributes import names_of
from pytest_raceprobe.system.clock import trace_time

_T = TypeVar("_T")
_MOST_TASKS = 2_000  # later ones count as their thread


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

    def __init__(self, strand: Strand, coroutine: Callable[[Any], Any]) -> None:
        """`coroutine` reads the task's own from it."""
        self.strand, self._coroutine = strand, coroutine
        self.task: Callable[[], Any] = lambda: None  # an eager one runs before it's known
        self.awaited: list[Strand] = []  # that have ended since its last step

    def bind(self, task: Any) -> None:
        self.task = ref(task)

    def frames(self) -> Iterator[FrameType]:
        """Yield the frames in which it waits, outermost first."""
        task = self.task()
        coroutine = None if task is None else self._coroutine(task)
        while type(coroutine) is CoroutineType and coroutine.cr_frame is not None:
            yield coroutine.cr_frame
            coroutine = coroutine.cr_await

    def take_hold(self) -> Wait | None:
        """Use up its innermost pause, which begins now."""
        try:
            hold = self.strand.holds.pop()[1]
        except IndexError:
            return None
        return hold()


class Tasks:
    """The tasks of one process in one trial."""

    def __init__(
        self, probe: Participant, recorder: Recorder, find: Callable[[FrameType], Activation | None]
    ) -> None:
        """`find` gives a frame's traced call."""
        self._probe, self.recorder, self.find = probe, recorder, find
        self._count = 0

    def begin(
        self, coroutine: Any, read: Callable[[Any], Any], own: Strand, cause: Cause
    ) -> TaskState | None:
        """Make an actor of a new task. `own` is the strand that is running."""
        if self._count >= _MOST_TASKS:
            return None
        self._count += 1
        if self._count == 2:
            self._probe.log.write(TasksRan())
        name = tasks.name(tasks.thread_of(own.actor.name), names_of(coroutine)[1].strip("<>"))
        actor, creator = self._probe.namer.numbered(name), cause.waker or own
        return TaskState(self.recorder.begin_task(actor, creator, cause.time or trace_time()), read)

    def before_step(self, task: TaskState, cause: Cause) -> Cause:
        """Record why a task is resumed, and return the cause of whatever it wakes in turn."""
        wake, strand = cause.wake, task.strand
        if wake is not None and not wake.actor and (calls := list(self.suspended(task))):
            wake = self.wake_at(task, calls[-1], wake)
        wakers = [(other, other.last_time) for other in task.awaited]
        if cause.waker is not None and cause.waker is not strand:
            wakers.append((cause.waker, cause.time))
        task.awaited = []
        told = tuple(wake) if wake is not None and wake.actor else None
        self.recorder.resume(strand, wakers, Access(told, "wake"))
        if (at := self.waiting_at(task)) is not None and at.is_recorded:
            self.recorder.at_await(strand, at, [self.recorder.resumption(task.task())])
        return cause._replace(waker=strand, wake=wake)

    def wake_at(self, task: TaskState, call: Activation, wake: Wake) -> Wake:
        site = self.recorder.announce(call.function, call.position)
        return wake._replace(actor=task.strand.actor.name, site=site, visit=call.visit)

    def waiting_at(self, task: TaskState) -> Activation | None:
        return nearest(list(self.suspended(task)))

    def suspended(self, task: TaskState) -> Iterator[Activation]:
        """Yield the recorded calls in which it waits, outermost first, without the loop's own."""
        for frame in task.frames():
            call = self.find(frame)
            is_known = call is not None and call.records and call.visit and call.position > 0
            if call is not None and is_known and not tasks.is_of_a_loop(call.function.module):
                yield call


def nearest(calls: list[Activation]) -> Activation | None:
    """Pick the innermost call, among the user's own if there are any."""
    return next(reversed([call for call in calls if call.function.is_own] or calls), None)
