"""Brings this process into a trial, and takes it out again."""

from __future__ import annotations

import atexit
import faulthandler
import os as shared_os
import sys
from _thread import get_ident
from time import process_time

from pytest_raceprobe.agent import adapters, dormant, loading
from pytest_raceprobe.agent.conditions import Conditions
from pytest_raceprobe.agent.session import environ, postmortem, state
from pytest_raceprobe.agent.session.log import FileLog, MemoryLog
from pytest_raceprobe.agent.session.participant import Participant, Ticket, call_as_test
from pytest_raceprobe.agent.session.shared_state import EPOCH, SKIPPED, SPAWNED, SharedState
from pytest_raceprobe.model import records
from pytest_raceprobe.model.address import CHILD, HIDDEN, NO_TRIAL, RANK, Address, parse
from pytest_raceprobe.system import kernel, marking, patches, source
from pytest_raceprobe.system.clock import follow, now, trace_time
from pytest_raceprobe.system.unpatched import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pytest_raceprobe.agent.provoker import Provoker
    from pytest_raceprobe.model.trace import Access

_LAUNCHERS = tuple(f"from multiprocessing.{name} import " for name in ("spawn", "forkserver"))
_shared_states: dict[str, SharedState] = {}
_owns_crashes = False


class Probe(Participant):
    """A participant with its hooks installed, which pauses as the schedule says."""

    def __init__(self, shared: SharedState, plan: dict[str, Any], *, supervises: bool) -> None:
        super().__init__(shared, supervises=supervises)
        follow(shared.times[SKIPPED : SKIPPED + 1])
        self.plan, self.conditions = plan, plan["conditions"]
        self._conditions = Conditions(self)
        self._earlier_mark: int | None = None
        self.provoker = load_provoker()(self, plan) if plan["schedule"] else None
        listed = [*adapters.IN_EVERY_TRIAL]
        if self.provoker is not None:
            listed += adapters.IN_PROVOKED_TRIALS
            if self.provoker.schedule.tracing:
                listed += [*adapters.IN_TRACED_TRIALS, *plan["adapters"]]
        self._adapters = loading.Adapters(self, listed, plan["adapters_off"])

    def begin(self, process: str, *, supervised: bool = False, is_fork: bool = False) -> None:
        """Become `process`: at first, and again in a forked child."""
        self.become(process)
        if not self.supervises or self.plan["in_copy"]:
            self._open_files()
        began = (get_ident(), trace_time(), process_time(), supervised)
        self.log.write(records.ProcessBegan(process, self.pid, *began))
        self._conditions.begin(is_fork=is_fork)

    def begin_again(self, plan: dict[str, Any]) -> None:
        """In the supervisor: start another natural trial, with the hooks of the last in place."""
        self.plan, self.conditions, self.log = plan, plan["conditions"], MemoryLog()
        self.begin(self.process)
        self.mark_environment()

    def _open_files(self) -> None:
        # The time tells a process from what it becomes by exec.
        stem = f"{self.shared.root}/{self.epoch}-{self.pid}-{int(now() * 1e6)}"
        self.log = FileLog(f"{stem}.log")
        postmortem.dump_to(f"{stem}.dump", crashes=_owns_crashes or self.supervises)

    def attach(self) -> None:
        state.probe = self
        self.mark_environment()
        self._earlier_mark = marking.put(marking.for_trial(self.shared.root, self.epoch))
        self._conditions.attach()  # first, so that they see what the adapters pass on
        self._adapters.attach()
        if self.provoker is not None:
            self.provoker.start()
        self.is_attached = True

    def detach(self) -> None:
        self.is_attached = False
        if self.provoker is not None:
            self.provoker.stop()
        self.patches.undo()
        if state.probe is self:
            environ.unmark(shared_os.environ)
            marking.put(self._earlier_mark if not self.is_new else None)
            state.probe = None

    def finish(self) -> None:
        self.catalog.tell("finish")
        self._conditions.finish()
        for target in list(patches.missing):
            self.log.write(records.TargetMissing(target))
        self.log.write(records.ActorEnded(self.process, trace_time()))

    def work(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        self.at_work = True
        try:
            return call_as_test(function, args, kwargs)
        finally:
            (state.probe or self).at_work = False  # it may have rejoined meanwhile

    def trace_this_thread(self) -> None:
        if self.provoker is not None:
            self.provoker.trace_this_thread()

    def follow_native_entry(self, entry: tuple[str, str, str]) -> None:
        if self.provoker is not None:
            self.provoker.tracer.follow_native_entry(entry)

    def callbacks(self) -> list[Any]:
        return self.provoker.callbacks() if self.provoker else []

    def tasks(self) -> Any:
        return self.provoker and self.provoker.scheduler.tasks

    def timers(self) -> Any:
        return self.provoker and self.provoker.scheduler.timers

    def record(self, accesses: list[Access]) -> None:
        if self.provoker is not None:
            self.provoker.record(accesses)

    def at_label(self, label: str) -> None:
        if self.provoker is not None:
            self.provoker.scheduler.at_label(label)

    def paused_actors(self) -> list[str]:
        return [pause.actor for pause in self.provoker.schedule.pauses] if self.provoker else []

    def rejoin(self, name: str) -> None:
        _wake(self.address(name, HIDDEN if self.hidden else CHILD))
        if state.probe is not None:
            state.probe.at_work = self.at_work

    def ticket(self, address: Address) -> object:
        return Ticket(join_as_new, str(address))


def load_provoker() -> type[Provoker]:
    """Import all that only a provoked trial needs. A test may look at what is imported."""

    def load_all() -> type[Provoker]:
        from pytest_raceprobe.agent.provoker import Provoker

        for _, _, target in (*adapters.IN_PROVOKED_TRIALS, *adapters.IN_TRACED_TRIALS):
            loading.load(target)
        return Provoker

    if not _provoker:
        _provoker.append(load_all() if "pytest" in sys.modules else loading.import_unseen(load_all))
    return _provoker[0]


_provoker: list[type[Provoker]] = []
for _, _, _target in adapters.IN_EVERY_TRIAL:
    loading.load(_target)  # now, before a test can mock anything


def join(text: str) -> None:
    """Bring this process into the trial at an address, unless that trial is over."""
    global _owns_crashes
    leave()
    if (address := parse(text)) is None:
        return
    epoch, role, parents_rank, name, root = address
    if epoch == NO_TRIAL:
        dormant.settle(address, join, _wake)
        return
    if role != RANK:
        dormant.listen(root, _wake)  # in case the program keeps it, as it does a lazy pool's
    try:
        if root not in _shared_states:
            _shared_states[root] = SharedState(root)
            atexit.register(_at_exit)  # registered early, so it runs after the program's own
        shared = _shared_states[root]
        plan = shared.plan()
        if shared.counters[EPOCH] != epoch:
            return
        rank = environ.rank()
        if rank and rank != parents_rank and role != RANK:
            name = f"rank{rank}"
        # A program that asked for faulthandler expects its output on stderr.
        _owns_crashes = _owns_crashes or role == RANK or not faulthandler.is_enabled()
        probe = Probe(shared, plan, supervises=False)
        probe.hidden = role == HIDDEN
        probe.begin(name, supervised=role == RANK)
        if (program := _program_text()) is not None:
            probe.log.write(records.ProgramSeen(source.adopt_program(program), program))
    except (OSError, EOFError, ValueError, ImportError):
        return  # the run is over, or this process may not read its files, or lacks ctypes
    shared.counters[SPAWNED] = 1
    if probe.is_new:
        kernel.show_calls_to(shared.supervisor())
    probe.attach()


def _program_text() -> str | None:
    """Return what `python -c` was given, unless that is only multiprocessing's way to start."""
    is_given = sys.argv[:1] == ["-c"] and len(sys.orig_argv) > len(sys.argv)
    text = sys.orig_argv[-len(sys.argv)] if is_given else None
    return None if text is None or any(one in text for one in _LAUNCHERS) else text


def join_as_new(text: str) -> None:
    if (address := parse(text)) is not None:
        Participant.born_in = address.epoch
    join(text)


def _wake(address: Address) -> None:
    """Join a trial from the middle of whatever this process is running."""
    if address.epoch == NO_TRIAL:
        leave()
        return
    join(str(address))
    if state.probe is not None:
        state.probe.trace_this_thread()


def leave() -> None:
    probe = state.probe
    if isinstance(probe, Probe) and not probe.supervises:
        probe.detach()
        probe.finish()


def _at_exit() -> None:
    if state.probe is not None:
        state.probe.catalog.tell("shutdown")
    leave()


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
        dormant.listen(probe.shared.root, _wake)
    if probe.provoker is not None:
        probe.provoker.after_fork()
    probe.catalog.tell("join")
    probe.trace_this_thread()


# These can't be removed, so they do nothing outside a trial.
os.register_at_fork(
    before=_before_fork,
    after_in_parent=_after_fork_in_parent,
    after_in_child=_after_fork_in_child,
)
