"""The hooks that pytest calls in the middle of a trial."""

import threading
from collections.abc import Callable, Generator
from typing import Any

import pytest

from pytest_raceprobe.agent.adapters.threads.following import around_thread_error
from pytest_raceprobe.agent.session import postmortem, state
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.execution import live
from pytest_raceprobe.execution.time_limit import FIRST_LIMIT
from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.ranks import resources
from pytest_raceprobe.plugin.trial.trials import ItemTrials


class TrialHooks:
    """The plugin object that keeps wide fixtures and the debugger out of a trial's time."""

    def __init__(self, current: Callable[[], ItemTrials | None], *, is_nested: bool) -> None:
        """With `is_nested`, this whole pytest is part of another's trial."""
        self._current, self._is_nested = current, is_nested

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        trial, trials = live.current, self._current()
        if trial is None or fixturedef.scope == "function":
            value = yield
            if trials and internals.is_tmp_path(fixturedef):
                trials.traces.folder = value
            return value
        if trials is not None and trials.recorder is not None and trials.is_in_copy:
            # Nobody would tear it down, and pytest's own process may have it up already.
            trials.recorder.lacked_fixture = fixturedef.argname
            pytest.skip("the trial runs again, once this fixture is up in pytest's own process")
        trial.has_set_up_wider_fixture = True
        with trial.suspended(at_most=max(FIRST_LIMIT, trial.allowed)):
            try:
                return (yield)
            except BaseException:
                if trials is not None and trials.recorder is not None:
                    trials.recorder.wide_fixture_failed = True
                raise

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        if state.probe is not None:
            # pytest 8 has just replaced the hook.
            state.probe.patches.wrap(threading, "excepthook", around_thread_error)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        error = call.excinfo.value if call.excinfo else None
        if isinstance(error, UsageError):
            refusal = pytest.CallInfo.from_call(lambda: resources.refuse(str(error)), call.when)
            call.excinfo = refusal.excinfo
        elif self._is_nested and isinstance(error, Exception | pytest.fail.Exception):
            postmortem.record_error(error, "process")

    def pytest_enter_pdb(self) -> None:
        if live.current is not None:
            live.current.stop_clock()
