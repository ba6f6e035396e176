"""Writes one process's events: what each statement touches, and what the primitives do."""

from __future__ import annotations

import sys
from _thread import get_ident
from collections.abc import Callable, Iterable
from itertools import count
from math import inf
from types import FrameType
from typing import Any

from pytest_raceprobe.agent.accesses import audit
from pytest_raceprobe.agent.accesses.calls import Call, Pid
from pytest_raceprobe.agent.accesses.functions import LABEL, Function
from pytest_raceprobe.agent.accesses.resources import Resources
from pytest_raceprobe.agent.accesses.statements import Touch
from pytest_raceprobe.agent.accesses.strands import Activation, Strand
from pytest_raceprobe.agent.session.actors import Actor
from pytest_raceprobe.agent.session.participant import Participant
from pytest_raceprobe.model.records import SiteSeen, Stepped
from pytest_raceprobe.model.tasks import MACHINERY
from pytest_raceprobe.model.trace import STEADY_VISITS, STRAND_BITS, Access, Verb
from pytest_raceprobe.system.clock import trace_time
from pytest_raceprobe.system.source import PACKAGE_DIR
from pytest_raceprobe.system.unpatched import thread

# Of a line's visits by one actor, these are recorded: the first few, and then ever fewer.
_VISITS = frozenset((*range(1, STEADY_VISITS + 1), 16, 32, 63))
_MOST_EVENTS, _MOST_LIBRARY_EVENTS = 30_000, 12_000
# What looking at an unusual object may raise. It costs one access, and must never reach the test.
ODD_OBJECT = (TypeError, AttributeError, ValueError, LookupError, ReferenceError)
_NOT_THE_TESTS = ("<frozen importlib", PACKAGE_DIR)


class Recorder:
    """The events of one process in one trial."""

    def __init__(self, probe: Participant, find: Callable[[FrameType], Activation | None]) -> None:
        """`find` gives the innermost traced call at or above a frame."""
        self._probe, self._find = probe, find
        self._resources = Resources(probe.catalog)
        self._threads = thread._local()
        self._numbers = count()
        self._frame_numbers = count(1)
        self._announced: set[str] = set()
        self._starters: dict[int, tuple[int, float]] = {}  # by the id of a thread or job
        self._strands: dict[int, list[int]] = {}  # by the id of a thread
        self._events = 0
        self.has_threads = False
        self._is_shared = False  # its memory, between threads or tasks

    def listen(self, is_on: bool) -> None:
        audit.listen(*((self._probe.catalog.audited, self._audit) if is_on else ((), None)))

    def strand(self, actor: Actor) -> Strand:
        """Return the strand of the task that this thread is running, or else the thread's own."""
        task: Strand | None = getattr(self._threads, "task", None)
        if task is not None:
            return task
        strand: Strand | None = getattr(self._threads, "strand", None)
        if strand is None:
            strand = self._begin_strand(actor, None)
        strand.actor = actor  # which is renamed once its rank is known
        return strand

    def switch(self, task: Strand | None) -> None:
        self._threads.task = task

    def begin_task(self, actor: Actor, creator: Strand, time: float) -> Strand:
        strand = Strand(actor, self._number(self._probe.pid, self._numbers))
        strand.is_task = self._is_shared = True
        self._follow(strand.number, creator.number, time)
        return strand

    def resume(self, task: Strand, wakers: list[tuple[Strand, float]], wake: Access) -> None:
        """A task's step comes after what each of its wakers had done by then."""
        if task.actor.surveyed and self._events < _MOST_LIBRARY_EVENTS:
            self._events += 1
            message = (task.number, self._events)
            for waker, time in wakers:
                self._link(waker.number, time + 1e-9, Access(message, "send"))
            self._link(task.number, trace_time(), Access(message, "receive"), wake)

    def join(self, strand: Strand, tasks: Iterable[Strand]) -> None:
        for task in tasks:
            self._follow(strand.number, task.number, trace_time())

    def at_await(self, task: Strand, call: Activation, accesses: list[Access]) -> None:
        self._write(task, call, accesses, "within")

    def resumption(self, task: object) -> Access:
        """Return the access by which a task's step conflicts with whoever cancels it."""
        return Access(self._resources.identity(task), "read", "the task", Verb.RESUMES)

    def _begin_strand(self, actor: Actor, job: object) -> Strand:
        owner = self._probe.thread_handles.get(get_ident(), 0)
        was_new = getattr(getattr(self._threads, "strand", None), "is_new", False)
        strand = self._threads.strand = Strand(actor, self._number(self._probe.pid, self._numbers))
        strand.is_new = owner in self._starters or (job is not None and was_new)
        self._strands.setdefault(owner, []).append(strand.number)
        if (starter := self._starters.pop(owner if job is None else id(job), None)) is not None:
            self._follow(strand.number, *starter)
        self.has_threads |= actor.name != self._probe.process
        self._is_shared |= self.has_threads
        return strand

    @staticmethod
    def _number(pid: int, counts: Iterable[int] = (0,)) -> int:
        return pid << STRAND_BITS | next(iter(counts))

    def _follow(self, strand: int, leader: int, time: float) -> None:
        self._link(strand, time, Access(leader, "follow"))

    def _link(self, strand: int, time: float, *accesses: Access) -> None:
        """Write an event that has no site."""
        plain = tuple(map(Access.plain, accesses))
        self._probe.log.write(Stepped(time, "", strand, 0, "", 0, plain, (), None, "within"))

    def after_fork(self, parent: Recorder, actor: Actor) -> None:
        strand, forker = self.strand(actor), getattr(parent._threads, "strand", None)
        if forker is not None:
            self._follow(strand.number, forker.number, forker.last_time + 1e-9)
        self._frame_numbers = parent._frame_numbers

    def looks_into(self, call: Activation) -> bool:
        """Where one thread is alone, a library's memory is shared with nobody."""
        return call.records and (call.function.is_own or self._is_shared)

    def announce(self, function: Function, position: int) -> str:
        """Return a position's site, and log its place in the source the first time."""
        site = function.site(position)
        if site not in self._announced:
            self._announced.add(site)
            line = function.line_of(position)
            if position < LABEL:
                self.announce(function, line)
            elif function.file:
                inside = (
                    function.sites_inside(position) if function.is_own or self._is_shared else ()
                )
                point = (function.file, line, function.name, function.is_own, inside)
                self._probe.log.write(SiteSeen(site, *point, function.awaits_at(position)))
        return site

    def begin_statement(self, strand: Strand, call: Activation, frame: FrameType | None) -> None:
        function, statement = call.function, call.statement
        most = _MOST_EVENTS if function.is_own else _MOST_LIBRARY_EVENTS
        is_sampled = strand.actor.surveyed and call.visit in _VISITS and self._events < most
        if function.module in MACHINERY and not (self.has_threads or self._starters):
            is_sampled = False
        call.is_recorded = is_sampled
        if not is_sampled:
            return
        found: list[Access] = []
        if statement is not None and frame is not None:
            if not call.frame_number and function.name.endswith("__init__"):
                self._resources.note_birth(self._resources.variable(frame, function, "self"))
            self._resolve(found, frame, function, statement.touches)
            if not statement.has_calls:
                self._resolve(found, frame, function, statement.stores)
        if call.is_waypoint:
            call.is_recorded, found = False, [one for one in found if one.verb is Verb.RETAKES]
            if not found:
                return
        self._write(strand, call, [one for one in found if one.mode != "receive"], "start")
        for access in found:
            if access.mode == "lock":
                self._note_lock(strand, call, access)

    def end_statement(self, strand: Strand, call: Activation, frame: FrameType) -> None:
        """A statement that makes calls stores its result only after them."""
        statement, function = call.statement, call.function
        if statement and statement.has_calls:
            found: list[Access] = []
            waits = [touch for touch in statement.touches if touch.path[-1] == "get"]
            self._resolve(found, frame, function, waits)
            found = [access for access in found if access.mode == "receive"]
            self._resolve(found, frame, function, statement.stores)
            found = [access for access in found if access.mode != "read"]
            if found:
                self._write(strand, call, found, "end")

    def intentions(self, function: Function, frame: FrameType | None, at: int) -> tuple[Any, ...]:
        """What a line is about to touch, since a held process may be killed before it does."""
        found: list[Access] = []
        if frame is not None and (statement := function.statements.get(at)) is not None:
            self._resolve(found, frame, function, [*statement.touches, *statement.stores])
        return tuple(map(Access.plain, found))

    def _resolve(
        self, found: list[Access], frame: FrameType, function: Function, touches: list[Touch]
    ) -> None:
        for touch in touches:
            try:
                self._resources.add(found, frame, function, touch)
            except ODD_OBJECT:
                continue

    def _note_lock(self, strand: Strand, call: Activation, access: Access) -> None:
        assert call.statement is not None
        place = (call.function.site(call.position), call.visit)
        if access.verb is Verb.RELEASES:
            strand.locks = [lock for lock in strand.locks if lock[0] != access.resource]
        elif access.verb is Verb.RETAKES:
            strand.locks = [
                (lock[0], place, *lock[2:]) if lock[0] == access.resource else lock
                for lock in strand.locks
            ]
        else:
            block = call if access.verb is Verb.ENTERS else None
            lines = (call.statement.first, call.statement.block_end)
            strand.locks.append((access.resource, place, block, *lines))

    @staticmethod
    def leave_blocks(strand: Strand, call: Activation, line: int) -> None:
        strand.locks = [
            lock for lock in strand.locks if lock[2] is not call or lock[3] < line <= lock[4]
        ]

    def _write(
        self,
        strand: Strand,
        call: Activation | None,
        accesses: list[Access],
        phase: str,
        time: float = 0.0,
    ) -> None:
        if call is not None and phase == "within":
            call = call.site_holder()
        if not (call is None or call.is_recorded or self._events < _MOST_EVENTS):
            return
        if call is not None and not call.frame_number:
            call.frame_number = next(self._frame_numbers)
        self._events += 1
        strand.last_time = time or trace_time()
        self._probe.log.write(
            Stepped(
                *(strand.last_time, strand.actor.name, strand.number),
                call.frame_number if call else 0,
                self.announce(call.function, call.position) if call else "",
                call.visit if call else 0,
                tuple(map(Access.plain, dict.fromkeys(accesses))),
                tuple([lock[:2] for lock in strand.locks]),
                call.via() if call else None,
                phase,
            )
        )

    def _audit(self, event: str, args: tuple[Any, ...], /) -> None:
        frame = sys._getframe(2)
        is_ours = frame.f_code.co_filename.startswith(_NOT_THE_TESTS)
        if not is_ours or event == "os.kill":  # which comes through our wrapper
            listeners = self._probe.catalog.audited[event]
            self.add(
                lambda: [one for listener in listeners for one in listener(*args) or ()], frame
            )

    def add(self, accesses: Callable[[], list[Access]], frame: FrameType) -> None:
        """Record accesses within the innermost traced statement at or above `frame`."""
        actor = self._probe.actors.get(get_ident())
        strand = actor and self.strand(actor)
        if strand and not strand.is_ours and self._events < _MOST_EVENTS:
            strand.is_ours = True
            try:
                if (call := self._find(frame)) and (found := accesses()):
                    self._write(strand, call, found, "within")
            finally:
                strand.is_ours = False

    def enter(
        self,
        strand: Strand,
        activation: Activation,
        frame: FrameType,
        primitive: Callable[[Call], list[Access] | None],
    ) -> None:
        """Record the start of a primitive, and leave the rest to `activation.on_return`."""
        call, began = Call(self._resources, activation.function, frame), trace_time()
        before = primitive(call)
        if call.job is not None:
            self._begin_strand(strand.actor, call.job)
            return
        if self._events >= _MOST_EVENTS:
            return
        if call.started is not None:
            self._starters[id(call.started[0])] = (strand.number, began)
            self._strands.pop(id(call.started[0]), None)
        if before:
            self._write(strand, activation.caller, before, "within")
        timeout = call.argument("timeout")
        limit = timeout if type(timeout) in (int, float) and timeout > 0 else inf

        def on_return(value: Any) -> None:
            found = call.later
            if trace_time() - began >= limit:
                found = []  # it has given up, and that orders nothing
            elif call.joined:
                found += [Access(number, "follow") for number in self._strands_of(*call.joined)]
            elif call.started and call.started[1]:
                for number in self._strands_of(*call.started):
                    self._follow(number, strand.number, began)
            if found:
                self._write(strand, activation.caller, found, "within")

        activation.on_return = on_return

    def _strands_of(self, handle: object, read_pid: Pid | None) -> list[int]:
        pid = read_pid and read_pid(handle)
        return [self._number(pid)] if pid else self._strands.get(id(handle), [])
