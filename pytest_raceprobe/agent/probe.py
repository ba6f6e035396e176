"""One process's part in one trial."""

from __future__ import annotations

import atexit
import faulthandler
import os
import sys
from _thread import get_ident
from time import process_time

from pytest_raceprobe.agent import environ, follow, groups, harnesses, postmortem, resident, state
from pytest_raceprobe.agent.conditions import Conditions
from pytest_raceprobe.agent.log import FileLog, MemoryLog
from pytest_raceprobe.agent.participant import Participant, call_as_test
from pytest_raceprobe.agent.shared_state import EPOCH, SPAWNED, SharedState, now

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pytest_raceprobe.agent.provoker import Provoker

_shared_states: dict[str, SharedState] = {}
_owns_crashes = False


class Probe(Participant):
    """A participant with its hooks installed, which pauses as the schedule says."""

    def __init__(self, shared: SharedState, orders: dict[str, Any], log: MemoryLog | None) -> None:
        super().__init__(shared, log)
        self.orders, self.conditions = orders, orders["conditions"]
        self._conditions = Conditions(self)
        self.provoker = _load_provoker()(self, orders) if orders["schedule"] else None

    def begin(self, process: str, *, supervised: bool = False, is_fork: bool = False) -> None:
        """Become `process`: at first, and again in a forked child."""
        self.become(process)
        if not self.supervises:
            self._open_files()
        self.log.write(("begin", process, self.pid, get_ident(), now(), process_time(), supervised))
        self._conditions.begin(is_fork=is_fork)

    def _open_files(self) -> None:
        # The time tells a process from what it becomes by exec.
        stem = f"{self.shared.root}/{self.epoch}-{self.pid}-{int(now() * 1e6)}"
        self.log = FileLog(f"{stem}.log")
        postmortem.dump_to(f"{stem}.dump", crashes=_owns_crashes)

    def attach(self) -> None:
        state.probe = self
        self.mark_environment()
        follow.install(self.patches)
        postmortem.watch_threads(self.patches)
        groups.watch_groups(self.patches)
        postmortem.watch_kills(self.patches)
        harnesses.watch(self)
        self._conditions.attach()
        if not self.supervises:
            postmortem.watch_child(self, self.patches)
        if self.provoker is not None:
            self.provoker.start()

    def detach(self) -> None:
        if self.provoker is not None:
            self.provoker.stop()
        self.patches.undo()
        if state.probe is self:
            environ.unmark(os.environ)
            state.probe = None

    def finish(self) -> None:
        if self.provoker is not None:
            self.provoker.finish()
        self._conditions.finish()
        self.log.write(("end", self.process, now()))

    def work(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        self.at_work = True
        try:
            return call_as_test(function, args, kwargs)
        finally:
            (state.probe or self).at_work = False  # it may have rejoined meanwhile

    def enter_thread(self) -> None:
        if self.provoker is not None:
            self.provoker.tracer.enter_thread()

    def at_label(self, label: str) -> None:
        if self.provoker is not None:
            self.provoker.scheduler.at_label(label)

    def paused_actors(self) -> list[str]:
        return [pause.actor for pause in self.provoker.schedule.pauses] if self.provoker else []

    def rejoin(self, name: str) -> None:
        _wake(self.address(name, "hidden" if self.hidden else "child"))
        if state.probe is not None:
            state.probe.at_work = self.at_work

    def ticket(self, address: str) -> object:
        return follow.Ticket(join_as_new, address)


def _load_provoker() -> type[Provoker]:
    """It needs modules that a natural trial doesn't, and a test may look at what is imported."""
    before = set() if f"{__package__}.provoker" in sys.modules else set(sys.modules)
    from pytest_raceprobe.agent.provoker import Provoker

    for name in set(sys.modules) - before if before else ():
        if not name.startswith("pytest_raceprobe"):
            del sys.modules[name]
    return Provoker


def join(address: str) -> None:
    """Bring this process into a trial, unless that trial is over."""
    global _owns_crashes
    epoch, role, parents_rank, name, root = address.split("|", 4)
    leave()
    if epoch == resident.NO_TRIAL:
        resident.settle(address, join, _wake)
        return
    if role != "rank":
        resident.listen(root, _wake)  # in case the program keeps it, as it does a lazy pool's
    try:
        if root not in _shared_states:
            _shared_states[root] = SharedState(root)
            atexit.register(leave)  # registered early, so it runs after the program's own
        shared = _shared_states[root]
        orders = shared.orders()
        if shared.counters[EPOCH] != int(epoch):
            return
        rank = environ.rank()
        if rank and rank != parents_rank and role != "rank":
            name = f"rank{rank}"
        if "-c" in sys.orig_argv and "from multiprocessing." not in " ".join(sys.orig_argv):
            orders["own"].append("<string>")
        # A program that asked for faulthandler expects its output on stderr.
        _owns_crashes = _owns_crashes or role == "rank" or not faulthandler.is_enabled()
        probe = Probe(shared, orders, None)
        probe.hidden = role == "hidden"
        probe.begin(name, supervised=role == "rank")
    except (OSError, EOFError, ValueError, ImportError):
        return  # the run is over, or this process may not read its files, or lacks ctypes
    shared.counters[SPAWNED] = 1
    probe.attach()


def join_as_new(address: str) -> None:
    Participant.born_in = int(address.partition("|")[0])
    join(address)


def _wake(address: str) -> None:
    """Join a trial from the middle of whatever this process is running."""
    if address.startswith(f"{resident.NO_TRIAL}|"):
        leave()
        return
    join(address)
    probe = state.probe
    if isinstance(probe, Probe) and probe.provoker is not None:
        probe.provoker.tracer.enter_running_thread()


def leave() -> None:
    probe = state.probe
    if isinstance(probe, Probe) and not probe.supervises:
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
    if not isinstance(probe, Probe):
        return
    child = probe.forking.get(get_ident())
    _owns_crashes = _owns_crashes or probe.supervises
    probe.supervises = False
    probe.log = MemoryLog()  # not the parent's file, whatever happens next
    if child is None or not probe.is_current():
        probe.detach()
        return
    Participant.born_in = probe.epoch
    try:
        probe.begin(child[0], supervised=child[1], is_fork=True)
    except OSError:
        probe.detach()
        return
    probe.mark_environment()
    if not child[1]:
        resident.listen(probe.shared.root, _wake)
    harnesses.watch(probe)
    postmortem.watch_child(probe, probe.patches)
    if probe.provoker is not None:
        probe.provoker.after_fork()


# These can't be removed, so they do nothing outside a trial.
os.register_at_fork(
    before=_before_fork,
    after_in_parent=_after_fork_in_parent,
    after_in_child=_after_fork_in_child,
)
