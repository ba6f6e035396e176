"""Puts a running test's counts where they outlive this process."""

from collections.abc import Callable
from dataclasses import replace

from pytest_raceprobe.plugin.compat.xdist import Worker
from pytest_raceprobe.plugin.output.partial_report import PartialReport
from pytest_raceprobe.plugin.output.result import ProbeResult
from pytest_raceprobe.plugin.worker.assignment import Assignment
from pytest_raceprobe.processes import stuck_report
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.report import verdict
from pytest_raceprobe.report.model import Entry
from pytest_raceprobe.system.clock import now

# How stale the counts of passed trials may be when a process dies. A failure is saved at once.
_SAVE_SECONDS = 1.0


class Saving:
    """With the pytest that started this one, with xdist's controller, or in the report's file."""

    def __init__(self, assignment: Assignment | None, worker: Worker | None) -> None:
        self._assignment, self._worker = assignment, worker
        self.partial: PartialReport | None = None
        self._root: str | None = None  # of the workspace
        self._failures, self._due = 0, 0.0

    def begin(self) -> None:
        self._failures, self._due = 0, now() + _SAVE_SECONDS

    def leave_will(self, workspace: Workspace, key: int, nodeid: str) -> None:
        self._root = workspace.root
        if self.partial is not None:
            self.partial.leave_will(workspace.root, key, Entry(nodeid))

    def save_if_due(self, failures: int, so_far: Callable[[], ProbeResult]) -> None:
        if failures != self._failures or now() >= self._due:
            self._failures, self._due = failures, now() + _SAVE_SECONDS
            self.save(so_far(), is_whole=False)

    def save(self, result: ProbeResult, *, is_whole: bool) -> None:
        if self._assignment is not None:
            self._assignment.answer(result, is_last=False)
        elif self._worker is not None:
            if result.entry.findings or not is_whole:
                self._worker.save(result)
        elif self.partial is not None:
            entry = result.entry if is_whole else replace(result.entry, stopped_by="interrupt")
            if is_whole or entry.findings:
                self.partial.put(result.key, verdict.judge(entry))
            if self._root is not None and is_whole:
                stuck_report.revoke(self._root)
            elif self._root is not None:
                self.partial.leave_will(self._root, result.key, entry)
