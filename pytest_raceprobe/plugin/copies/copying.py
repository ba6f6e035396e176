"""pytest's part in running an item's trials in copies of its process."""

import contextlib
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import pytest

from pytest_raceprobe.agent.session.postmortem import clip
from pytest_raceprobe.diagnose.outcome import Result
from pytest_raceprobe.execution.live import Trial
from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.copies import wide_fixtures
from pytest_raceprobe.plugin.copies.undoing import Undoing
from pytest_raceprobe.plugin.kept.older_processes import OlderProcesses
from pytest_raceprobe.plugin.trial.recorder import shows_capture
from pytest_raceprobe.plugin.trial.trials import ItemTrials
from pytest_raceprobe.plugin.worker import item_worker
from pytest_raceprobe.plugin.worker.item_worker import PackedTraces, Traces


class _Left(NamedTuple):
    """What a copy's trial leaves."""

    traces: PackedTraces
    has_debugged: bool
    lacked_fixture: str | None
    late_imports: list[str] | None


class _Briefing(NamedTuple):
    """What pytest's process has learned since the snapshot."""

    has_debugged: bool
    late_imports: list[str] | None  # of the test's ranks


class ItemCopying:
    """The `Copyable` of one item."""

    def __init__(
        self,
        item: pytest.Item,
        trials: ItemTrials,
        older: OlderProcesses,
        *,
        is_aimed: bool,
    ) -> None:
        """A run that `is_aimed` at one failure may be about what earlier tests left running."""
        self._is_aimed = is_aimed
        self._item, self._trials, self._older = item, trials, older
        self._fixtures = wide_fixtures.of(item.config)
        self._values: dict[str, object] = {}  # of the wider fixtures, when the snapshot was taken
        self._folders: dict[str, list[str]] = {}  # likewise
        self._files: dict[str, object] = {}  # in those
        self._lacks_fixture = False
        self._set_up = Result()
        self._undoing = Undoing(item)

    @property
    def _names(self) -> list[str]:
        return [*internals.wide_fixtures(self._item), *self._trials.more_fixtures]

    def set_up(self, trial: Trial) -> Result | None:
        result = self._set_up = self._trials.set_up_wide_fixtures(trial)
        if result.is_cut_short:
            return result
        self._values = internals.wide_values(self._item)
        shared = internals.temporary_folder(self._item.config)
        self._folders = {name: self._fixtures.folders(name, shared) for name in self._names}
        self._files = {name: wide_fixtures.files_in(made) for name, made in self._folders.items()}
        self._lacks_fixture = False
        if not self._is_aimed:
            self._older.leave_strangers_alone()
        return None

    def has_changed(self) -> bool:
        values = internals.wide_values(self._item)
        is_same = all(values[name] is old for name, old in self._values.items())
        return self._lacks_fixture or not is_same

    def has_company(self) -> bool:
        return internals.has_own_wide_fixtures(self._item) or self._older.are_running()

    def obstacle(self) -> str | None:
        launcher = self._trials.resources.launcher
        if launcher is not None and launcher.settings.reuse:
            return "its ranks are kept from trial to trial"
        if name := self._older.one_at_work():
            return f"{name} takes part, and is older than the trials"
        for name, files in self._files.items():
            if files != wide_fixtures.files_in(self._folders[name]):
                return (
                    f"it changes files of the fixture {name}, whose memory a copy wouldn't change"
                )
        return None

    def prepare_in_place(self) -> None:
        self._older.call_strangers()
        self._undoing.remember()

    def restore_state(self) -> None:
        self._undoing.undo()

    def owns(self, thread: object) -> bool:
        return self._is_aimed or self._fixtures.has_started(thread, self._names)

    def kept_descriptors(self) -> Collection[int]:
        return internals.output_descriptors(self._item.config)

    def briefing(self) -> _Briefing:
        launcher = self._trials.resources.launcher
        if launcher is not None and launcher.late.names:
            launcher.warm_up()  # here, since a server that a copy starts ends with it
        return _Briefing(self._trials.has_debugged, launcher.late.names if launcher else None)

    def enter_copy(self, briefing: _Briefing) -> None:
        self._trials.has_debugged, self._trials.is_in_copy = briefing.has_debugged, True
        self._learn_late_imports(briefing.late_imports)
        item_worker.forget_coverage()

    def _learn_late_imports(self, names: list[str] | None) -> None:
        if (launcher := self._trials.resources.launcher) is not None and names is not None:
            launcher.late.names = names

    def leave_copy(self) -> _Left:
        trials, launcher = self._trials, self._trials.resources.launcher
        if launcher is not None and not trials.is_running:
            launcher.discard()  # ranks kept by `reuse` can't outlive this copy
        lacked = trials.recorder.lacked_fixture if trials.recorder else None
        late = launcher.late.names if launcher else None
        return _Left(item_worker.pack_traces(trials.traces), trials.has_debugged, lacked, late)

    def tear_down_copy(self) -> None:
        with contextlib.suppress(pytest.fail.Exception, pytest.skip.Exception):
            internals.tear_down_trial(self._item)

    def take_back(self, left: _Left | None, result: Result, *, has_failed: bool) -> Result:
        trials = self._trials
        if left is not None:
            trials.has_debugged = left.has_debugged
            self._learn_late_imports(left.late_imports)
            trials.take_in(item_worker.unpack_traces(left.traces), has_failed=has_failed)
            if left.lacked_fixture is not None:
                trials.more_fixtures.append(left.lacked_fixture)
                self._lacks_fixture = True
            if result.failure is not None or not has_failed:
                return result
        else:
            trials.traces = Traces()
        # The copy didn't get as far as pytest's report.
        capture = self._item.config.pluginmanager.getplugin("capturemanager")
        texts = capture.read_global_capture() if capture else ("", "")
        streams = zip(("stdout", "stderr"), texts, strict=True)
        output = "".join(text for name, text in streams if shows_capture(self._item.config, name))
        expected = self._set_up.expects_anything
        failure = result.failure and replace(result.failure, output=clip(output), expected=expected)
        return replace(result, failure=failure, xfail=self._set_up.xfail, expects_anything=expected)
