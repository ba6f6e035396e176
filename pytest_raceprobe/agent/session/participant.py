"""What the hooks know of this process's part in a trial: its actors, its children and its log."""

from __future__ import annotations

import os as shared_os
import sys
from _thread import get_ident, get_native_id
from _weakref import ref
from os import getpid

from pytest_raceprobe.agent.session import environ
from pytest_raceprobe.agent.session.actors import Actor, Namer, is_rank, matches
from pytest_raceprobe.agent.session.catalog import Catalog
from pytest_raceprobe.agent.session.log import FileLog, MemoryLog
from pytest_raceprobe.agent.session.shared_state import EPOCH, SharedState
from pytest_raceprobe.model import records
from pytest_raceprobe.model.address import CHILD, Address
from pytest_raceprobe.system.clock import trace_time
from pytest_raceprobe.system.patches import Patches
from pytest_raceprobe.system.source import stack_frames
from pytest_raceprobe.system.unpatched import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pytest_raceprobe.model.trace import Access


def call_as_test(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Whatever runs below this frame is the test's, though our own code called it."""
    __tracebackhide__ = True
    return function(*args, **kwargs)


class Ticket:
    """Rides in a pickled Process, and calls `join` as the child unpickles it."""

    def __init__(self, join: Callable[[str], None], address: str) -> None:
        self.join, self.address = join, address

    def __reduce__(self) -> tuple[Any, ...]:
        return self.join, (self.address,)


class Participant:
    """One process in one trial. `Probe` adds the hooks and the pauses, which depend on this."""

    born_in = 0  # the epoch of the trial that started this process
    plan: dict[str, Any]  # what the supervisor has told every process of this trial

    def __init__(self, shared: SharedState, *, supervises: bool) -> None:
        """One process `supervises` the trial: it opens it, and keeps its time limit."""
        self.shared = shared
        self.epoch: int = shared.counters[EPOCH]
        self.supervises = supervises
        self.log: MemoryLog | FileLog = MemoryLog()
        self.patches = Patches()
        self.catalog = Catalog()
        self.conditions: dict[str, Any] = {}  # of the schedule, by kind
        # Given the wall clock and whether the test itself asks, says how far to set it ahead.
        self.wall_shift: Callable[[float, bool], float] | None = None
        self.is_attached = False  # all its hooks are in place, the tracer's included
        self.hidden = False  # this process was given an exact environment

    def become(self, process: str) -> None:
        """Forget all actors but this thread: at first, and again in a forked child."""
        self.pid, self.process = getpid(), process
        self.namer = Namer()
        self.actors = {get_ident(): Actor(process)}
        self.outsiders = set(sys._current_frames()) - {get_ident()}
        self.older_pollers: set[int] = set()  # actors that were going round before the trial began
        self.starting: dict[int, Actor] = {}
        self.running: dict[int, Actor] = {}
        self.native_ids: dict[int, int] = {}  # of those that are running
        self.thread_handles: dict[int, int] = {}
        self.forking: dict[int, tuple[str, bool]] = {}
        self.handles: dict[int, Callable[[], Any]] = {}
        self.thread_errors: list[str] = []
        self.at_work = False
        self.shared.enrol(self.pid)
        self.shared.set_actor(get_native_id())

    def finish(self) -> None:
        """Record that this process has done its part."""
        raise NotImplementedError

    def work(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run what this process was started for. To exit in the middle is to leave early."""
        raise NotImplementedError

    def trace_this_thread(self) -> None:
        """Trace this thread from here on, in the frames that it's in too."""
        raise NotImplementedError

    def follow_native_entry(self, entry: tuple[str, str, str]) -> None:
        """Trace the threads that come in by this module and function, under this name."""
        raise NotImplementedError

    def callbacks(self) -> list[Any]:
        """List the functions of ours that the interpreter calls in the middle of the test's."""
        raise NotImplementedError

    def tasks(self) -> Any:
        """Return this process's `Tasks`, in a traced trial."""
        raise NotImplementedError

    def timers(self) -> Any:
        """Return this process's `Timers`, in a provoked trial."""
        raise NotImplementedError

    def record(self, accesses: list[Access]) -> None:
        """Add accesses to this thread's current statement, if the trial is being recorded."""
        raise NotImplementedError

    def at_label(self, label: str) -> None:
        """Pause here, if the schedule says so."""
        raise NotImplementedError

    def paused_actors(self) -> list[str]:
        """The names and globs of the actors that this trial's rules are for."""
        raise NotImplementedError

    def rejoin(self, name: str) -> None:
        """Leave the trial, and go on in it as a new participant with this name."""
        raise NotImplementedError

    def ticket(self, address: Address) -> object:
        """Make an object that joins the trial when a child unpickles it."""
        raise NotImplementedError

    @property
    def is_new(self) -> bool:
        """Whether this trial started this process."""
        return Participant.born_in == self.epoch and not self.supervises

    def is_current(self) -> bool:
        return self.shared.counters[EPOCH] == self.epoch

    def mark_environment(self) -> None:
        """For children that start where we have no hook, as under os.system."""
        if self.hidden:
            environ.unmark(shared_os.environ)
        else:
            environ.mark(shared_os.environ, self.address(f"{self.process}/python"))

    def address(self, name: str, role: str = CHILD) -> Address:
        """Give all that a child needs to join this trial under `name`."""
        return Address(self.epoch, role, environ.rank(), name, self.shared.root)

    def name_child(self, target: str, rank: str | None = None) -> str:
        # After the thread that starts it, since two threads may start theirs in either order.
        actor = self.actors.get(get_ident())
        child = self.namer.numbered(f"{actor.name if actor else self.process}/{target}")
        return self.as_rank(child, rank).name

    def as_rank(self, actor: Actor, rank: str | None) -> Actor:
        """The actor under the name of its rank, unless it's only a rank's helper."""
        if rank is None or is_rank(actor.name):
            return actor
        # Stored tokens may call a rank after its target, and have to replay as they did.
        for pattern in self.paused_actors():
            head = "/".join(pattern.split("/")[: actor.name.count("/") + 1])
            if matches(head, actor.name) and not matches(head, rank):
                return actor
        return self.namer.numbered(rank)

    def adopt(self, handle: object, pid: int, name: str, *, is_python: bool) -> None:
        self.handles[pid] = ref(handle)
        self.shared.enrol(pid)
        self.log.write(records.ChildStarted(name, pid, is_python, stack_frames(sys._getframe())))
        try:
            os.close(os.open(f"{self.shared.root}/{self.epoch}-{pid}-0.pid", os.O_CREAT, 0o600))
        except OSError:
            return  # the test has used up its descriptors, or the run is over

    def run_thread(self, actor: Actor | None, run: Callable[[], None], handle: int = 0) -> None:
        """Run a thread's whole life. `handle` is the id of its Thread, if it has one."""
        thread = get_ident()
        if actor is None:
            self.outsiders.add(thread)
            run()
            return
        self.outsiders.discard(thread)
        self.thread_handles[thread], self.native_ids[thread] = handle, get_native_id()
        self.actors[thread] = self.running[thread] = actor
        self.shared.set_actor(get_native_id())
        self.log.write(records.ThreadBegan(actor.name, thread, trace_time()))
        try:
            run()
        finally:
            self.actors.pop(thread, None)
            self.running.pop(thread, None)
            self.thread_handles.pop(thread, None)
            self.native_ids.pop(thread, None)
            self.log.write(records.ActorEnded(actor.name, trace_time()))

    def native_actor(self, role: str | None) -> Actor:
        """For a thread that we didn't see start."""
        actor = self.namer.shared(f"{self.process}/{role or 'thread'}")
        if get_ident() not in self.outsiders:
            self.actors[get_ident()] = actor
            self.shared.set_actor(get_native_id())
            self.log.write(records.ThreadBegan(actor.name, get_ident(), trace_time()))
        return actor

    def unobserved(self) -> _Unobserved:
        """For the agent's own use of libraries. Gives the name of this thread's actor."""
        return _Unobserved(self)


class _Unobserved:
    """A block in which this thread is no actor."""

    def __init__(self, probe: Participant) -> None:
        self._probe = probe

    def __enter__(self) -> str:
        self._probe.outsiders.add(get_ident())
        self._actor = self._probe.actors.pop(get_ident(), None)
        return self._actor.name if self._actor else f"{self._probe.process}/thread"

    def __exit__(self, *details: object) -> None:
        if self._actor is not None:
            self._probe.actors[get_ident()] = self._actor
            self._probe.outsiders.discard(get_ident())
