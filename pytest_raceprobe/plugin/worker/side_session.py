"""Carries out an assignment: runs its tests in a process apart, and then ends that process.

The user's session is still open meanwhile. So this one reports to no plugin and never finishes: no
`pytest_sessionfinish`, `pytest_unconfigure` or clean-up of the session is run a second time.
"""

import atexit
import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Generator
from pathlib import Path
from typing import NoReturn

import pytest

from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.select import collection
from pytest_raceprobe.plugin.worker import file_guard, file_journal
from pytest_raceprobe.plugin.worker.assignment import Assignment, Phase
from pytest_raceprobe.processes import by_id, forking, shutdown
from pytest_raceprobe.processes.own_psutil import psutil


class SideSession:
    """The plugin that takes the place of pytest's loop over the tests."""

    def __init__(
        self, config: pytest.Config, assignment: Assignment, close: Callable[[], None]
    ) -> None:
        self._assignment, self._close = assignment, close
        self._guard = file_guard.of(assignment.folder)
        internals.forget_last_failures(config)
        stop_coverage()
        tests = collection.of(config)
        tests.only, tests.run_first = assignment.nodeid, assignment.earlier
        tests.vouched_for = assignment.selected
        files = [config.rootpath / test.partition("::")[0] for test in assignment.earlier]
        present = [os.path.abspath(file) for file in files if file.is_file()]
        # A token may come from anybody's report, so it names no file outside the project.
        inside = [file for file in present if Path(file).is_relative_to(config.rootpath)]
        config.args[:] = dict.fromkeys([*inside, assignment.file])

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            print(report.longreprtext, file=sys.stderr)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> NoReturn:
        config, assignment = session.config, self._assignment
        absent = collection.of(config).absent(config.rootpath)
        assignment.tell_absent(absent)
        if absent.deselected or not session.items or _has_collection_errors(session):
            self._leave(pytest.ExitCode.INTERRUPTED)
        self._guard.take_down()
        internals.begin_apart(config, Path(assignment.folder, "tmp"))
        if assignment.restores_files:
            file_journal.Journal(assignment.folder, str(config.rootpath))
        atexit._clear()  # what the session registered is for its own end
        shutdown.install()
        status = pytest.ExitCode.OK
        try:
            self._run_tests(session)
        except (KeyboardInterrupt, pytest.exit.Exception):
            status = pytest.ExitCode.INTERRUPTED
        except BaseException:
            status = pytest.ExitCode.INTERNAL_ERROR
            traceback.print_exc()
        try:
            # The session has shown the errors of these fixtures already.
            internals.tear_down_to(session.items[-1], None)
            assignment.enter(Phase.DONE)
            atexit._run_exitfuncs()
        finally:
            self._leave(status)

    def _run_tests(self, session: pytest.Session) -> None:
        self._assignment.enter(Phase.FIXTURES)
        for item, following in zip(session.items, [*session.items[1:], None], strict=True):
            self._assignment.stop_if_asked()
            self._assignment.tell_running(item.nodeid if following else "")
            session.config.hook.pytest_runtest_protocol(item=item, nextitem=following)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self) -> Generator[None, object, object]:
        __tracebackhide__ = True
        self._assignment.enter(Phase.BODY)
        try:
            return (yield)
        finally:
            self._assignment.enter(Phase.FIXTURES)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, object, object]:
        """Many reporters write from this hook, which can't be left out as the others are."""
        with self._guard.up():
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, exitstatus: int) -> Generator[None, object, object]:
        """It comes here, or to `pytest_unconfigure`, only after an error before the first test."""
        if (error := sys.exception()) is not None:
            print(error, file=sys.stderr)
        self._leave(exitstatus)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_unconfigure(self) -> None:
        self._leave(pytest.ExitCode.INTERNAL_ERROR)

    def _leave(self, status: int) -> NoReturn:
        try:
            self._guard.take_down()
            self._close()
            by_id.kill([one for one in psutil.Process().children() if not by_id.is_helper(one)])
            forking.flush()
        finally:
            os._exit(status)


def _has_collection_errors(session: pytest.Session) -> bool:
    return bool(session.testsfailed) and not session.config.option.continue_on_collection_errors


def stop_coverage() -> None:
    """Have neither this process nor its children add to the run's coverage data."""
    for name in [*os.environ]:
        if name.startswith(("COV_CORE_", "COVERAGE_PROCESS_")):
            del os.environ[name]
    coverage = getattr(sys.modules.get("coverage"), "Coverage", None)
    if coverage is not None and (measuring := coverage.current()) is not None:
        with contextlib.suppress(Exception):
            measuring.stop()
