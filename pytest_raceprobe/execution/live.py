"""The trial that is running now."""

import contextlib
import math
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from io import FileIO
from typing import Any

from pytest_raceprobe.agent.adapters import expired_waits
from pytest_raceprobe.agent.adapters.torch import groups
from pytest_raceprobe.agent.adapters.workers import target_name
from pytest_raceprobe.agent.probe import Probe, load_provoker
from pytest_raceprobe.agent.session import postmortem, state
from pytest_raceprobe.agent.session.log import MemoryLog, read_log
from pytest_raceprobe.agent.session.shared_state import (
    CREDIT,
    DUMP_REQUESTS,
    SKIPPED,
    SPAWNED,
    STOPPED_UNTIL,
)
from pytest_raceprobe.config import adapters
from pytest_raceprobe.diagnose.evidence import Evidence, Incident
from pytest_raceprobe.diagnose.stacks import ThreadStack, parse_crash, parse_dump
from pytest_raceprobe.diagnose.symptom import Hang
from pytest_raceprobe.execution.task_stacks import greenlet_frames, task_stacks
from pytest_raceprobe.execution.time_limit import FIRST_LIMIT
from pytest_raceprobe.model.records import ChildStarted
from pytest_raceprobe.model.schedule import NATURAL, Schedule
from pytest_raceprobe.processes import by_id
from pytest_raceprobe.processes.alarm import limit_clock
from pytest_raceprobe.processes.own_psutil import psutil
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.system import redaction, source
from pytest_raceprobe.system.clock import now
from pytest_raceprobe.system.unpatched import os, time

_ANSWER_WAIT_SECONDS = 1.5

current: "Trial | None" = None
# The adapters that have raised. They stay off for the rest of the run.
failed_adapters: dict[str, str] = {}

load_provoker()  # now, before a test can mock anything


def plan_for(schedule: Schedule, own: Sequence[str], focus: Sequence[str]) -> dict[str, Any]:
    """Make what each process is told, in builtin types. A natural trial has no schedule."""
    return {
        "schedule": schedule.plain() if schedule.provoked else None,
        "conditions": dict(schedule.conditions),
        "budget": schedule.budget or 0.0,
        "own": list(own),
        "focus": list(focus),
        "adapters": adapters.installed() if schedule.provoked else (),
        "adapters_off": list(failed_adapters),
        # For the trial clock. Threads that are older than the trial are listed by their native ids.
        "most_skipped": FIRST_LIMIT,
        "older_threads": (),
        "bystanders": (),
    }


class Trial:
    """One run of a test, seen from the process that supervises it."""

    def __init__(self, workspace: Workspace, plan: dict[str, Any], *, hosts_test: bool) -> None:
        """`hosts_test` is false when the test's main thread is in a child process."""
        self.workspace, self.shared = workspace, workspace.shared
        self.epoch = workspace.next_epoch()
        self.hosts_test = hosts_test
        self.began, self.began_ns = now(), time.time_ns()
        self.allowed = self.longest = math.inf
        self.hang: Hang | None = None
        self.peers: list[ThreadStack] = []  # where the other ranks stood when one failed
        self.interruptible = True
        self.waits_for_ranks = False
        self.is_counted = True  # if not, nobody will read its traceback
        self.suspended_seconds = 0.0
        self.phase_began = self.began
        self._stops = 0
        self._log = MemoryLog()
        self.shared.open_trial(self.epoch, plan)
        self.probe = Probe(self.shared, plan, self._log)
        self.probe.begin("main" if hosts_test else "supervisor")

    @property
    def spawned(self) -> bool:
        return bool(self.shared.counters[SPAWNED])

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
        evidence = Evidence(random_seed=self.probe.conditions.get("random_seed"))
        evidence.trace.test_files = self.probe.plan["own"]
        evidence.skipped = self.shared.times[SKIPPED]
        records = self._log.records[:]
        if not self.hosts_test:
            records = [record for record in records if type(record) is ChildStarted]
        evidence.add_log(records)
        names = self.workspace.files(self.epoch) if self.spawned else []
        for name in names:
            path = f"{self.workspace.root}/{name}"
            if name.endswith(".log"):
                evidence.add_log(read_log(path))
        for pid, path in self._dumps(names).items():
            if crash := self.crash(pid, path, evidence):
                evidence.incidents.append(crash)
        return evidence

    def _dumps(self, names: list[str]) -> dict[int, str]:
        names = [name for name in names if name.endswith(".dump")]
        return {int(name.split("-")[1]): f"{self.workspace.root}/{name}" for name in names}

    @staticmethod
    def crash(pid: int, path: str, evidence: Evidence) -> Incident | None:
        crash = parse_crash(_read(path)) if _size(path) else None
        if crash is None or pid not in evidence.processes:
            return None
        process = evidence.processes[pid]
        incident = Incident("crash", process.name, crash[0], time=process.began, pid=pid)
        if (thread := crash[1]) is None:
            return replace(incident, message="it struck a thread that was running no Python")
        actor = evidence.threads.get((pid, thread.ident), process.name)
        return replace(incident, actor=actor, frames=thread.frames)

    def snapshot(self) -> list[ThreadStack]:
        """Every thread's stack in every process. Has each write down its collectives, too."""
        stacks = self.own_stacks()
        self.probe.catalog.tell("dump")
        dumps = self._dumps(self.workspace.files(self.epoch))
        running = by_id.registered(self.workspace.root, map(os.path.basename, dumps.values()))
        running = {process for process in running if process.pid != os.getpid()}
        stopped = set(filter(is_stopped, running))
        self.shared.counters[DUMP_REQUESTS] += 1
        texts = self._ask(running - stopped, dumps)
        texts |= self._ask(stopped, dumps)  # last, since the others go on once these do
        evidence = self.evidence()
        silent = [pid for pid in evidence.children if pid not in dumps and by_id.has_pid(pid)]
        stacks += [ThreadStack(evidence.children[pid][0], (), pid) for pid in silent]
        return stacks + self._parse(texts, evidence)

    def stuck_actors(self) -> list[ThreadStack]:
        """Once the test has given up: where the others stand, or stood as it killed them."""
        with self.clock_stopped(_ANSWER_WAIT_SECONDS * 4), contextlib.suppress(OSError):
            dumps = self._dumps(self.workspace.files(self.epoch))
            texts = {pid: _read(dumps[pid]) for pid in expired_waits.killed if pid in dumps}
            stacks = [one for one in self.snapshot() if one.pid not in texts]
            stacks += self._parse(texts, self.evidence())
            return [one for one in stacks if one.actor != "main"]
        return []

    @staticmethod
    def _parse(texts: dict[int, str], evidence: Evidence) -> list[ThreadStack]:
        stacks = []
        for pid, text in texts.items():
            name = evidence.processes[pid].name if pid in evidence.processes else f"pid {pid}"
            files = {"<string>": evidence.programs.get(pid, "<string>")}
            stacks += [
                ThreadStack(
                    evidence.threads.get((pid, ident), f"{name}/thread"),
                    [(files.get(file, file), line, function) for file, line, function in frames],
                    pid,
                    ident,
                )
                for ident, _, frames in parse_dump(text)
                if not frames or (frames[0][0], frames[0][2]) != (groups.__file__, "_listener")
            ]
        return stacks

    def collect_collectives(self) -> None:
        """Without the stacks, whose taking can upset a process that's busy."""
        self.shared.counters[DUMP_REQUESTS] += 1
        deadline = now() + _ANSWER_WAIT_SECONDS / 3
        while not self._has_answers() and now() < deadline:
            time.sleep(0.01)

    def _has_answers(self) -> bool:
        wanted = self.shared.counters[DUMP_REQUESTS]
        silent = [pid for pid, seen in self.evidence().answered.items() if seen < wanted]
        return not any(map(by_id.has_pid, silent))

    def own_stacks(self) -> list[ThreadStack]:
        if not self.hosts_test and self.probe.supervises:
            return []
        older = {thread.ident: _shown_name(thread) for thread in older_threads(self.probe)}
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

    def _ask(self, asked: set[psutil.Process], dumps: dict[int, str]) -> dict[int, str]:
        before = {process.pid: _size(dumps[process.pid]) for process in asked}
        for process in asked:
            with contextlib.suppress(psutil.Error):
                was_stopped = is_stopped(process)
                process.send_signal(postmortem.STACK_SIGNAL)
                if was_stopped:
                    process.send_signal(signal.SIGCONT)
        deadline = now() + _ANSWER_WAIT_SECONDS
        sizes = before
        while asked and now() < deadline:
            time.sleep(0.01)
            earlier, sizes = sizes, {pid: _size(dumps[pid]) for pid in before}
            alive = [process.pid for process in asked if by_id.is_running(process)]
            has_stacks = sizes == earlier and all(sizes[pid] > before[pid] for pid in alive)
            if has_stacks and self._has_answers():
                break
        return {pid: _read(dumps[pid], start) for pid, start in before.items()}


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


def _shown_name(thread: threading.Thread) -> str:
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


def is_stopped(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


def _read(path: str, start: int = 0) -> str:
    try:
        with FileIO(path) as file:
            file.seek(start)
            return file.readall().decode(errors="replace")
    except OSError:
        return ""
