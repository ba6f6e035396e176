"""How long a trial may run, and whether one that overran is stuck or only slow."""

import contextlib
import math
import threading
from collections.abc import Collection, Iterator
from typing import NamedTuple

from pytest_raceprobe.processes.own_psutil import psutil
from pytest_raceprobe.processes.waits import LONGEST_TRIAL
from pytest_raceprobe.system import kernel
from pytest_raceprobe.system.clock import now
from pytest_raceprobe.system.unpatched import os, thread, time

FIRST_LIMIT = LONGEST_TRIAL
_LEAST_LEARNED = 5.0
_LEAST_FIRST_POLLING = 10.0
_TIMES_SLOWEST = 10
_LEAST_PATIENCE = 30.0
_SAMPLES, _SAMPLE_SECONDS = 5, 0.04
# Over all the samples. Threads that only poll use less.
_BUSY_CPU_SECONDS = 0.035
# The threads that serve a process group, ours among them, poll more often than this.
_GROUP_POLL_SECONDS = 0.25


class TimeLimit:
    """A limit that was given, or else is learned from the trials that passed."""

    def __init__(self, fixed: float | None) -> None:
        self.fixed = fixed
        self._slowest: float | None = None
        self.test_ends = math.inf  # when the test's duration or the run's budget is over
        self.known_hangs: dict[str, bool] = {}  # by id, with whether the CPU was busy in each

    def learn(self, seconds: float) -> None:
        self._slowest = max(seconds, self._slowest or 0.0)

    @property
    def has_learned(self) -> bool:
        return self._slowest is not None

    @property
    def learned(self) -> float:
        if self._slowest is None:
            return FIRST_LIMIT
        return max(_LEAST_LEARNED, _TIMES_SLOWEST * self._slowest)

    @property
    def seconds(self) -> float:
        return self.learned if self.fixed is None else self.fixed

    def for_polling(self, began: float) -> float:
        """How long a trial that began then may go on, if all that it does is to poll."""
        least = _LEAST_FIRST_POLLING if self._slowest is None else self.seconds
        return math.inf if self.fixed is not None else max(least, self.test_ends - began)

    def for_work(self, began: float) -> float:
        """How long a trial that is at work may go on before it's abandoned, with no verdict."""
        if self.fixed is not None or self._slowest is None:
            return math.inf
        return max(0.0, self.test_ends - began) + max(_LEAST_LEARNED, self._slowest)

    def patience(self, *, traced: bool) -> float:
        """How long a trial that shows signs of life may run. Tracing isn't the test's doing."""
        if self.fixed is not None:
            return self.fixed * (3 if traced else 1)
        return FIRST_LIMIT if self._slowest is None else max(_LEAST_PATIENCE, 3 * self.seconds)


class Life(NamedTuple):
    """The signs that a trial isn't stuck."""

    is_busy: bool  # using the CPU, waiting for its turn on it, or waiting for a disk
    will_wake: bool
    sleeps_until: float  # the end of the longest timed wait, but for those of older threads


def signs_of_life(
    running: Collection[psutil.Process],
    with_group: Collection[int],
    older: Collection[int | None],
    ours: Collection[int],
    horizon: float,
) -> Life:
    """A wait that ends after `horizon` is as good as endless.

    `with_group` are the pids that have a process group. `older` are the ids of threads older than
    the trial, and `ours` those of threads that only poll on our behalf.
    """
    cpu, runnable, will_wake, sleeps_until = [], 0, False, 0.0
    for _ in range(_SAMPLES):
        time.sleep(_SAMPLE_SECONDS)
        cpu.append(_cpu_seconds(running))
        states = [state for one in running for state in _threads(one.pid, one.pid in with_group)]
        runnable += any(state.is_running for state in states)
        waking = [state for state in states if state.wakes_at < horizon and state.tid not in ours]
        will_wake |= bool(waking)
        sleeps_until = max(
            [sleeps_until, *(one.wakes_at for one in waking if one.tid not in older)]
        )
    is_busy = cpu[-1] - cpu[0] > _BUSY_CPU_SECONDS or runnable > _SAMPLES / 2
    # Where the system doesn't tell, any wait may be a timed one.
    return Life(is_busy, will_wake or not kernel.thread_ids(os.getpid()), sleeps_until)


def _cpu_seconds(running: Collection[psutil.Process]) -> float:
    seconds = -time.thread_time() if any(one.pid == os.getpid() for one in running) else 0.0
    for process in running:
        with contextlib.suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:2])
    return seconds


def _threads(pid: int, has_group: bool) -> Iterator[kernel.ThreadState]:
    """Without the threads of native libraries where they can be told, since many poll for ever."""
    in_python = {one.native_id for one in threading.enumerate()} if pid == os.getpid() else None
    for state in kernel.threads(pid):
        if in_python is not None:
            counts = state.tid in in_python or state.tid == pid
        else:
            is_long_sleep = state.is_sleep and state.wakes_at > now() + _GROUP_POLL_SECONDS
            counts = not has_group or state.tid == pid or is_long_sleep
        if (counts or state.is_running) and state.tid != thread.get_native_id():
            yield state
