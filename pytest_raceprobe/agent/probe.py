"""One process's part in one trial."""

from __future__ import annotations

import atexit
import faulthandler
import os
import sys
from _thread import get_ident
from _weakref import ref
from os import close, getpid
from os import open as open_fd
from time import process_time

from pytest_raceprobe.agent import environ, follow, groups, postmortem, state, torch_hooks
from pytest_raceprobe.agent.actors import Actor, Namer
from pytest_raceprobe.agent.knobs import Knobs
from pytest_raceprobe.agent.log import FileLog, MemoryLog
from pytest_raceprobe.agent.patches import Patches
from pytest_raceprobe.agent.pauser import Pauser, call_as_test
from pytest_raceprobe.agent.shared_state import EPOCH, SPAWNED, SharedState, now

if sys.version_info >= (3, 12):
    from pytest_raceprobe.agent.monitoring import Tracer
else:
    from pytest_raceprobe.agent.settrace import Tracer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_shared_states: dict[str, SharedState] = {}
_owns_crashes = False


class Probe:
    def __init__(self, shared: SharedState, orders: dict[str, Any], log: MemoryLog | None) -> None:
        """`log` is given in the process that supervises the trial; the others keep a file."""
        self.shared, self.orders = shared, orders
        self.epoch: int = shared.counters[EPOCH]
        self.supervises = log is not None
        self.log: MemoryLog | FileLog = log or MemoryLog()
        self.patches = Patches()
        self.pauser = Pauser(self) if orders["provoked"] else None
        self.tracer = Tracer(self, self.pauser) if self.pauser and orders["traced"] else None
        self.hidden = False  # this process was given an exact environment
        self._knobs: Knobs | None = None

    def begin(self, process: str, *, supervised: bool = False) -> None:
        """Become `process`: at first, and again in a forked child."""
        self.pid, self.process = getpid(), process
        self.namer = Namer()
        self.actors = {get_ident(): Actor(process)}
        self.outsiders = set(sys._current_frames()) - {get_ident()}
        self.starting: dict[int, Actor] = {}
        self.running: dict[int, Actor] = {}
        self.forking: dict[int, tuple[str, bool]] = {}
        self.handles: dict[int, Callable[[], Any]] = {}
        self.thread_errors: list[str] = []
        self.at_work = False
        self.shared.enrol(self.pid)
        if not self.supervises:
            self._open_files()
        self.log.write(("begin", process, self.pid, get_ident(), now(), process_time(), supervised))

    def _open_files(self) -> None:
        # The time tells a process from what it becomes by exec.
        stem = f"{self.shared.root}/{self.epoch}-{self.pid}-{int(now() * 1e6)}"
        self.log = FileLog(f"{stem}.log")
        postmortem.dump_to(f"{stem}.dump", crashes=_owns_crashes)

    def is_current(self) -> bool:
        return self.shared.counters[EPOCH] == self.epoch

    def attach(self) -> None:
        state.probe = self
        self.mark_environment()
        follow.install(self.patches)
        postmortem.watch_threads(self.patches)
        groups.watch_groups(self.patches)
        postmortem.watch_kills(self.patches)
        if not self.supervises:
            postmortem.watch_child(self, self.patches)
        if self.orders["switch_interval"] or self.orders["one_cpu"]:
            self._knobs = Knobs(self.orders["switch_interval"], self.orders["one_cpu"])
        if self.tracer is not None:
            self.tracer.start(self.patches)

    def detach(self) -> None:
        if self.tracer is not None:
            self.tracer.stop()
        if self._knobs is not None:
            self._knobs.restore()
            self._knobs = None
        self.patches.undo()
        if state.probe is self:
            environ.unmark(os.environ)
            state.probe = None

    def mark_environment(self) -> None:
        """For children that start where we have no hook, as under os.system."""
        if self.hidden:
            environ.unmark(os.environ)
        else:
            environ.mark(os.environ, self.address(f"{self.process}/python"))

    def finish(self) -> None:
        if self.orders["survey"] and torch_hooks.cuda_in_use():
            self.log.write(("cuda", self.process))
        self.log.write(("end", self.process, now()))

    def work(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run what this process was started for. To exit in the middle is to leave early."""
        __tracebackhide__ = True
        self.at_work = True
        try:
            return call_as_test(function, args, kwargs)
        finally:
            self.at_work = False

    def address(self, name: str, role: str = "child") -> str:
        """All that a child needs to join this trial under `name`.

        `role` is "rank" if `ranks` judges how it ends, and "hidden" if it must not see our
        variables in its environment.
        """
        rank = os.environ.get("RANK", "")
        return f"{self.epoch}|{role}|{rank}|{name.replace('|', '_')}|{self.shared.root}"

    def name_child(self, target: str) -> str:
        # After the thread that starts it, since two threads may start theirs in either order.
        actor = self.actors.get(get_ident())
        return self.namer.numbered(f"{actor.name if actor else self.process}/{target}").name

    def adopt(self, handle: object, pid: int, name: str, *, is_python: bool) -> None:
        self.handles[pid] = ref(handle)
        self.shared.enrol(pid)
        self.log.write(("child", name, pid, is_python))
        try:
            close(open_fd(f"{self.shared.root}/{self.epoch}-{pid}-0.pid", os.O_CREAT, 0o600))
        except OSError:
            return  # the test has used up its descriptors, or the run is over

    def run_thread(self, actor: Actor | None, run: Callable[[], None]) -> None:
        thread = get_ident()
        if actor is None:
            self.outsiders.add(thread)
            run()
            return
        self.outsiders.discard(thread)
        self.actors[thread] = self.running[thread] = actor
        self.log.write(("thread", actor.name, thread, now()))
        try:
            run()
        finally:
            self.actors.pop(thread, None)
            self.running.pop(thread, None)
            self.log.write(("end", actor.name, now()))

    def native_actor(self, role: str | None) -> Actor:
        """For a thread that we didn't see start."""
        actor = self.namer.shared(f"{self.process}/{role or 'thread'}")
        if get_ident() not in self.outsiders:
            self.actors[get_ident()] = actor
            self.log.write(("thread", actor.name, get_ident(), now()))
        return actor

    def unobserved(self) -> _Unobserved:
        """For the agent's own use of libraries. Gives the name of this thread's actor."""
        return _Unobserved(self)


class _Unobserved:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe

    def __enter__(self) -> str:
        self._probe.outsiders.add(get_ident())
        self._actor = self._probe.actors.pop(get_ident(), None)
        return self._actor.name if self._actor else f"{self._probe.process}/thread"

    def __exit__(self, *details: object) -> None:
        if self._actor is not None:
            self._probe.actors[get_ident()] = self._actor
            self._probe.outsiders.discard(get_ident())


def join(address: str) -> None:
    """Bring this process into a trial, unless that trial is over."""
    global _owns_crashes
    epoch, role, parents_rank, name, root = address.split("|", 4)
    leave()
    try:
        if root not in _shared_states:
            _shared_states[root] = SharedState(root)
            atexit.register(leave)  # registered early, so it runs after the program's own
        shared = _shared_states[root]
        orders = shared.orders()
        if shared.counters[EPOCH] != int(epoch):
            return
        rank = os.environ.get("RANK", "")
        if rank and rank != parents_rank and role != "rank":
            name = f"rank{rank}"
        if "-c" in sys.orig_argv and "multiprocessing" not in sys.modules:
            orders["own"].append("<string>")
        # A program that asked for faulthandler expects its output on stderr.
        _owns_crashes = _owns_crashes or role == "rank" or not faulthandler.is_enabled()
        probe = Probe(shared, orders, None)
        probe.hidden = role == "hidden"
        probe.begin(name, supervised=role == "rank")
    except (OSError, EOFError, ValueError):
        return  # the run is over, or this process may not read its files
    shared.counters[SPAWNED] = 1
    probe.attach()


def leave() -> None:
    probe = state.probe
    if probe is not None and not probe.supervises:
        probe.detach()
        probe.finish()


def _before_fork() -> None:
    probe = state.probe
    if probe is not None and get_ident() in probe.actors and get_ident() not in probe.forking:
        probe.forking[get_ident()] = (probe.name_child("fork"), False)


def _after_fork_in_parent() -> None:
    probe = state.probe
    if probe is not None and probe.forking.pop(get_ident(), None) is not None:
        probe.shared.counters[SPAWNED] = 1


def _after_fork_in_child() -> None:
    global _owns_crashes
    probe = state.probe
    if probe is None:
        return
    child = probe.forking.get(get_ident())
    _owns_crashes = _owns_crashes or probe.supervises
    probe.supervises = False
    probe.log = MemoryLog()  # not the parent's file, whatever happens next
    if child is None or not probe.is_current():
        probe.detach()
        return
    try:
        probe.begin(child[0], supervised=child[1])
    except OSError:
        probe.detach()
        return
    probe.mark_environment()
    postmortem.watch_child(probe, probe.patches)
    if probe.tracer is not None:
        probe.tracer.after_fork()


# These can't be removed, so they do nothing outside a trial.
os.register_at_fork(
    before=_before_fork,
    after_in_parent=_after_fork_in_parent,
    after_in_child=_after_fork_in_child,
)
