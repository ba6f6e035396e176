"""Runs one trial under one schedule, cleans up after it and says how it ended."""

import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from pytest_raceprobe.agent.session.actors import Actor
from pytest_raceprobe.agent.session.shared_state import SKIPPED, SKIPPED_IN_PAUSES, STOOD
from pytest_raceprobe.diagnose.evidence import Evidence, Incident
from pytest_raceprobe.diagnose.outcome import Outcome, Result
from pytest_raceprobe.diagnose.stacks import Locator
from pytest_raceprobe.diagnose.symptom import Diagnostician
from pytest_raceprobe.execution import live
from pytest_raceprobe.execution.live import Trial
from pytest_raceprobe.execution.time_limit import FIRST_LIMIT, TimeLimit
from pytest_raceprobe.execution.watchdog import Watchdog, raise_in_thread
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.processes import by_id, shutdown
from pytest_raceprobe.processes.own_psutil import psutil
from pytest_raceprobe.processes.warm.starts import WarmStarts
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.system import kernel
from pytest_raceprobe.system.clock import now
from pytest_raceprobe.system.collector import collector_paused
from pytest_raceprobe.system.source import stack_frames
from pytest_raceprobe.system.unpatched import os, time

_THREAD_GRACE_SECONDS, _HELD_GRACE_SECONDS = 0.2, 0.05
_TRIALS_WATCHING_THREADS = 10
_LONGEST_CATCH_UP = 60.0
_MISSING_TARGETS = "not found in this version of their library, so races through them may be missed"

# Left running by trials that failed. One that is deadlocked will never end.
stuck_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
# The latest time that a trial's clock has shown. The program may have kept such a time.
_clock_reached = 0.0


@dataclass(frozen=True)
class Subject:
    """What is probed: a test, or a command."""

    body: Callable[[Trial], Result]
    own_files: Sequence[str]
    focus: Sequence[str]
    root: str
    hosts_test: bool  # its main thread is this process's
    interrupt: type[BaseException]  # raised in `body` when it hangs
    # Sees each outcome. True if it may only echo an earlier failure, so the trial must run again.
    may_be_echo: Callable[[Outcome], bool] = lambda outcome: False


class RealExecutor:
    """Runs the trials of one subject, in real threads and processes."""

    def __init__(
        self,
        workspace: Workspace,
        subject: Subject,
        timeout: float | None,
        warm_starts: WarmStarts,
        on_wedged: Callable[[Outcome], NoReturn],
    ) -> None:
        self._workspace, self._subject, self._on_wedged = workspace, subject, on_wedged
        self._starts = warm_starts
        self.limit = TimeLimit(timeout)
        self.locator = Locator(subject.own_files, subject.root)
        self.diagnostician = Diagnostician(self.locator)
        self._watchdog = Watchdog(self.limit, self.diagnostician, subject.interrupt, self._wedged)
        self._left_threads: list[dict[int, Actor]] = []
        self._threads_left_since = 0.0
        self.remarks: dict[str, dict[str, None]] = {}
        self.has_older_actors = False
        self.left_stuck_threads = False
        self._usually_end: set[str] = set()  # children that passing trials don't keep, by name
        self._excused: set[str] = set()
        self._cpu: dict[int, float] = {}  # of each older thread, after the first trial
        self._older_processes: list[str] = []
        self._trials = 0

    now = staticmethod(now)

    def close(self) -> None:
        self._starts.close()
        self._workspace.alarm.clear()  # a Ctrl-C may have cut the last trial's clean-up short

    def may_be_echo(self, outcome: Outcome) -> bool:
        return self._subject.may_be_echo(outcome)

    def excuse(self, identity: str, is_excused: bool) -> None:
        (self._excused.add if is_excused else self._excused.discard)(identity)
        self.diagnostician.excuse(identity, is_excused)

    def end_templates(self, *, for_good: bool) -> None:
        self._starts.end_templates(for_good=for_good)

    def catch_up(self) -> None:
        time.sleep(min(_LONGEST_CATCH_UP, max(0.0, _clock_reached - now())))

    def run(self, schedule: Schedule, *, is_counted: bool) -> Outcome:
        global _clock_reached
        shutdown.check()
        is_behind = _clock_reached > now()
        with self._starts.trial(warm=not schedule.cold) as seen:
            outcome = self._run_once(schedule, is_counted)
        _clock_reached = max(_clock_reached, now() + outcome.evidence.skipped)
        outcome = replace(outcome, is_behind=True) if is_behind else outcome
        if outcome.finding is None:
            self._starts.forget_hash_seeds()
        if seen.beside_templates or seen.warm:
            outcome = replace(outcome, warm=seen.warm, beside_templates=seen.beside_templates)
        return outcome

    def _run_once(self, schedule: Schedule, is_counted: bool) -> Outcome:
        subject, workspace = self._subject, self._workspace
        plan = live.plan_for(schedule, subject.own_files, subject.focus)
        if schedule.provoked:
            plan |= self._for_the_clock()
        trial = Trial(workspace, plan, hosts_test=subject.hosts_test)
        self._schedule, trial.is_counted = schedule, is_counted
        if schedule.catches_up:
            trial.shared.times[STOOD] = min(0.0, now() - _clock_reached)
        outer, live.current, result = live.current, trial, Result()
        try:
            self._watchdog.watch(trial)
            trial.probe.attach()
            result = subject.body(trial)
        except subject.interrupt:
            pass
        except KeyboardInterrupt as interrupt:
            result = Result(interrupt=interrupt)
        finally:
            trial.interruptible = False
            trial.probe.detach()
            trial.probe.finish()
            seconds, counted = now() - trial.began - trial.suspended_seconds, trial.elapsed()
            own_skipped = trial.shared.times[SKIPPED] - trial.shared.times[SKIPPED_IN_PAUSES]
            self._watchdog.release(trial)
            live.current = outer
            evidence = self._clean_up(trial, has_failed=result.failure is not None)
        if trial.spawned and result.interrupt is None:
            workspace.check_room()
        outcome = Outcome(schedule, result, evidence, seconds, suspended=trial.suspended_seconds)
        outcome = self._judge(trial, outcome)
        if outcome.finding is not None and (left := trial.probe.running):
            stuck_threads.update(thread for thread in threading.enumerate() if thread.ident in left)
        if outcome.finding is None and outcome.ran:
            self.limit.learn(counted + own_skipped)
        return outcome

    def _for_the_clock(self) -> dict[str, object]:
        """A daemon that an earlier trial left is taken to have no part in this one."""
        others = [one for one in threading.enumerate() if one is not threading.current_thread()]
        left = {ident for running in self._left_threads for ident in list(running)}
        bystanders = {one.native_id for one in others if one.daemon and one.ident in left}
        older = {one.native_id for one in others if live.may_serve_the_test(one)} - bystanders
        most = self.limit.fixed or FIRST_LIMIT
        return {"older_threads": older, "bystanders": bystanders, "most_skipped": most}

    def _clean_up(self, trial: Trial, *, has_failed: bool) -> Evidence:
        workspace = self._workspace
        were_held = bool(workspace.shared.waiters())
        workspace.shared.close_trial()
        # Without our pause they would have ended by now, and the next trial mustn't meet them.
        deadline = now() + _HELD_GRACE_SECONDS
        while (
            were_held and (trial.probe.running or workspace.shared.waiters()) and now() < deadline
        ):
            time.sleep(0.001)
        ended: set[int] = set()
        spared: set[int] = set()
        with collector_paused():
            evidence = trial.evidence()
        if trial.spawned:
            names = {pid: name for pid, (name, _) in evidence.children.items()}
            # A failure has cut short what would have ended these.
            unwanted = [pid for pid in names if has_failed and names[pid] in self._usually_end]
            ended, spared = workspace.end_leftovers(
                trial.epoch, trial.probe.handles, spare=trial.hang is None, unwanted=unwanted
            )
            if not has_failed:
                self._usually_end |= {names[pid] for pid in names.keys() - spared}
            workspace.clear(trial.epoch)
            self._remark_on_processes(evidence, ended if trial.hang is None else set(), spared)
        if trial.probe.running:
            if not any(self._left_threads):
                self._threads_left_since = now()
            self._left_threads.append(trial.probe.running)
            if trial.hang is not None:
                self.left_stuck_threads = True
                _end_threads(trial.probe.running)
        if self._trials % 256 == 0:
            self._left_threads = list(filter(None, self._left_threads))
        if self._trials == 0:
            self._remark_on_older(ended | spared)
        if self._older_processes and self._schedule.provoked:
            self._remark("not reached, as they are older than the trial", self._older_processes)
        if self._trials < _TRIALS_WATCHING_THREADS:
            self._watch_older_threads(trial)
        self._trials += 1
        for note in evidence.notes:
            self._remark(note)
        if evidence.missing_targets:
            self._remark(_MISSING_TARGETS, evidence.missing_targets)
        live.failed_adapters |= evidence.failed_adapters
        for adapter, error in live.failed_adapters.items():
            self._remark(f"the adapter for {adapter} was switched off, since it raised {error}")
        return evidence

    def _judge(self, trial: Trial, outcome: Outcome) -> Outcome:
        diagnostician, evidence, result = self.diagnostician, outcome.evidence, outcome.result
        self.locator.note_programs(evidence)
        if result.failure is None and trial.hang is None:
            if not outcome.ran:
                return outcome
            diagnostician.note_passed(evidence)
            raised = [one for one in evidence.incidents if one.origin == "thread"]
            in_threads = tuple(dict.fromkeys(map(diagnostician.identify, raised)))
            outcome = replace(outcome, in_threads=in_threads)
            if not outcome.schedule.provoked or self._excused.issuperset(in_threads):
                return outcome
        began = (trial.began, trial.began_ns)
        finding = diagnostician.diagnose(evidence, result.failure, trial.hang, trial.peers, began)
        if result.failure is None or trial.hang is not None:
            finding = replace(finding, expected=finding.expected or result.expects_anything)
        outcome = replace(outcome, finding=finding, hung=trial.hang is not None)
        return replace(outcome, cause=self._first_failure(outcome))

    def _first_failure(self, outcome: Outcome) -> Incident | None:
        """Find the incident that the outcome's finding is named for."""
        finding, failure = outcome.finding, outcome.result.failure
        identify = self.diagnostician.identify
        incidents = [*outcome.evidence.incidents, *([failure.incident] if failure else [])]
        return next((one for one in incidents if finding and identify(one) == finding.id), None)

    def _wedged(self, trial: Trial) -> None:
        seconds = now() - trial.began
        trial.probe.detach()
        trial.probe.finish()
        self._on_wedged(
            self._judge(trial, Outcome(self._schedule, Result(), trial.evidence(), seconds))
        )

    def _remark(self, remark: str, names: Sequence[str] = ()) -> None:
        self.remarks.setdefault(remark, {}).update(dict.fromkeys(names))

    def _remark_on_processes(self, evidence: Evidence, ended: set[int], spared: set[int]) -> None:
        names = {pid: name for pid, (name, _) in evidence.children.items()}
        names |= {pid: process.name for pid, process in evidence.processes.items()}
        for pids, remark in (
            (ended, "processes left running by a trial, and ended after it"),
            (spared, "processes left running by a trial but still in use, so kept"),
        ):
            if pids:
                self._remark(remark, [names.get(pid, "a grandchild") for pid in pids])
        unreached = [
            name
            for pid, (name, is_python) in evidence.children.items()
            if is_python and pid not in evidence.processes
        ]
        if unreached and self._schedule.provoked:
            self._remark("not reached, as they ended too soon or ran with -I, -E or -S", unreached)

    def _watch_older_threads(self, trial: Trial) -> None:
        """One that has used no CPU since the first trial has no part in the test."""
        for thread in filter(live.may_serve_the_test, live.older_threads(trial.probe)):
            used = kernel.cpu_seconds(os.getpid(), thread.native_id)
            is_unknown = not kernel.IS_AVAILABLE
            self.has_older_actors |= is_unknown or used > self._cpu.setdefault(thread.ident, used)

    def _remark_on_older(self, own: set[int]) -> None:
        names = [
            f"process {child.name()}"
            for child in psutil.Process().children()
            if child.pid not in own
            and not self._workspace.is_ours(child.pid)
            and by_id.is_running(child)
            and not by_id.is_helper(child)
        ]
        self.has_older_actors = bool(names)
        self._older_processes = names

    def notes(self) -> tuple[str, ...]:
        deadline = self._threads_left_since + _THREAD_GRACE_SECONDS
        while any(self._left_threads) and now() < deadline:
            time.sleep(0.005)
        if any(self._left_threads):
            names = [actor.name for left in self._left_threads for actor in list(left.values())]
            self._remark("threads left running by a trial", names)
        said = (_with_names(remark, list(names)) for remark, names in self.remarks.items())
        return (*said, *self._starts.notes())


def _end_threads(running: dict[int, Actor]) -> None:
    """One that spins would slow every trial. One that is ending by itself must be left to."""
    deadline = now() + _HELD_GRACE_SECONDS
    while running and now() < deadline:
        time.sleep(0.001)
    frames = sys._current_frames()
    for ident in list(running):
        # An exception in pytest's hook for a thread's own would fail the next trial.
        if all(name != "invoke_excepthook" for _, _, name in stack_frames(frames.get(ident))):
            raise_in_thread(ident, SystemExit)


def _with_names(remark: str, names: Sequence[str]) -> str:
    more = f" and {len(names) - 6} more" if len(names) > 6 else ""
    return f"{remark}: {', '.join(names[:6])}{more}" if names else remark
