"""The trial that is running now."""

import contextlib
import math
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pytest_raceprobe.agent.adapters import expired_waits
from pytest_raceprobe.agent.adapters.workers import target_name
from pytest_raceprobe.agent.probe import Probe, load_provoker
from pytest_raceprobe.agent.session import state
from pytest_raceprobe.agent.session.log import MemoryLog
from pytest_raceprobe.agent.session.shared_state import (
    CREDIT,
    SKIPPED,
    SKIPPED_IN_PAUSES,
    SPAWNED,
    STOPPED_UNTIL,
    WAITS_FOR_RANKS,
)
from pytest_raceprobe.config import adapters
from pytest_raceprobe.diagnose.evidence import Evidence
from pytest_raceprobe.diagnose.stacks import ThreadStack
from pytest_raceprobe.diagnose.symptom import Hang
from pytest_raceprobe.execution.task_stacks import greenlet_frames, task_stacks
from pytest_raceprobe.execution.time_limit import FIRST_LIMIT
from pytest_raceprobe.execution.trial_files import ANSWER_WAIT_SECONDS, TrialFiles
from pytest_raceprobe.model.records import ChildStarted
from pytest_raceprobe.model.schedule import NATURAL, Schedule, Tracing
from pytest_raceprobe.processes.alarm import limit_clock
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.system import redaction, source
from pytest_raceprobe.system.clock import now
from pytest_raceprobe.system.unpatched import time

current: "Trial | None" = None
# The adapters that have raised. They stay off for the rest of the run.
failed_adapters: dict[str, str] = {}
harness_sockets: set[str] = set()  # the inodes of other plugins' sockets, which no test uses

load_provoker()  # now, before a test can mock anything


def plan_for(schedule: Schedule, own: Sequence[str], focus: Sequence[str]) -> dict[str, Any]:
    """Make what each process is told, in builtin types. A natural trial has no schedule."""
    return {
        "schedule": schedule.plain() if schedule.provoked else None,
        "conditions": dict(schedule.conditions),
        "budget": schedule.budget or 0.0,
        "follows_native": schedule.tracing is Tracing.NATIVE,
        "own": list(own),
        "focus": list(focus),
        "adapters": adapters.installed() if schedule.provoked else (),
        "adapters_off": list(failed_adapters),
        # For the trial clock. Threads that are older than the trial are listed by their native ids.
        "most_skipped": FIRST_LIMIT,
        "older_threads": (),
        "bystanders": (),
        "harness_sockets": harness_sockets,
        "unwatched": (),  # the supervisor's threads that have no part in the trial
        "in_copy": False,  # the supervisor is a copy of pytest's process
        "copied_from": (),  # then the pids of pytest and its snapshots, which only wait for it
        "keeps_seeds": False,  # generators that were seeded before the trial stay as they are
    }


class Trial(TrialFiles):
    """One run of a test, seen from the process that supervises it."""

    def __init__(
        self,
        workspace: Workspace,
        plan: dict[str, Any],
        *,
        hosts_test: bool,
        after: "Trial | None" = None,
    ) -> None:
        """`hosts_test` is false when the test's main thread is in a child process. `after` is a
        trial that has stayed open, and whose epoch and hooks this one takes over."""
        self.workspace, self.shared = workspace, workspace.shared
        self.epoch: int = after.epoch if after else workspace.next_epoch()
        super().__init__(workspace, self.epoch, plan)
        self.hosts_test = hosts_test
        self.began, self.began_ns = now(), time.time_ns()
        self.allowed = self.longest = math.inf
        self.hang: Hang | None = None
        self.peers: list[ThreadStack] = []  # where the other ranks stood when one failed
        self.interruptible = True
        self.is_counted = True  # if not, nobody will read its traceback
        self.suspended_seconds = 0.0
        self.has_set_up_wider_fixture = False
        self.phase_began = self.began
        self._stops = 0
        self.may_stay_open = True
        self.earlier_in_epoch: int = after.earlier_in_epoch + 1 if after else 0
        if after is not None:
            self.shared.prolong_trial(plan)
            self.probe: Probe = after.probe
            self.probe.begin_again(plan)
            return
        self.shared.open_trial(self.epoch, plan)
        self.probe = Probe(self.shared, plan, supervises=True)
        name = "main" if hosts_test else "supervisor"
        self.probe.begin(name, supervised=plan["in_copy"], is_fork=plan["keeps_seeds"])

    @property
    def spawned(self) -> bool:
        return bool(self.shared.counters[SPAWNED])

    @property
    def waits_for_ranks(self) -> bool:
        return bool(self.shared.counters[WAITS_FOR_RANKS])

    @waits_for_ranks.setter
    def waits_for_ranks(self, is_waiting: bool) -> None:
        self.shared.counters[WAITS_FOR_RANKS] = is_waiting

    @property
    def own_skipped(self) -> float:
        """How much of the test's own waiting the trial clock has skipped."""
        return self.shared.times[SKIPPED] - self.shared.times[SKIPPED_IN_PAUSES]

    def elapsed(self) -> float:
        """What counts against the time limit."""
        return limit_clock(self.shared) - self.began

    def stop_clock(self, at_most: float = math.inf) -> None:
        self._stops += 1
        if self._stops == 1:
            self._stopped_at = now()
            self.shared.times[STOPPED_UNTIL] = self._stopped_at + at_most

    def start_clock(self) -> None:
        self._stops -= 1
        if self._stops == 0:
            until = min(now(), self.shared.times[STOPPED_UNTIL])
            self.shared.times[CREDIT] += until - self._stopped_at
            self.shared.times[STOPPED_UNTIL] = 0.0

    @contextlib.contextmanager
    def clock_stopped(self, at_most: float = math.inf) -> Iterator[None]:
        self.stop_clock(at_most)
        try:
            yield
        finally:
            self.start_clock()

    @contextlib.contextmanager
    def suspended(self, at_most: float = math.inf) -> Iterator[None]:
        """What starts in here is no part of the trial: not paused, not timed and not ended."""
        is_outermost, began = state.probe is self.probe, now()
        with self.clock_stopped(at_most):
            if is_outermost:
                self.probe.detach()
            try:
                yield
            finally:
                if is_outermost:
                    self.probe.outsiders.update(set(sys._current_frames()) - set(self.probe.actors))
                    self.probe.attach()
                    self.suspended_seconds += now() - began

    def evidence(self) -> Evidence:
        """Without what older processes have recorded in the earlier trials of its epoch."""
        evidence = super().evidence()
        if self.earlier_in_epoch:
            evidence.forget_before(self.began)
        return evidence

    def _own_records(self) -> Iterable[object]:
        records = log.records[:] if isinstance(log := self.probe.log, MemoryLog) else []
        return records if self.hosts_test else [one for one in records if type(one) is ChildStarted]

    def snapshot(self) -> list[ThreadStack]:
        """Every thread's stack in every process. Has each write down its collectives, too."""
        stacks = self.own_stacks()
        self.probe.catalog.tell("dump")
        return stacks + self.stacks_of_others()

    def stuck_actors(self) -> list[ThreadStack]:
        """Once the test has given up: where the others stand, or stood as it killed them."""
        with self.clock_stopped(ANSWER_WAIT_SECONDS * 4), contextlib.suppress(OSError):
            killed = self.stacks_written_by(expired_waits.killed)
            pids = {one.pid for one in killed}
            stacks = [one for one in self.snapshot() if one.pid not in pids] + killed
            return [one for one in stacks if one.actor != "main"]
        return []

    def own_stacks(self) -> list[ThreadStack]:
        if not self.hosts_test:
            return []
        older = {thread.ident: shown_name(thread) for thread in older_threads(self.probe)}
        stacks, tops = [], sys._current_frames() | greenlet_frames()
        for ident, frame in tops.items():
            actor = self.probe.actors.get(ident)
            if actor or ident in older:
                name = actor.name if actor else f"{older[ident]} (older than the trial)"
                frames = source.stack_frames(frame)
                names = [function for _, _, function in frames]
                del frames[[*names, "_on_interrupt"].index("_on_interrupt") :]
                stacks.append(ThreadStack(name, frames, 0, ident, is_older=actor is None))
        return stacks + task_stacks(
            {one.actor: tops[one.ident] for one in stacks if not one.is_older}
        )


@contextlib.contextmanager
def ordinary_run(workspace: Workspace) -> Iterator[None]:
    """For a test that isn't probed: its processes are still followed, and none is left."""
    global current
    trial = current = Trial(workspace, plan_for(NATURAL, (), ()), hosts_test=True)
    trial.probe.attach()
    try:
        yield
    finally:
        current = None
        trial.probe.detach()
        workspace.shared.close_trial()
        workspace.end_leftovers(trial.epoch, trial.probe.handles, spare=True)
        workspace.clear(trial.epoch)


def shown_name(thread: threading.Thread) -> str:
    """A name that the code doesn't spell may be made of the test's data."""
    return thread.name if redaction.is_spelled(thread.name) else target_name(thread)[0]


def older_threads(probe: Probe) -> list[Any]:
    return [
        thread
        for thread in threading.enumerate()
        if thread.ident in probe.outsiders
        and thread is not threading.main_thread()
        and not thread.name.startswith(("Dummy-", "pytest_timeout"))
    ]


def may_serve_the_test(thread: Any) -> bool:
    """Whether a thread runs anything but a pytest plugin's own code."""
    frames = source.stack_frames(sys._current_frames().get(thread.ident))
    files = [file for file, _, _ in frames if not source.is_standard(file)]
    return not files or not all(map(source.is_harness, files))
