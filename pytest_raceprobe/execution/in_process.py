"""Runs trials in this process under a time limit, and ends what they leave running.

This process is pytest's own, or a copy of it. A trial is the same in both.

In plain repetition, to install the hooks and call a fixture's processes would cost more than a
quick test does. So a trial that passes, and starts nothing that lasts, stays open for the next to
take over.
"""

import math
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pytest_raceprobe.agent.session.actors import Actor
from pytest_raceprobe.diagnose.evidence import Evidence
from pytest_raceprobe.diagnose.outcome import Result
from pytest_raceprobe.diagnose.stacks import ThreadStack
from pytest_raceprobe.diagnose.symptom import Diagnostician, Hang
from pytest_raceprobe.execution import child_signal, live
from pytest_raceprobe.execution.live import Trial
from pytest_raceprobe.execution.subject import Subject
from pytest_raceprobe.execution.time_limit import TimeLimit
from pytest_raceprobe.execution.watchdog import Watchdog, raise_in_thread
from pytest_raceprobe.processes.warm import launching
from pytest_raceprobe.processes.warm.launching import Offer, Started
from pytest_raceprobe.processes.workspace import Workspace, reap
from pytest_raceprobe.system import source
from pytest_raceprobe.system.clock import now
from pytest_raceprobe.system.collector import collector_paused
from pytest_raceprobe.system.unpatched import time

_THREAD_GRACE_SECONDS, _HELD_GRACE_SECONDS = 0.2, 0.05
# Older processes' logs grow for as long as their epoch lasts.
_MOST_TRIALS_IN_EPOCH = 100
_OF_THREADS = ("older_threads", "bystanders", "unwatched")  # in a plan

# Left running by trials that failed. One that is deadlocked will never end.
stuck_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


@dataclass(frozen=True)
class Ending:
    """How a trial ended, before its evidence is read."""

    result: Result
    began: tuple[float, int]  # by the monotonic clock and the wall clock
    seconds: float
    counted: float = 0.0  # against the time limit, with the test's own waits that were skipped
    suspended: float = 0.0
    hang: Hang | None = None
    peers: Sequence[ThreadStack] = ()
    started: Started = field(default_factory=Started)

    @property
    def has_failed(self) -> bool:
        return self.result.failure is not None or self.hang is not None


@dataclass(frozen=True)
class Remains:
    """What a trial left."""

    evidence: Evidence
    ended: frozenset[int] = frozenset()  # the pids of those that were still running
    spared: frozenset[int] = frozenset()


class InProcess:
    """The trials of one subject that run in this process."""

    def __init__(
        self,
        workspace: Workspace,
        subject: Subject,
        limit: TimeLimit,
        diagnostician: Diagnostician,
        on_wedged: Callable[[Trial, Ending], None],
    ) -> None:
        """`on_wedged` is called in another thread, if the test's own is stuck for good."""
        self._workspace, self._subject, self._on_wedged = workspace, subject, on_wedged
        self._watchdog = Watchdog(limit, diagnostician, subject.interrupt, self._wedged)
        self._left_threads: list[dict[int, Actor]] = []
        self._threads_left_since = 0.0
        self._usually_end: set[str] = set()  # actors that passing trials don't leave, by name
        self.has_left_stuck_threads = False
        self._open: Trial | None = None
        self._threads_at_opening: list[threading.Thread] = []

    def run(
        self,
        body: Callable[[Trial], Result],
        plan: dict[str, Any],
        offer: Offer | None = None,
        *,
        is_counted: bool = False,
        is_repetition: bool = False,
    ) -> tuple[Trial, Ending]:
        """Run one trial. `clean_up` must follow, unless this process is about to end."""
        subject, result = self._subject, Result()
        if not is_repetition or threading.enumerate() != self._threads_at_opening:
            self.close()
            self._threads_at_opening = threading.enumerate()
        after, self._open = self._open, None
        plan = {
            **plan,
            **({key: after.probe.plan[key] for key in _OF_THREADS} if after else self._threads()),
        }
        with launching.taking(offer) as started:
            trial = Trial(self._workspace, plan, hosts_test=subject.hosts_test, after=after)
            trial.is_counted, trial.may_stay_open = is_counted, is_repetition
            outer, live.current = live.current, trial
            try:
                self._watchdog.watch(trial)
                if after is None:
                    trial.probe.attach()
                trial.probe.at_work = plan["in_copy"]
                result = body(trial)
            except subject.interrupt:
                pass
            except KeyboardInterrupt as interrupt:
                result = Result(interrupt=interrupt)
            finally:
                trial.interruptible = trial.probe.at_work = False
                trial.may_stay_open &= result == Result()
                ending = self._end(trial, result)
                called_off_at = self._watchdog.release(trial)
                live.current = outer
        trial.may_stay_open &= trial.hang is None and not called_off_at
        ending = replace(ending, hang=trial.hang, started=started)
        return trial, _without_our_doing(ending, called_off_at)

    def _threads(self) -> dict[str, object]:
        """Sort the older threads. A daemon that an earlier trial left has no part in this one."""
        me = threading.current_thread()
        others = [one for one in threading.enumerate() if one is not me]
        left = (
            {ident for running in self._left_threads for ident in list(running)} if others else ()
        )
        bystanders = {one.native_id for one in others if one.daemon and one.ident in left}
        serving = {one.native_id for one in others if live.may_serve_the_test(one)}
        unwatched = {one.native_id for one in others} - serving
        unwatched |= set() if self._subject.hosts_test else {me.native_id}
        older = serving - bystanders
        return {"older_threads": older, "bystanders": bystanders, "unwatched": unwatched}

    def _end(self, trial: Trial, result: Result) -> Ending:
        if not trial.may_stay_open:
            _detach(trial)
        return Ending(
            result,
            (trial.began, trial.began_ns),
            now() - trial.began - trial.suspended_seconds,
            trial.elapsed() + trial.own_skipped,
            trial.suspended_seconds,
            trial.hang,
            trial.peers,
        )

    def _wedged(self, trial: Trial) -> None:
        trial.may_stay_open = False
        ending, called_off_at = self._end(trial, Result()), self._workspace.alarm.called_off_at
        self._on_wedged(trial, _without_our_doing(ending, called_off_at))

    def let_go(self, trial: Trial) -> None:
        """Close the trial, and give the actors that it still held a moment to end."""
        shared = self._workspace.shared
        were_held = bool(shared.waiters())
        shared.close_trial()
        # Without our pause they would have ended by now, and the next trial mustn't meet them.
        deadline = now() + _HELD_GRACE_SECONDS
        while were_held and (trial.probe.running or shared.waiters()) and now() < deadline:
            time.sleep(0.001)

    def clean_up(self, trial: Trial, ending: Ending) -> Remains:
        if trial.may_stay_open and (evidence := self._evidence_if_quiet(trial)):
            self._open = trial
            self._see_to_threads(trial, ending, evidence)
            return Remains(evidence)
        if trial.probe.is_attached:
            _detach(trial)
        self.let_go(trial)
        with collector_paused():
            remains = Remains(trial.evidence())
        try:
            remains = self._end_processes(trial, ending, remains) if trial.spawned else remains
        finally:
            if trial.spawned or trial.hang is not None:
                child_signal.unmuffle()
        if trial.spawned or trial.probe.plan["in_copy"]:
            self._workspace.clear(trial.epoch)
        self._see_to_threads(trial, ending, remains.evidence)
        return remains

    def _evidence_if_quiet(self, trial: Trial) -> Evidence | None:
        """Return None if a trial that has passed has left anything to look at or to end."""
        is_new = trial.probe.running or trial.probe.handles or trial.has_set_up_wider_fixture
        if is_new or trial.earlier_in_epoch >= _MOST_TRIALS_IN_EPOCH:
            return None
        if trial.spawned and not self._workspace.has_only_kept_processes(trial.epoch):
            return None
        evidence = trial.own_evidence() if trial.earlier_in_epoch else trial.evidence()
        return None if evidence.incidents or evidence.children else evidence

    def close(self) -> None:
        """End the trial that has stayed open, if one has."""
        trial, self._open = self._open, None
        if trial is not None:
            _detach(trial)
            self.let_go(trial)
            self._workspace.clear(trial.epoch)

    def _end_processes(self, trial: Trial, ending: Ending, remains: Remains) -> Remains:
        child_signal.muffle_after(lambda: True)
        names = {pid: name for pid, (name, _) in remains.evidence.children.items()}
        # A failure has cut short what would have ended these.
        unwanted = [pid for pid in names if ending.has_failed and names[pid] in self._usually_end]
        handles, was_killed = trial.probe.handles, trial.hang is not None
        ended, spared = self._workspace.end_leftovers(
            trial.epoch, handles, spare=not was_killed, unwanted=unwanted
        )
        for pid, handle in list(handles.items()) if was_killed else ():
            reap(pid, handle())
        if not ending.has_failed:
            self._usually_end |= {names[pid] for pid in names.keys() - spared}
        return Remains(remains.evidence, frozenset(() if was_killed else ended), frozenset(spared))

    def _see_to_threads(self, trial: Trial, ending: Ending, evidence: Evidence) -> None:
        running = trial.probe.running
        if not ending.has_failed:
            names = {name for (pid, _), name in evidence.threads.items() if pid == trial.probe.pid}
            self._usually_end |= names - {actor.name for actor in list(running.values())}
        if not running:
            return
        self._left_threads = list(filter(None, self._left_threads))
        if not self._left_threads:
            self._threads_left_since = now()
        self._left_threads.append(running)
        if ending.has_failed or trial.hang is not None:
            stuck_threads.update(one for one in threading.enumerate() if one.ident in running)
        if trial.hang is not None:
            self.has_left_stuck_threads = True
            _end_threads(running, lambda actor: True)
        elif ending.has_failed and trial.probe.provoker is not None:
            _end_threads(running, lambda actor: actor.name in self._usually_end)

    def silence_left_threads(self) -> None:
        _silence({one.ident for one in stuck_threads if one.ident})

    def threads_left(self) -> list[str]:
        """Name the threads of all trials so far that haven't ended, once they have had a moment."""
        deadline = self._threads_left_since + _THREAD_GRACE_SECONDS
        while any(self._left_threads) and now() < deadline:
            time.sleep(0.005)
        return [actor.name for left in self._left_threads for actor in list(left.values())]


def _detach(trial: Trial) -> None:
    trial.probe.detach()
    trial.probe.finish()


def _without_our_doing(ending: Ending, called_off_at: float) -> Ending:
    """What goes wrong once we have cut a trial short is no failure of the test's."""
    is_abandoned = ending.hang is not None and ending.hang.reason == "abandoned"
    when = ending.hang.time if ending.hang and is_abandoned else called_off_at
    if not when:
        return ending
    failure = ending.result.failure
    failure = failure if failure is not None and failure.incident.time < when else None
    hang = ending.hang if (ending.hang.time if ending.hang else math.inf) < when else None
    interrupt = ending.result.interrupt or (KeyboardInterrupt("SIGTERM") if called_off_at else None)
    result = replace(ending.result, failure=failure, interrupt=interrupt, is_abandoned=is_abandoned)
    return replace(ending, result=result, hang=hang)


def _end_threads(running: dict[int, Actor], is_unwanted: Callable[[Actor], bool]) -> None:
    """One that spins would slow every trial. One that is ending by itself must be left to."""
    deadline = now() + _HELD_GRACE_SECONDS
    while any(map(is_unwanted, list(running.values()))) and now() < deadline:
        time.sleep(0.001)
    unwanted = [ident for ident, actor in list(running.items()) if is_unwanted(actor)]
    _silence(unwanted)
    frames = sys._current_frames()
    for ident in unwanted:
        # An exception in pytest's hook for a thread's own would fail the next trial.
        if all(
            name != "invoke_excepthook" for _, _, name in source.stack_frames(frames.get(ident))
        ):
            raise_in_thread(ident, SystemExit)


def _silence(idents: Collection[int]) -> None:
    """What we make these threads raise would be reported against whichever test runs then."""
    for thread in threading.enumerate():
        if thread.ident in idents:
            vars(thread)["_invoke_excepthook"] = lambda thread: None
