"""One trial of a pytest item: in this process, or with `isolate` in a fork of it."""

import contextlib
import functools
import os
import shutil
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from pytest_raceprobe.agent.session.postmortem import clip
from pytest_raceprobe.diagnose.outcome import Result
from pytest_raceprobe.execution.live import Trial
from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.ranks.resources import RankResources, uses_ranks
from pytest_raceprobe.plugin.select.selection import Probed
from pytest_raceprobe.plugin.trial import randomly_support
from pytest_raceprobe.plugin.trial.recorder import PhaseRecorder, shows_capture
from pytest_raceprobe.plugin.worker.isolation import run_in_fork
from pytest_raceprobe.plugin.worker.item_worker import Reply, Traces
from pytest_raceprobe.processes import long_output

_FAILED_FOLDERS_KEPT = 5
_MOST_WARNINGS = 50


class ItemTrials:
    """The body of a Subject: call it to run one trial of the item."""

    def __init__(self, probed: Probed, resources: RankResources) -> None:
        item = self._item = probed.item
        self._probed, self.resources, self._isolate = probed, resources, probed.settings.isolate
        self._hooks = item.ihook
        self._uses_ranks = uses_ranks(item)
        self._has_debugged = self._is_set_up = False
        self._spent_folder: Path | None = None
        self._failed_folders = 0
        self._warnings: dict[object, warnings.WarningMessage] = {}
        self._bounded: list[Any] | None = None
        self.recorder: PhaseRecorder | None = None
        self.traces = Traces()

    def __call__(self, trial: Trial) -> Result:
        if self._bounded is None:
            self._bound_output(trial.workspace.root)
        result = self._run_isolated(trial) if self._isolate else self._run(trial)
        has_failed = result.failure is not None or trial.hang is not None
        if has_failed and self.resources.launcher is not None:
            with trial.clock_stopped():
                self.resources.launcher.discard()
        self._retire_folder(has_failed)
        self.remember_warnings(self.traces)
        return result

    def remember_warnings(self, traces: Traces) -> None:
        for warned in traces.warned:
            if len(self._warnings) < _MOST_WARNINGS:
                key = (warned.category, warned.filename, warned.lineno, str(warned.message)[:20])
                self._warnings.setdefault(key, warned)

    def set_up_wide_fixtures(self, trial: Trial) -> Result:
        return self._run(trial, wide_fixtures_only=True)

    def _run(self, trial: Trial, *, wide_fixtures_only: bool = False) -> Result:
        def set_up(set_up_fixtures: Callable[[], None]) -> None:
            __tracebackhide__ = True
            if not self.resources.is_ready:
                with trial.suspended():
                    self.resources.prepare(needs_launcher=self._uses_ranks)
            if wide_fixtures_only:
                internals.set_up_wide_fixtures(twin)
            else:
                set_up_fixtures()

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
                internals.run_phases(twin, self._item, call=not wide_fixtures_only)
            except (KeyboardInterrupt, pytest.exit.Exception) as interrupt:
                recorder.interrupt(interrupt)
        if recorder.last_report is not None:
            traces.sections = recorder.last_report.sections
            traces.properties = recorder.last_report.user_properties
        if (ending := recorder.ending) is not None:
            traces.phase = "setup" if ending.when == "setup" else "call"
            if isinstance(ending.longrepr, tuple):
                traces.skipped_at = (str(ending.longrepr[0]), ending.longrepr[1])
        return recorder.result(twin)

    def _run_isolated(self, trial: Trial) -> Result:
        if not self._is_set_up:
            # Here, so that every fork finds them ready and none tears them down.
            self._set_up_result = self.set_up_wide_fixtures(trial)
            self._is_set_up = self.recorder is not None and self.recorder.ending is None
            if not self._is_set_up or self._set_up_result.interrupt:
                return self._set_up_result
            trial.interruptible = True

        def in_fork() -> Reply:
            result = self._run(trial)
            if self.resources.launcher is not None:
                self.resources.launcher.discard()  # ranks kept by `reuse` can't outlive this fork
            return Reply(result, self.traces)

        ended = run_in_fork(trial, in_fork, expected=self._set_up_result.expects_anything)
        if isinstance(ended, Reply):
            result, self.traces = ended
            return result
        self.traces = Traces()
        capture = self._item.config.pluginmanager.getplugin("capturemanager")
        streams = zip(
            ("stdout", "stderr"), capture.read_global_capture() if capture else (), strict=False
        )
        output = "".join(text for name, text in streams if shows_capture(self._item.config, name))
        return replace(self._set_up_result, failure=replace(ended, output=clip(output)))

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
        is_first, self._has_debugged = not self._has_debugged, True
        return is_first

    def _retire_folder(self, has_failed: bool) -> None:
        """A trial late, so that its name isn't given out again while a stray thread has it."""
        folder = self.traces.folder
        if folder is None:
            return
        self._remove_spent_folder()
        self._failed_folders += has_failed
        if not has_failed or self._failed_folders > _FAILED_FOLDERS_KEPT:
            self._spent_folder = folder

    def _remove_spent_folder(self) -> None:
        folder, self._spent_folder = self._spent_folder, None
        if folder is not None and not _holds_working_directory(folder):
            try:
                os.rmdir(folder)
            except OSError:
                shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        for capture in self._bounded or ():
            del capture.snap
        self.resources.close()
        self._remove_spent_folder()
        for warned in self._warnings.values():
            self._hooks.pytest_warning_recorded.call_historic(
                kwargs={
                    "warning_message": warned,
                    "nodeid": self._item.nodeid,
                    "when": "runtest",
                    "location": None,
                }
            )


def _take_output(capture: Any) -> Any:
    text = long_output.ends_of(capture.tmpfile.fileno())
    if text is None:
        return type(capture).snap(capture)
    capture.tmpfile.seek(0)
    capture.tmpfile.truncate()
    return text


def _holds_working_directory(folder: Path) -> bool:
    """A test that changes into its folder and stays there must not leave the run with none."""
    try:
        return f"{os.getcwd()}{os.sep}".startswith(f"{folder}{os.sep}")
    except OSError:
        return False
