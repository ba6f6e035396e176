"""Tells whether a thread that a copy lacks takes part in the test."""

import math
import sys
import threading
from collections.abc import Callable
from typing import Any

from pytest_raceprobe.execution import live
from pytest_raceprobe.system import kernel, source
from pytest_raceprobe.system.clock import now
from pytest_raceprobe.system.unpatched import os, time

# For a thread that a fixture has just started, to come to its first wait.
_SETTLING_SECONDS = 0.05
# One that goes round more often than this can be made to come in the middle of any trial.
_POLLING_SECONDS = 1.0


class OlderThreads:
    """The threads that were running when the snapshot was taken."""

    def __init__(self, is_the_tests: Callable[[object], bool]) -> None:
        """`is_the_tests` tells the threads of imports and of its fixtures from other tests'."""
        self._threads: list[Any] = [
            one
            for one in threading.enumerate()
            if one is not threading.current_thread() and live.may_serve_the_test(one)
        ]
        deadline = now() + _SETTLING_SECONDS
        while self._threads:
            time.sleep(0.001)
            if now() > deadline or not any(map(_is_running, self._threads)):
                break
        # One that another test has left may tick by itself. It counts only if the test wakes it.
        self._cpu = {
            one: _cpu_seconds(one)
            for one in self._threads
            if is_the_tests(one) or _seconds_to_waking(one) == math.inf
        }
        self._pollers = [
            one
            for one in self._threads
            if is_the_tests(one) and _runs_own_code(one)
            if _seconds_to_waking(one) < _POLLING_SECONDS
        ]

    def __bool__(self) -> bool:
        return bool(self._threads)

    def one_at_work(self) -> str | None:
        """After the first trial: name one that has run meanwhile, or that soon would have."""
        worked = (one for one, before in self._cpu.items() if _cpu_seconds(one) != before)
        return next(map(live.shown_name, (*worked, *self._pollers)), None)


def _cpu_seconds(thread: Any) -> float:
    return kernel.cpu_seconds(os.getpid(), thread.native_id)


def _is_running(thread: Any) -> bool:
    state = kernel.thread(os.getpid(), thread.native_id)
    return state is not None and state.is_running


def _seconds_to_waking(thread: Any) -> float:
    state = kernel.thread(os.getpid(), thread.native_id)
    return 0.0 if state is None or state.is_running else state.wakes_at - now()


def _runs_own_code(thread: Any) -> bool:
    frames = source.stack_frames(sys._current_frames().get(thread.ident))
    return any(source.is_by_user(file) for file, _, _ in frames)
