"""A thread that notices a hung trial, takes its stacks, and gets the main thread out of it."""

import _thread
import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import psutil

from pytest_raceprobe.agent.shared_state import ALARM, STOPPED_UNTIL, now
from pytest_raceprobe.diagnose.stacks import ThreadStack
from pytest_raceprobe.diagnose.symptom import Diagnostician, Hang
from pytest_raceprobe.execution import processes
from pytest_raceprobe.execution.janitor import INTERRUPT_SIGNAL
from pytest_raceprobe.execution.limit import TimeLimit, is_working, will_wake
from pytest_raceprobe.execution.live import Trial, is_stopped
from pytest_raceprobe.execution.native import add_native_frames

_TICK_SECONDS = 0.1
_ALARM_MARGIN = 2.0
_DIAGNOSIS_SECONDS = 60.0
_SECONDS_BETWEEN_INTERRUPTS = 1.0
_INTERRUPTS_BEFORE_FORCE, _MOST_INTERRUPTS = 3, 6
_TEARDOWN_SECONDS = 3.0
_MOST_NOTES = 4
_sleep = time.sleep  # bound now, since tests mock it


def raise_in_thread(ident: int, exception: type[BaseException]) -> None:
    """Takes effect when that thread next runs Python."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(exception))


class Watchdog:
    def __init__(
        self,
        limit: TimeLimit,
        diagnostician: Diagnostician,
        interrupt: type[BaseException],
        on_wedged: Callable[[Trial], None],
    ) -> None:
        self._limit, self._diagnostician = limit, diagnostician
        self._interrupt, self._on_wedged = interrupt, on_wedged
        self._trial: Trial | None = None
        self._known_hangs: dict[str, bool] = {}  # and whether the CPU was busy in it
        self._verdict = _thread.allocate_lock()
        self._stop = _thread.allocate_lock()
        self._running = _thread.allocate_lock()
        self._main = _thread.get_ident()
        self._signals = threading.current_thread() is threading.main_thread()
        self._interrupts = 0
        self._last_interrupt = 0.0
        self._earlier_trace, self._has_traced = sys.gettrace(), False

    def start(self) -> None:
        if self._signals:
            self._earlier_handler = signal.signal(INTERRUPT_SIGNAL, self._on_interrupt)
        self._stop.acquire()
        self._running.acquire()
        # Not a threading.Thread, which a test that counts or joins all threads would see.
        _thread.start_new_thread(self._run, ())

    def stop(self) -> None:
        self._stop.release()
        self._running.acquire(timeout=_DIAGNOSIS_SECONDS)
        if self._signals:
            signal.signal(INTERRUPT_SIGNAL, self._earlier_handler)

    def watch(self, trial: Trial) -> None:
        trial.allowed = self._limit.seconds
        trial.longest = self._limit.patience(traced=trial.probe.tracer is not None)
        self._interrupts = 0
        self._set_alarm(trial, trial.longest)
        self._trial = trial

    def release(self, trial: Trial) -> None:
        """After this, `trial.hang` is final."""
        trial.interruptible = False
        trial.phase_began = now()
        with self._verdict:
            self._trial = None
        if self._has_traced:
            self._has_traced = False
            sys.settrace(self._earlier_trace)

    def _set_alarm(self, trial: Trial, seconds: float) -> None:
        if self._signals:
            trial.shared.times[ALARM] = now() + max(0.0, seconds) + _ALARM_MARGIN

    def _run(self) -> None:
        try:
            wait = _TICK_SECONDS
            while not self._stop.acquire(timeout=wait):
                with self._verdict:
                    wait = _TICK_SECONDS if self._trial is None else self._tick(self._trial)
        finally:
            self._running.release()

    def _tick(self, trial: Trial) -> float:
        if trial.shared.times[STOPPED_UNTIL] > now():
            self._set_alarm(trial, trial.longest)
            trial.phase_began = now()
            return _TICK_SECONDS
        elapsed = trial.elapsed()
        if trial.hang is None and elapsed < trial.allowed:
            self._set_alarm(trial, trial.longest - elapsed)
            return min(_TICK_SECONDS, trial.allowed - elapsed + 0.001)
        self._set_alarm(trial, _DIAGNOSIS_SECONDS)
        if trial.hang is None:
            trial.hang = self._examine(trial, elapsed)
        if trial.hang is not None:
            self._unstick(trial)
        self._set_alarm(trial, max(trial.longest - elapsed, _TEARDOWN_SECONDS))
        return _TICK_SECONDS

    def _examine(self, trial: Trial, elapsed: float) -> Hang | None:
        began = now()
        running = trial.workspace.running(trial.epoch)
        stopped = [process.pid for process in running if is_stopped(process)]
        is_patient = elapsed < trial.longest and not stopped
        is_learned = self._limit.fixed is None
        watched = {*running, psutil.Process()} if trial.hosts_test else running
        busy = (is_patient or is_learned) and is_working(watched)
        stacks: list[ThreadStack] = []
        evidence = trial.evidence()
        # Walking the stack of a running thread can crash its process, so not without cause.
        if not (is_patient and busy) or any(self._known_hangs.values()):
            stacks = trial.snapshot()
        identity = self._diagnostician.identify_hang(stacks)
        locator = self._diagnostician.locator
        is_alive = busy or (is_learned and will_wake(stacks, locator, trial.longest))
        if is_patient and is_alive and not (stacks and identity in self._known_hangs):
            trial.allowed = min(trial.longest, elapsed + self._limit.seconds)
            return None
        if identity not in self._known_hangs:
            stacks = add_native_frames(stacks)
        if is_learned and not stopped and trial.phase_began > began:
            trial.allowed = elapsed + self._limit.seconds  # it moved on as we looked
            return None
        self._known_hangs[identity] = busy
        names = evidence.processes
        notes = [f"{names[pid].name} was stopped (SIGSTOP)" for pid in stopped if pid in names]
        accounted = {*evidence.ended, *(one.pid for one in running)}
        accounted.update(incident.pid for incident in evidence.incidents)
        notes += [
            f"{process.name} had gone without a trace, as when it's killed"
            for pid, process in names.items()
            if pid not in accounted and pid != os.getpid()
        ][:_MOST_NOTES]
        return Hang(trial.allowed, stacks, notes, evidence.incidents)

    def _unstick(self, trial: Trial) -> None:
        if trial.phase_began > self._last_interrupt and self._interrupts:
            # It got out, and its teardown deserves time of its own.
            if now() < trial.phase_began + max(_TEARDOWN_SECONDS, self._limit.seconds):
                return
            self._interrupts = 0
        elif self._interrupts and now() < self._last_interrupt + _SECONDS_BETWEEN_INTERRUPTS:
            return
        if self._interrupts == _MOST_INTERRUPTS:
            self._on_wedged(trial)
        self._interrupts += 1
        self._last_interrupt = now()
        # The wait for ranks ends as they do, and an exception could cut its clean-up short.
        gets_out = self._interrupts == 1 and trial.waits_for_ranks
        processes.kill(trial.workspace.running(trial.epoch))
        if gets_out:
            return
        # Late on, in case the test has blocked the signal or taken it over.
        if self._signals and self._interrupts != _MOST_INTERRUPTS - 1:
            with contextlib.suppress(OSError):
                signal.pthread_kill(self._main, INTERRUPT_SIGNAL)
        elif trial.interruptible:
            raise_in_thread(self._main, self._interrupt)

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        trial = self._trial
        if trial is None or not trial.interruptible:
            return
        if trial.hang is None:
            # From the janitor: native code held the GIL, and the watchdog needs it to look.
            deadline = now() + _TEARDOWN_SECONDS
            while trial.hang is None and now() < deadline:
                _sleep(_TICK_SECONDS)
        elif trial.phase_began > self._last_interrupt:
            return  # killing its children was enough
        if trial.hang is not None:
            if self._interrupts >= _INTERRUPTS_BEFORE_FORCE:
                self._raise_again_where_caught(trial, frame)
            raise self._interrupt("the trial ran out of time")

    def _raise_again_where_caught(self, trial: Trial, frame: FrameType | None) -> None:
        """For a retry loop with a bare `except`, which only an exception in its handler leaves."""

        def raise_again(_: FrameType, event: str, argument: object) -> Any:
            if event == "line" and trial.interruptible:
                raise self._interrupt("the trial ran out of time")
            return raise_again

        while frame is not None and "/pluggy/" not in frame.f_code.co_filename:
            if self._diagnostician.locator.is_own(frame.f_code.co_filename):
                frame.f_trace = raise_again
                self._has_traced = True
                sys.settrace(lambda *_: None)
                return
            frame = frame.f_back
