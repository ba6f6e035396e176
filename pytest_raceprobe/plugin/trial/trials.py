"""Runs one trial of a pytest item in this process, which may be a copy of pytest's."""

import contextlib
import functools
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from pytest_raceprobe.diagnose.outcome import Result
from pytest_raceprobe.execution.live import Trial
from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.ranks.resources import RankResources, record_warning, uses_ranks
from pytest_raceprobe.plugin.select.selection import Probed
from pytest_raceprobe.plugin.trial import randomly_support
from pytest_raceprobe.plugin.trial.recorder import PhaseRecorder
from pytest_raceprobe.plugin.worker.item_worker import Traces
from pytest_raceprobe.processes import long_output

_FAILED_FOLDERS_KEPT = 5
_MOST_WARNINGS = 50


class ItemTrials:
    """The body of a Subject: call it to run one trial of the item."""

    def __init__(self, probed: Probed, resources: RankResources) -> None:
        item = self._item = probed.item
        self._probed, self.resources = probed, resources
        self._hooks = item.ihook
        self._uses_ranks = uses_ranks(item)
        self.has_debugged = self.is_in_copy = self.is_running = False
        self.more_fixtures: list[str] = []  # wider ones that it asks for as it runs
        self._failed_folders = 0
        self._has_had_folder = False
        self._spent_folder: Path | None = None
        self._warnings: dict[object, warnings.WarningMessage] = {}
        self._bounded: list[Any] | None = None
        self.recorder: PhaseRecorder | None = None
        self.traces = Traces()

    def __call__(self, trial: Trial) -> Result:
        result = self._run(trial)
        has_failed = result.failure is not None or trial.hang is not None
        if has_failed and self.resources.launcher is not None:
            with trial.clock_stopped():
                self.resources.launcher.discard()
        if not self.is_in_copy:
            self._retire_folder(has_failed=has_failed)
        self.remember_warnings(self.traces)
        return result

    def take_in(self, traces: Traces, *, has_failed: bool) -> None:
        """Take what a copy's trial left. Its `tmp_path` can go, since nothing is left to use it."""
        self.traces = traces
        self.remember_warnings(traces)
        if traces.folder and not self._keeps_folder(has_failed=has_failed):
            shutil.rmtree(traces.folder, ignore_errors=True)

    def _keeps_folder(self, *, has_failed: bool) -> bool:
        self._failed_folders += has_failed
        return has_failed and self._failed_folders <= _FAILED_FOLDERS_KEPT

    def _retire_folder(self, *, has_failed: bool) -> None:
        """Remove the `tmp_path` of the trial before this one, unless that was the first.

        Later tests may still use the first, which a cache has kept, or the last, as the working
        folder. They would after a plain run too.
        """
        if (folder := self.traces.folder) is None:
            return
        if self._spent_folder is not None:
            shutil.rmtree(self._spent_folder, ignore_errors=True)
        is_kept = self._keeps_folder(has_failed=has_failed) or not self._has_had_folder
        self._spent_folder, self._has_had_folder = None if is_kept else folder, True

    def remember_warnings(self, traces: Traces) -> None:
        for warned in traces.warned:
            if len(self._warnings) < _MOST_WARNINGS:
                key = (warned.category, warned.filename, warned.lineno, str(warned.message)[:20])
                self._warnings.setdefault(key, warned)

    def set_up_wide_fixtures(self, trial: Trial) -> Result:
        result = self._run(trial, wide_fixtures_only=True)
        self.remember_warnings(self.traces)
        return result

    def _run(self, trial: Trial, *, wide_fixtures_only: bool = False) -> Result:
        def set_up(set_up_fixtures: Callable[[], None]) -> None:
            __tracebackhide__ = True
            if not self.resources.is_ready:
                with trial.suspended():
                    self.resources.prepare(needs_launcher=self._uses_ranks)
            if wide_fixtures_only:
                internals.set_up_wide_fixtures(twin, self.more_fixtures)
            else:
                set_up_fixtures()

        if self._bounded is None:
            self._bound_output(trial.workspace.root)
        recorder = self.recorder = PhaseRecorder(
            self._hooks, trial, self._may_debug, times_fixtures=self._probed.times_fixtures
        )
        twin = internals.clone(self._item, recorder, set_up)
        if self._probed.settings.replay is not None:
            internals.hide_xfail_marks(twin)
        traces = self.traces = Traces()
        trial.interruptible = False
        seed = trial.probe.conditions.get("random_seed") if trial.probe else None
        with (
            warnings.catch_warnings(record=True) as traces.warned,
            randomly_support.seeding_with(self._item.config, seed),
        ):
            try:
                self.is_running = True
                internals.run_phases(twin, self._item, call=not wide_fixtures_only)
            except (KeyboardInterrupt, pytest.exit.Exception) as interrupt:
                recorder.interrupt(interrupt)
            finally:
                self.is_running = False
        if recorder.last_report is not None:
            traces.sections = recorder.last_report.sections
            traces.properties = recorder.last_report.user_properties
        if (ending := recorder.ending) is not None:
            traces.phase = "setup" if ending.when == "setup" else "call"
            if isinstance(ending.longrepr, tuple):
                traces.skipped_at = (str(ending.longrepr[0]), ending.longrepr[1])
        if not self.is_in_copy:
            recorder.release_frames()
        return recorder.result(twin)

    def _bound_output(self, root: str) -> None:
        """pytest would read all that the test and its children print, however much that is."""
        self._bounded = internals.captured_descriptors(self._item.config)
        for capture in self._bounded:
            capture.snap = functools.partial(_take_output, capture)
        with contextlib.suppress(OSError):
            long_output.announce(root, [capture.tmpfile.fileno() for capture in self._bounded])

    def _may_debug(self) -> bool:
        """--pdb stops at the first failure, and not again in the runs that explain it."""
        if not self._item.config.getoption("usepdb", False):
            return True
        is_first, self.has_debugged = not self.has_debugged, True
        return is_first

    def close(self) -> None:
        for capture in self._bounded or ():
            del capture.snap
        self.resources.close()
        for warned in self._warnings.values():
            record_warning(self._item, warned)


def _take_output(capture: Any) -> Any:
    text = long_output.ends_of(capture.tmpfile.fileno())
    if text is None:
        return type(capture).snap(capture)
    capture.tmpfile.seek(0)
    capture.tmpfile.truncate()
    return text
