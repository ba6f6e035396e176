"""Ends a run that a stuck thread would otherwise hold up for ever, with its results written."""

import _thread
import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

import pytest

from pytest_raceprobe.execution.in_process import stuck_threads
from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.compat.xdist import is_worker

_WIND_UP_SECONDS = 15.0


def _exit_now(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(status)


def _exit_later(status: int) -> None:
    time.sleep(_WIND_UP_SECONDS)
    _exit_now(status)


def end_from_another_thread(
    session: pytest.Session, deliver: Callable[[], None], close: Callable[[], None]
) -> NoReturn:
    """The main thread is stuck in a trial, so this one does what pytest would have done."""
    failed = pytest.ExitCode.TESTS_FAILED
    _thread.start_new_thread(_exit_later, (failed,))
    try:
        if capture := session.config.pluginmanager.getplugin("capturemanager"):
            capture.suspend_global_capture(in_=True)
        deliver()
        with internals.fixtures_set_aside(session):
            # A worker that says it has finished isn't replaced, and its other tests would be lost.
            if not is_worker(session.config):
                session.exitstatus = failed
                session.config.hook.pytest_sessionfinish(session=session, exitstatus=failed)
            sys.stdout.flush()
        close()
    finally:
        _exit_now(failed)


def exit_past_stuck_threads(session: pytest.Session) -> None:
    """The interpreter would wait at its exit for the threads of a trial that deadlocked."""

    def stuck() -> bool:
        return any(thread.is_alive() and not thread.daemon for thread in stuck_threads)

    def leave() -> None:
        if stuck():
            atexit._run_exitfuncs()
            _exit_now(session.exitstatus)

    if stuck():
        threading._register_atexit(leave)  # type: ignore[attr-defined]
