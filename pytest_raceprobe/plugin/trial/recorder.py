"""Stands between one trial's item and pytest's hooks: keeps its reports out of the run's."""

import contextlib
import inspect
import math
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import Any, NoReturn

import pytest

from pytest_raceprobe.agent.adapters import expired_waits
from pytest_raceprobe.agent.session import postmortem
from pytest_raceprobe.diagnose.evidence import Incident
from pytest_raceprobe.diagnose.outcome import Result
from pytest_raceprobe.diagnose.symptom import Failure
from pytest_raceprobe.execution.live import Trial
from pytest_raceprobe.execution.time_limit import FIRST_LIMIT
from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.ranks.resources import Refusal
from pytest_raceprobe.ranks.results import RankFailure
from pytest_raceprobe.system.clock import now, trace_time
from pytest_raceprobe.system.unpatched import os as real_os

_OUTPUT_LIMIT = 12_000
_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class TrialTimeout(pytest.fail.Exception):  # type: ignore[name-defined,misc]
    """No `except Exception` catches it, yet pytest goes on to the next finalizer after it."""


class PhaseRecorder:
    """The hooks of one trial's item, and what they have told of it."""

    def __init__(
        self, hooks: Any, trial: Trial, may_debug: Callable[[], bool], *, times_fixtures: bool
    ) -> None:
        self._hooks, self._trial, self._may_debug = hooks, trial, may_debug
        self._times_fixtures = times_fixtures
        self.wants_traceback = trial.is_counted
        self._is_in_phase = False
        self._pid = real_os.getpid()
        expired_waits.forget()
        self._failure: Failure | None = None
        self._result = Result()
        self._errors: list[BaseException] = []
        self.wide_fixture_failed = False
        self.lacked_fixture: str | None = None  # a wider one that a copy mustn't set up
        self.last_report: pytest.TestReport | None = None
        self.ending: pytest.TestReport | None = None  # the skip or error that ends the trials

    def __getattr__(self, name: str) -> Any:
        return getattr(self._hooks, name)

    def _phase(self, hook: Callable[..., Any], arguments: dict[str, Any]) -> None:
        __tracebackhide__ = True
        self._trial.phase_began = now()
        self._trial.interruptible = self._is_in_phase = True
        try:
            hook(**arguments)
        finally:
            self._trial.interruptible = self._is_in_phase = False

    def _fixture_phase(self, hook: Callable[..., Any], arguments: dict[str, Any]) -> None:
        __tracebackhide__ = True
        is_timed = self._times_fixtures or self._trial.hang is not None
        with contextlib.nullcontext() if is_timed else self._trial.clock_stopped(FIRST_LIMIT):
            self._phase(hook, arguments)

    def pytest_runtest_setup(self, **arguments: Any) -> None:
        __tracebackhide__ = True
        self._fixture_phase(self._hooks.pytest_runtest_setup, arguments)

    def pytest_runtest_call(self, **arguments: Any) -> None:
        __tracebackhide__ = True
        expired_waits.watch(self._trial.probe.patches)
        self._phase(self._hooks.pytest_runtest_call, arguments)

    def pytest_runtest_teardown(self, **arguments: Any) -> None:
        __tracebackhide__ = True
        self._fixture_phase(self._hooks.pytest_runtest_teardown, arguments)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Only subtests come here."""
        failure = self._failure
        if failure is not None and report.longrepr and failure.incident.text == _text(report):
            text = f"{report.head_line}\n{failure.incident.text}"
            self._failure = replace(failure, incident=replace(failure.incident, text=text))

    def pytest_exception_interact(self, node: Any, call: Any, report: Any) -> None:
        if self._result.error is None and self._may_debug():
            is_debugged = node.config.getoption("usepdb", False)
            with self._trial.suspended(at_most=math.inf if is_debugged else FIRST_LIMIT):
                self._hooks.pytest_exception_interact(node=node, call=call, report=report)

    def pytest_runtest_makereport(self, item: Any, call: Any) -> pytest.TestReport:
        when, error = trace_time(), call.excinfo and call.excinfo.value
        if real_os.getpid() != self._pid:
            _end_fork(error)
        stuck = self._trial.stuck_actors() if self._has_given_up(error) else []
        # Formatting a traceback is slow, and no part of the trial.
        with self._trial.clock_stopped(60) if call.excinfo else contextlib.nullcontext():
            report: pytest.TestReport = self._hooks.pytest_runtest_makereport(item=item, call=call)
            if _lacks_traceback(item, report):
                report.longrepr = internals.short_traceback(item, call.excinfo)
        if not self._is_in_phase:
            self.last_report = report
        if not report.passed:
            # A hook may have put another exception in its place, as ours does for a UsageError.
            self._record(item, call.excinfo and call.excinfo.value, report, when)
        if stuck and self._failure is not None:
            self._failure = replace(self._failure, stuck=stuck)
        return report

    def _has_given_up(self, error: BaseException | None) -> bool:
        is_first = self._failure is None and self._trial.hang is None
        return is_first and error is not None and expired_waits.explains(error)

    def _record(
        self, item: Any, error: BaseException | None, report: pytest.TestReport, when: float
    ) -> None:
        is_xfail = hasattr(report, "wasxfail")
        if isinstance(error, KeyboardInterrupt):  # under --pdb, pytest takes it for a failure
            self.interrupt(error)
        elif report.skipped and (not is_xfail or isinstance(error, pytest.xfail.Exception)):
            if not self._is_in_phase:  # a skipped subtest skips nothing else
                self._end(report, error)
        elif isinstance(error, Refusal):
            self._result, self.ending = replace(self._result, error=str(error)), report
        elif (
            isinstance(error, pytest.FixtureLookupError)
            or self.wide_fixture_failed
            or internals.is_from_wide_setup(error, item)
        ):
            self._end_without_fixtures(report, error)
        elif error is None and report.longreprtext.startswith("[XPASS(strict)]"):
            return
        elif self._failure is None:
            self._failure = _failure(error, report, when, expected=is_xfail)
            self._errors += [error] if error else []

    def _end(self, report: pytest.TestReport, error: BaseException | None) -> None:
        self.ending = report
        if hasattr(report, "wasxfail"):
            self._result = replace(self._result, gave_up=report.wasxfail.removeprefix("reason: "))
        else:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else str(error)
            self._result = replace(self._result, skipped=reason.removeprefix("Skipped: "))

    def _end_without_fixtures(self, report: pytest.TestReport, error: BaseException | None) -> None:
        if hasattr(report, "wasxfail"):
            self._end(report, error)
        else:
            text = f"its fixtures couldn't be set up, so no trial ran\n\n{report.longreprtext}"
            self._result, self.ending = replace(self._result, error=text), report

    def interrupt(self, error: BaseException) -> None:
        self._result = replace(self._result, interrupt=error)

    def release_frames(self) -> None:
        """Let a failed test's variables go now, as they do when it passes. pytest keeps its last
        exception, and the collector would later finalize them in any order: a DataLoader's iterator
        after its queues, so that it waits in vain for each worker."""
        if not self._errors:
            return
        self._trial.interruptible = True  # a finalizer may hang too
        try:
            for name in ("last_type", "last_value", "last_traceback", "last_exc"):
                vars(sys).pop(name, None)
            while self._errors:
                for frame, _ in traceback.walk_tb(self._errors.pop().__traceback__):
                    _clear(frame)
        except TrialTimeout:
            pass
        finally:
            self._trial.interruptible = False

    def result(self, item: pytest.Item) -> Result:
        failure = self._failure
        xfail, expects_anything = internals.xfail_of(item, has_failed=failure is not None)
        if failure is not None:
            sections = self.last_report.sections if self.last_report else []
            sections = [one for one in sections if shows_capture(item.config, one[0])]
            output = "\n".join(f"--- {title} ---\n{text.rstrip()}" for title, text in sections)
            failure = replace(
                failure,
                output=postmortem.clip(output, _OUTPUT_LIMIT),
                expected=failure.expected or expects_anything,
            )
        if failure is None and xfail is None:
            return self._result
        return replace(
            self._result, failure=failure, xfail=xfail, expects_anything=expects_anything
        )


def _clear(frame: FrameType) -> None:
    """Only a plain function's. To clear a generator's frame is to close that."""
    flags = frame.f_code.co_flags
    if flags & inspect.CO_OPTIMIZED and not flags & _SUSPENDABLE:
        with contextlib.suppress(RuntimeError):  # it's still running
            frame.clear()
            if sys.version_info < (3, 13):
                frame.f_locals.clear()  # a copy, which formatting the traceback has made


def _end_fork(error: BaseException | None) -> NoReturn:
    """A child that the test forked has come back to pytest, and would go on to run trials."""
    status = int(error is not None)
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        status = error.code or 0
    elif error is not None:
        postmortem.record_error(error, "process")
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(status)


def shows_capture(config: pytest.Config, title: str) -> bool:
    """Whether --show-capture lets pytest print the section of output that has this title."""
    shown = config.getoption("showcapture", "all")
    return shown == "all" or (shown != "no" and shown in title)


def _lacks_traceback(item: pytest.Item, report: pytest.TestReport) -> bool:
    """These styles quieten the terminal, but a finding in a report file still needs one."""
    is_formatted = hasattr(report.longrepr, "reprtraceback")
    return is_formatted and item.config.getoption("tbstyle", "auto") in ("no", "line")


def _text(report: pytest.TestReport) -> str:
    return postmortem.clip(report.longreprtext, 40_000)


def _failure(
    error: BaseException | None, report: pytest.TestReport, when: float, *, expected: bool
) -> Failure:
    text = _text(report) if report.when == "call" else f"in {report.when}:\n{_text(report)}"
    if error is None:  # another plugin failed the report
        return Failure(Incident("test", "main", "Failed", text=text, time=when), expected=expected)
    while isinstance(error, BaseExceptionGroup):  # such as Hypothesis' FlakyFailure
        error = error.exceptions[0]
    name, message = type(error).__name__, postmortem.error_message(error)
    incident = Incident("test", "main", name, message, postmortem.error_frames(error), text, when)
    if isinstance(error, RankFailure):
        incident = replace(incident, text=str(error))
        return Failure(incident, "", expected, error._pids, error._deaths)
    return Failure(incident, expected=expected)
