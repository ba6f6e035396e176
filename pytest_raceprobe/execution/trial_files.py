"""Reads what the processes of one trial have written, and has them write their stacks."""

import contextlib
import signal
from collections.abc import Iterable
from dataclasses import replace
from io import FileIO
from typing import Any

from pytest_raceprobe.agent.adapters.torch import groups
from pytest_raceprobe.agent.session import postmortem
from pytest_raceprobe.agent.session.log import read_log
from pytest_raceprobe.agent.session.shared_state import DUMP_REQUESTS, SKIPPED, SPAWNED
from pytest_raceprobe.diagnose.evidence import Evidence, Incident
from pytest_raceprobe.diagnose.stacks import ThreadStack, parse_crash, parse_dump
from pytest_raceprobe.processes import by_id
from pytest_raceprobe.processes.own_psutil import psutil
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.system.clock import now
from pytest_raceprobe.system.unpatched import os, time

ANSWER_WAIT_SECONDS = 1.5


class TrialFiles:
    """Any process of the run can read them, and so a copy's outlive its crash."""

    def __init__(self, workspace: Workspace, epoch: int, plan: dict[str, Any]) -> None:
        self._workspace, self._shared = workspace, workspace.shared
        self._epoch, self._plan = epoch, plan
        self.found_stopped: set[int] = set()  # pids. To take their stacks sets them going

    def _own_records(self) -> Iterable[object]:
        """Those that this process has kept in memory."""
        return ()

    def _paths(self, ending: str) -> list[str]:
        has_files = self._shared.counters[SPAWNED] or self._plan["in_copy"]
        names = self._workspace.files(self._epoch) if has_files else []
        return [f"{self._workspace.root}/{name}" for name in names if name.endswith(ending)]

    def _dumps(self) -> dict[int, str]:
        return {int(path.rsplit("-", 2)[1]): path for path in self._paths(".dump")}

    def own_evidence(self) -> Evidence:
        """Only what this process has kept in memory."""
        evidence = Evidence(random_seed=self._plan["conditions"].get("random_seed"))
        evidence.trace.test_files = self._plan["own"]
        evidence.skipped = self._shared.times[SKIPPED]
        evidence.add_log(self._own_records())
        return evidence

    def evidence(self) -> Evidence:
        evidence = self.own_evidence()
        # The supervisor's first, as when it's in memory. Ids come round again.
        first = f"/{self._epoch}-{self._shared.supervisor()}-"
        for path in sorted(self._paths(".log"), key=lambda path: first not in path):
            evidence.add_log(read_log(path))
        for pid, path in self._dumps().items():
            if crash := _crash(pid, path, evidence):
                evidence.incidents.append(crash)
        return evidence

    def stacks_of_others(self) -> list[ThreadStack]:
        """Take every thread's stack in every other process. Each writes down its collectives."""
        dumps = self._dumps()
        running = by_id.registered(self._workspace.root, map(os.path.basename, dumps.values()))
        stopped = set(filter(is_stopped, running))
        self.found_stopped |= {process.pid for process in stopped}
        self._shared.counters[DUMP_REQUESTS] += 1
        texts = self._ask(running - stopped, dumps)
        texts |= self._ask(stopped, dumps)  # last, since the others go on once these do
        evidence = self.evidence()
        silent = [pid for pid in evidence.children if pid not in dumps and by_id.has_pid(pid)]
        stacks = [ThreadStack(evidence.children[pid][0], (), pid) for pid in silent]
        return stacks + _parse(texts, evidence)

    def stacks_written_by(self, pids: Iterable[int]) -> list[ThreadStack]:
        dumps = self._dumps()
        return _parse({pid: _read(dumps[pid]) for pid in pids if pid in dumps}, self.evidence())

    def collect_collectives(self) -> None:
        """Without the stacks, whose taking can upset a process that's busy."""
        self._shared.counters[DUMP_REQUESTS] += 1
        deadline = now() + ANSWER_WAIT_SECONDS / 3
        while not self._has_answers() and now() < deadline:
            time.sleep(0.01)

    def _has_answers(self) -> bool:
        wanted = self._shared.counters[DUMP_REQUESTS]
        silent = [pid for pid, seen in self.evidence().answered.items() if seen < wanted]
        return not any(map(by_id.has_pid, silent))

    def _ask(self, asked: set[psutil.Process], dumps: dict[int, str]) -> dict[int, str]:
        before = {process.pid: _size(dumps[process.pid]) for process in asked}
        for process in asked:
            with contextlib.suppress(psutil.Error):
                was_stopped = is_stopped(process)
                process.send_signal(postmortem.STACK_SIGNAL)
                if was_stopped:
                    process.send_signal(signal.SIGCONT)
        deadline = now() + ANSWER_WAIT_SECONDS
        sizes = before
        while asked and now() < deadline:
            time.sleep(0.01)
            earlier, sizes = sizes, {pid: _size(dumps[pid]) for pid in before}
            alive = [process.pid for process in asked if by_id.is_running(process)]
            has_stacks = sizes == earlier and all(sizes[pid] > before[pid] for pid in alive)
            if has_stacks and self._has_answers():
                break
        return {pid: _read(dumps[pid], start) for pid, start in before.items()}


def _crash(pid: int, path: str, evidence: Evidence) -> Incident | None:
    crash = parse_crash(_read(path)) if _size(path) else None
    if crash is None or pid not in evidence.processes:
        return None
    process = evidence.processes[pid]
    incident = Incident("crash", process.name, crash[0], time=process.began, pid=pid)
    if (thread := crash[1]) is None:
        return replace(incident, message="it struck a thread that was running no Python")
    actor = evidence.threads.get((pid, thread.ident), process.name)
    return replace(incident, actor=actor, frames=thread.frames)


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
            if not frames or frames[0][0] != groups.__file__ or frames[0][2] != "_listener"
        ]
    return stacks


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
