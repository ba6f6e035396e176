"""Runs one trial under one schedule, in pytest's process or in a copy, and says how it ended."""

import stat
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from pytest_raceprobe.diagnose import native_limits
from pytest_raceprobe.diagnose.evidence import Evidence, Incident
from pytest_raceprobe.diagnose.outcome import Outcome, Result
from pytest_raceprobe.diagnose.stacks import Locator
from pytest_raceprobe.diagnose.symptom import Diagnostician
from pytest_raceprobe.execution import live, ports_left
from pytest_raceprobe.execution.copies.running import Copies
from pytest_raceprobe.execution.in_process import Ending, InProcess, Remains
from pytest_raceprobe.execution.live import Trial
from pytest_raceprobe.execution.placement import Placement, Wish
from pytest_raceprobe.execution.remarks import Remarks
from pytest_raceprobe.execution.subject import Subject
from pytest_raceprobe.execution.time_limit import FIRST_LIMIT, TimeLimit
from pytest_raceprobe.model.schedule import NATURAL, Schedule
from pytest_raceprobe.processes import by_id, shutdown
from pytest_raceprobe.processes.own_psutil import psutil
from pytest_raceprobe.processes.warm.starts import WarmStarts
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.system import kernel
from pytest_raceprobe.system.clock import now
from pytest_raceprobe.system.unpatched import os, time

_TRIALS_WATCHING_THREADS = 10
_IN_PLACE = "its trials share pytest's process, where skipped time would outlive them"
_ABANDONED = "one run was still at work well after the test's time had run out, and isn't counted"
_WRITES_TIMES = "it reads the clock, and keeps data in files that outlive a trial"


class RealExecutor:
    """Runs the trials of one subject, in real threads and processes."""

    def __init__(
        self,
        workspace: Workspace,
        subject: Subject,
        timeout: float | None,
        warm_starts: WarmStarts,
        wish: Wish | None,
        on_wedged: Callable[[Outcome], NoReturn],
    ) -> None:
        """`wish` says which trials are to run in copies, or is None if none is."""
        self._workspace, self._subject, self._on_wedged = workspace, subject, on_wedged
        self._starts, self._keeps_seeds = warm_starts, wish == "all"
        self.limit = TimeLimit(timeout)
        self.locator = Locator(subject.own_files, subject.root)
        self._diagnostician = Diagnostician(self.locator)
        self._here = InProcess(workspace, subject, self.limit, self._diagnostician, self._wedged)
        self._copies: Copies | None = None
        self._placement: Placement | None = None
        if wish is not None and (test := subject.copyable) is not None:
            self._copies = Copies(workspace, subject, test, self.limit, self._diagnostician)
            self._copies.may_warm = warm_starts.is_on
            self._placement = Placement(test, self._copies, wish, self)
        self._remarks = Remarks()
        self.has_older_actors = False
        self._writes_times = False
        self._excused: set[str] = set()
        self._cpu: dict[int, float] = {}  # of each older thread, after the first trial
        self._older_processes: list[str] | None = None
        self._runs_here = 0
        self._has_provoked_here = False
        self._failed_sockets: set[str] = set()  # opened here by trials that failed
        self._set_up_seconds = 0.0  # since the last outcome

    now = staticmethod(now)

    @property
    def has_copies(self) -> bool:
        return self._placement is not None and self._placement.why_in_place is None

    @property
    def why_in_place(self) -> str | None:
        return self._placement.why_in_place if self._placement else None

    @property
    def runs_in_place(self) -> bool:
        return self._subject.hosts_test and not self.has_copies

    @property
    def real_time_reason(self) -> str | None:
        if self.runs_in_place:
            return _IN_PLACE
        return _WRITES_TIMES if self._writes_times else None

    @property
    def left_stuck_threads(self) -> bool:
        return self._here.has_left_stuck_threads and not self.has_copies

    def close(self) -> None:
        self._here.close()
        if self._copies is not None:
            self._copies.close()
        self._workspace.alarm.clear()  # a Ctrl-C may have cut the last trial's clean-up short

    def may_be_echo(self, outcome: Outcome) -> bool:
        return self._subject.may_be_echo(outcome)

    def undo_failure(self) -> None:
        if self._subject.copyable is not None and self._has_provoked_here:
            self._subject.copyable.restore_state()

    def excuse(self, identity: str, is_excused: bool) -> None:
        (self._excused.add if is_excused else self._excused.discard)(identity)
        self._diagnostician.excuse(identity, is_excused)

    def end_templates(self) -> None:
        self._starts.give_up()

    def why_cold(self) -> str:
        return self._starts.why_cold()

    def run(self, schedule: Schedule, *, is_counted: bool) -> Outcome:
        shutdown.check()
        run = self._placement.run if self._placement else self.run_here
        outcome = run(schedule, is_counted)
        seconds, self._set_up_seconds = self._set_up_seconds, 0.0
        return replace(outcome, suspended=outcome.suspended + seconds) if seconds else outcome

    def _plan(self, schedule: Schedule) -> dict[str, Any]:
        plan = live.plan_for(schedule, self._subject.own_files, self._subject.focus)
        plan["most_skipped"] = self.limit.fixed or FIRST_LIMIT
        return plan

    def _on_allowed_clock(self, schedule: Schedule) -> Schedule:
        is_barred = self.runs_in_place or (self._writes_times and not schedule.needs_clock)
        must_change = is_barred and not schedule.real_time
        return replace(schedule, real_time=True) if must_change else schedule

    def set_up(self) -> Outcome | None:
        test, troubles = self._subject.copyable, list[Result | None]()
        assert test is not None

        def set_up(trial: Trial) -> Result:
            troubles.append(test.set_up(trial))
            return troubles[0] or Result()

        self._schedule = NATURAL
        trial, ending = self._here.run(set_up, self._plan(NATURAL), is_counted=True)
        remains = self._here.clean_up(trial, ending)
        if troubles == [None] and ending.hang is None and ending.result.interrupt is None:
            self._set_up_seconds += ending.suspended
            return None
        return self._conclude(NATURAL, ending, remains)

    def run_here(self, schedule: Schedule, is_counted: bool) -> Outcome:
        self._schedule = schedule = self._on_allowed_clock(schedule)
        offer, plan = self._starts.offer(warm=not schedule.cold), self._plan(schedule)
        if schedule.provoked and self._subject.copyable and not self._has_provoked_here:
            self._has_provoked_here = True
            self._subject.copyable.prepare_in_place()
        is_plain = self._placement is None and not self._has_provoked_here  # mere repetition
        sockets = set() if is_plain else kernel.sockets(os.getpid())
        # The first trial has no seed, and so lacks the hooks that give one to its children.
        is_repetition = is_plain and self._subject.hosts_test and bool(schedule.conditions)
        is_repetition &= offer is None  # a template mustn't start while a trial is open
        trial, ending = self._here.run(
            self._subject.body, plan, offer, is_counted=is_counted, is_repetition=is_repetition
        )
        remains = self._here.clean_up(trial, ending)
        if self._runs_here < _TRIALS_WATCHING_THREADS and not self.has_copies:
            self._watch_older_threads(trial)
        if trial.spawned and ending.result.interrupt is None:
            self._workspace.check_room()
        earlier_runs, self._runs_here = self._runs_here, self._runs_here + 1
        outcome = self._conclude(schedule, ending, remains)
        if remains.spared or trial.probe.running:
            outcome = replace(outcome, has_left_actors=True)
        if outcome.finding is None:
            return outcome
        if self._has_freed_ports(outcome):
            return self.run_here(schedule, is_counted)
        if not (is_plain or trial.has_set_up_wider_fixture):
            self._failed_sockets |= kernel.sockets(os.getpid()) - sockets
        return replace(outcome, earlier_runs=earlier_runs)

    def _has_freed_ports(self, outcome: Outcome) -> bool:
        """Only once a run has wanted one, since the program may have meant to keep its server."""
        if not (self._failed_sockets and ports_left.met_a_bound_port(outcome)):
            return False
        sockets, self._failed_sockets = self._failed_sockets, set()
        self._here.silence_left_threads()
        return ports_left.free(sockets)

    def run_in_copy(self, schedule: Schedule, is_counted: bool) -> Outcome:
        assert self._copies is not None
        schedule, is_warm = self._on_allowed_clock(schedule), not schedule.cold
        plans = [*[self._plan(NATURAL)] * schedule.earlier_runs, self._plan(schedule)]
        plans[-1]["keeps_seeds"] = self._keeps_seeds
        self._copies.share_imports(self._starts.imported_by_forks)
        ending, remains, earlier_runs = self._copies.run(
            plans, self._starts.offer(warm=is_warm), warm=is_warm, is_counted=is_counted
        )
        if schedule.provoked or ending.hang is not None:
            remains = Remains(remains.evidence)  # what it keeps for later runs ends with its copy
        if remains.evidence.children and ending.result.interrupt is None:
            self._workspace.check_room()
        outcome = self._conclude(schedule, ending, remains)
        if self._has_freed_ports(outcome):
            return self.run_in_copy(schedule, is_counted)
        return replace(outcome, earlier_runs=earlier_runs, is_in_copy=True)

    def _conclude(self, schedule: Schedule, ending: Ending, remains: Remains) -> Outcome:
        evidence = remains.evidence
        live.failed_adapters |= evidence.failed_adapters
        self._remarks.add_trial(remains, is_provoked=schedule.provoked)
        self._remark_on_older(remains, is_provoked=schedule.provoked)
        if ending.result.is_abandoned:
            self._remarks.add(_ABANDONED)
        outcome = self._judge(schedule, ending, evidence)
        self._starts.learn(ending.started, ending.seconds, has_failed=outcome.finding is not None)
        if outcome.finding is None and outcome.ran:
            self.limit.learn(ending.counted)
        if not schedule.real_time and _may_have_stored_a_time(evidence):
            self._writes_times = True
            time.sleep(evidence.skipped)
        return outcome

    def _judge(self, schedule: Schedule, ending: Ending, evidence: Evidence) -> Outcome:
        diagnostician, result, hang = self._diagnostician, ending.result, ending.hang
        outcome = Outcome(
            schedule,
            result,
            evidence,
            ending.seconds,
            suspended=ending.suspended,
            warm=ending.started.warm,
        )
        self.locator.note_programs(evidence)
        if not ending.has_failed:
            if not outcome.ran:
                return outcome
            diagnostician.note_passed(evidence)
            raised = [one for one in evidence.incidents if one.origin == "thread"]
            if not raised:
                return outcome
            in_threads = tuple(dict.fromkeys(map(diagnostician.identify, raised)))
            outcome = replace(outcome, in_threads=in_threads)
            if not schedule.provoked or self._excused.issuperset(in_threads):
                return outcome
        finding = diagnostician.diagnose(evidence, result.failure, hang, ending.peers, ending.began)
        if result.failure is None or hang is not None:
            finding = replace(finding, expected=finding.expected or result.expects_anything)
        outcome = replace(outcome, finding=finding, hung=hang is not None)
        cause = self._first_failure(outcome)
        trace = evidence.trace
        if cause and (timer := native_limits.outlasted(trace, evidence.native_waits, cause)):
            trace.timers = sorted([*trace.timers, timer], key=lambda one: one.began)
        is_anothers = cause is not None and result.failure and cause is not result.failure.incident
        again = partial(self._judge, schedule, ending, evidence) if is_anothers else None
        return replace(outcome, cause=cause, diagnose_again=again)

    def _first_failure(self, outcome: Outcome) -> Incident | None:
        """Find the incident that the outcome's finding is named for."""
        finding, failure = outcome.finding, outcome.result.failure
        identify = self._diagnostician.identify
        incidents = [*outcome.evidence.incidents, *([failure.incident] if failure else [])]
        return next((one for one in incidents if finding and identify(one) == finding.id), None)

    def _wedged(self, trial: Trial, ending: Ending) -> None:
        self._on_wedged(self._judge(self._schedule, ending, trial.evidence()))

    def _watch_older_threads(self, trial: Trial) -> None:
        """One that has used no CPU since the first trial has no part in the test."""
        for thread in filter(live.may_serve_the_test, live.older_threads(trial.probe)):
            used = kernel.cpu_seconds(os.getpid(), thread.native_id)
            is_unknown = not kernel.IS_AVAILABLE
            self.has_older_actors |= is_unknown or used > self._cpu.setdefault(thread.ident, used)

    def _remark_on_older(self, remains: Remains, *, is_provoked: bool) -> None:
        if self._older_processes is None:
            self._older_processes = [
                f"process {child.name()}"
                for child in psutil.Process().children()
                if child.pid not in remains.ended | remains.spared
                and not self._workspace.is_ours(child.pid)
                and by_id.is_running(child)
                and not by_id.is_helper(child)
            ]
            self.has_older_actors |= bool(self._older_processes)
        if self._older_processes and is_provoked:
            self._remarks.add(
                "not reached, as they are older than the trial", self._older_processes
            )

    def notes(self) -> tuple[str, ...]:
        if names := self._here.threads_left():
            self._remarks.add("threads left running by a trial", names)
        return (*self._remarks.lines(), *self._starts.notes())


def _may_have_stored_a_time(evidence: Evidence) -> bool:
    """Whether the test has read the trial clock, and then written to a file that it also reads, and
    that is still there."""
    trace = evidence.trace
    first = next((one.began for one in trace.timers if one.is_reading), None)
    if first is None:
        return False
    uses = [
        (access.resource[1], access.mode, event.time)
        for event in trace.events
        for access in event.accesses
        if access.is_external and type(access.resource) is tuple and access.resource[0] == "path"
    ]
    written = {path for path, mode, time in uses if mode == "write" and time > first}
    return any(map(_is_file, written & {path for path, mode, _ in uses if mode == "read"}))


def _is_file(path: Any) -> bool:
    try:
        return stat.S_ISREG(os.stat(path).st_mode)
    except (OSError, ValueError):
        return False
