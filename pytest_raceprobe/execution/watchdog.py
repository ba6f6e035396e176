"""Examines a trial that has overrun, takes its stacks, and gets the main thread out of it.

Say that the test joins a child that never ends, under a limit of 5 s:

1. The janitor keeps the time. After 5 s it signals pytest, whose handler starts a thread here. So
   a test that stays within its limit never meets one.
2. That thread looks for signs of life. If there are any, the trial gets more time.
3. There are none, so it has every process write its stacks, and that is the hang's evidence.
4. It kills the trial's processes, and has the handler raise an exception in the main thread.
5. If the test catches that, it's raised again each second. After six, the run ends.
"""

import contextlib
import ctypes
import signal
import sys
from _signal import pthread_sigmask  # type: ignore[import-not-found]
from collections.abc import Callable
from types import FrameType
from typing import Any

from pytest_raceprobe.agent.session.shared_state import STOPPED_UNTIL
from pytest_raceprobe.diagnose.stacks import ThreadStack
from pytest_raceprobe.diagnose.symptom import Diagnostician, Hang
from pytest_raceprobe.execution.live import Trial, is_stopped, older_threads
from pytest_raceprobe.execution.native_frames import add_native_frames
from pytest_raceprobe.execution.task_stacks import raise_in_test
from pytest_raceprobe.execution.time_limit import FIRST_LIMIT, Life, TimeLimit, signs_of_life
from pytest_raceprobe.processes import by_id, handlers
from pytest_raceprobe.processes.alarm import INTERRUPT_SIGNAL, limit_clock
from pytest_raceprobe.processes.own_psutil import psutil
from pytest_raceprobe.system.clock import now
from pytest_raceprobe.system.unpatched import os, thread, time

_TICK_SECONDS = 0.1
_POLL_SECONDS = 0.002
# The janitor rings again after this long without a tick, as when native code holds the GIL.
_SNOOZE_SECONDS = 2.0
_DIAGNOSIS_SECONDS = 60.0
_SECONDS_BETWEEN_INTERRUPTS = 1.0
_INTERRUPTS_BEFORE_FORCE, _MOST_INTERRUPTS = 3, 6
_TEARDOWN_SECONDS = 3.0
_MOST_NOTES = 4
# So many traced lines take a tenth of a second or more.
_HEAVY_TRACING_EVENTS = 20_000


class _Taken(BaseException):
    """Raised in this very thread, and caught at once."""


def raise_in_thread(ident: int, exception: type[BaseException]) -> None:
    """Raise an exception in a thread, when that next runs Python."""
    send = ctypes.pythonapi.PyThreadState_SetAsyncExc
    send(ctypes.c_ulong(ident), ctypes.py_object(exception))
    if sys.version_info < (3, 12):
        # Python 3.11 has one flag for all threads, and each traced call spins while it's up. Taking
        # an exception lowers it. The other thread raises it again for itself, if it ever wakes.
        with contextlib.suppress(_Taken):
            send(ctypes.c_ulong(thread.get_ident()), ctypes.py_object(_Taken))
            thread.get_ident()


class Watchdog:
    """Watches the trials of one test, one at a time."""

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
        self._untraced: Trial | None = None
        self._has_thread = False
        self._wake = thread.allocate_lock()
        self._main = thread.get_ident()
        # No signal reaches a pytest that runs in another thread, so there ours runs all along.
        self._signals = handlers.is_main_thread()
        self._interrupts = 0
        self._last_interrupt = 0.0
        self._earlier_trace, self._has_traced = sys.gettrace(), False

    def watch(self, trial: Trial) -> None:
        trial.allowed = self._limit.seconds
        trial.longest = self._limit.patience(traced=trial.probe.provoker is not None)
        self._interrupts = 0
        self._trial = trial
        trial.workspace.on_alarm = self._on_alarm
        self._set_alarm(trial)
        if not self._signals:
            self._start_thread(trial)

    def release(self, trial: Trial) -> None:
        """After this, `trial.hang` is final."""
        trial.interruptible = False
        trial.phase_began = now()
        self._trial = trial.workspace.on_alarm = None
        if self._has_thread:
            self._wake.release()
            deadline = now() + _DIAGNOSIS_SECONDS
            while self._has_thread and now() < deadline:
                time.sleep(_POLL_SECONDS)
        trial.workspace.alarm.clear()
        if self._has_traced:
            self._has_traced = False
            sys.settrace(self._earlier_trace)

    def _set_alarm(self, trial: Trial) -> None:
        if self._signals:
            due, last = trial.began + trial.allowed, trial.began + trial.longest
            trial.workspace.alarm.set(due, last, waits_for_sleep=self._limit.fixed is None)

    def _snooze(self, trial: Trial, seconds: float = _SNOOZE_SECONDS) -> None:
        if self._signals:
            last = trial.began + trial.longest if trial.hang is None else 0.0
            trial.workspace.alarm.set(limit_clock(trial.shared) + seconds, last)

    def _start_thread(self, trial: Trial) -> None:
        self._has_thread = True
        self._wake.acquire(blocking=False)
        # It inherits the mask, and so takes no signal that was meant for the test.
        earlier = pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            thread.start_new_thread(self._run, (trial,))
        except RuntimeError:
            self._has_thread = False  # the test has used up the threads
        finally:
            pthread_sigmask(signal.SIG_SETMASK, earlier)

    def _run(self, trial: Trial) -> None:
        trial.probe.outsiders.add(thread.get_ident())
        try:
            while self._trial is trial and (self._tick(trial) or not self._signals):
                self._wake.acquire(timeout=_TICK_SECONDS)
            self._set_alarm(trial)
        finally:
            self._has_thread = False

    def _tick(self, trial: Trial) -> bool:
        """Returns whether there's more to do."""
        self._snooze(trial)
        if trial.shared.times[STOPPED_UNTIL] > now():
            trial.phase_began = now()
            return trial.hang is not None
        if trial.hang is None and (elapsed := trial.elapsed()) >= trial.allowed:
            try:
                trial.hang = self._examine(trial, elapsed)
            # The test may have used up the descriptors, or mocked something that we call.
            except Exception as error:
                trial.allowed = trial.longest
                if elapsed >= trial.longest:
                    trial.hang = Hang(elapsed, trial.own_stacks(), [f"not examined: {error!r}"])
        if trial.hang is not None:
            self._unstick(trial)
        return trial.hang is not None

    def _stop_heavy_tracing(self, trial: Trial) -> bool:
        """Tracing can slow a hot loop a hundredfold, and that is no hang of the test's."""
        provoker, actors = trial.probe.provoker, list(trial.probe.actors.values())
        if provoker is None or self._untraced is trial:
            return False
        if sum(actor.events for actor in actors) < _HEAVY_TRACING_EVENTS:
            return False
        self._untraced = trial
        provoker.tracer.stop()
        return True

    def _examine(self, trial: Trial, elapsed: float) -> Hang | None:
        if elapsed >= trial.longest and self._stop_heavy_tracing(trial):
            trial.allowed = elapsed + self._limit.seconds
            trial.longest = elapsed + self._limit.patience(traced=False)
            return None
        began = now()
        running = trial.workspace.running(trial.epoch)
        stopped = [process.pid for process in running if is_stopped(process)]
        is_patient = elapsed < trial.longest and not stopped
        is_learned = self._limit.fixed is None
        evidence = trial.evidence()
        life = Life(False, False, 0.0)
        if is_patient or is_learned:
            watched = {*running, psutil.Process()} if trial.hosts_test else running
            older = {one.native_id for one in older_threads(trial.probe)}
            ours = {os.getpid()} if trial.waits_for_ranks else set()
            horizon = now() + FIRST_LIMIT - elapsed
            life = signs_of_life(watched, evidence.answered, older, ours, horizon)
        if self._trial is not trial:
            return None  # it was idle only because it had ended
        stacks: list[ThreadStack] = []
        # A signal can cut a wait short, and walking the stack of a running thread can crash its
        # process. So not without cause.
        is_alive = is_patient and (life.is_busy or (is_learned and life.will_wake))
        if not is_alive or life.is_busy in self._known_hangs.values():
            stacks = trial.snapshot()
        identity = self._diagnostician.identify_hang(stacks)
        if is_alive and not (stacks and identity in self._known_hangs):
            if is_learned and elapsed < self._limit.patience(traced=False):
                wakes_after = trial.elapsed() + life.sleeps_until - now()
                trial.longest = max(trial.longest, wakes_after + self._limit.seconds)
            trial.allowed = min(trial.longest, elapsed + self._limit.seconds)
            return None
        if identity not in self._known_hangs:
            stacks = add_native_frames(stacks)
        if is_learned and not stopped and trial.phase_began > began:
            trial.allowed = elapsed + self._limit.seconds  # it moved on as we looked
            return None
        self._known_hangs[identity] = life.is_busy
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
        self._interrupts += 1
        if self._interrupts > _MOST_INTERRUPTS:
            self._on_wedged(trial)
        self._last_interrupt = now()
        # The wait for ranks ends as they do, and an exception could cut its clean-up short.
        gets_out = self._interrupts == 1 and trial.waits_for_ranks
        with contextlib.suppress(OSError):
            running = trial.workspace.running(trial.epoch)
            by_id.kill([one for one in running if one.pid not in trial.workspace.irreplaceable])
        if gets_out:
            return
        # Late on, in case the test has taken the signal over.
        if self._signals and self._interrupts != _MOST_INTERRUPTS - 1:
            with contextlib.suppress(OSError):
                signal.pthread_kill(self._main, INTERRUPT_SIGNAL)
        elif trial.interruptible:
            raise_in_thread(self._main, self._interrupt)

    def _on_alarm(self, frame: FrameType | None) -> None:
        """In a signal handler. `frame` is None in the C handler, which can't raise."""
        __tracebackhide__ = True
        trial = self._trial
        if trial is None:
            return
        was_known = trial.hang is not None
        if not self._has_thread:
            self._start_thread(trial)
        # The code that we interrupted may hold the GIL, which the thread needs.
        deadline = now() + _DIAGNOSIS_SECONDS
        while self._has_thread and now() < deadline:
            self._snooze(trial)
            if trial.hang is not None or trial.elapsed() < trial.longest:
                break
            time.sleep(_POLL_SECONDS)
        if trial.hang is None:
            return
        if frame is None:
            self._lend_the_gil(trial)
        # If it has moved on since the last interrupt, killing its children was enough.
        elif trial.interruptible and not (was_known and trial.phase_began > self._last_interrupt):
            if self._interrupts >= _INTERRUPTS_BEFORE_FORCE:
                self._raise_again_where_caught(trial, frame)
            raise_in_test(self._interrupt("the trial ran out of time"), lambda: trial.interruptible)

    def _lend_the_gil(self, trial: Trial) -> None:
        """For the thread's next step, or for good once it has begun to end the run."""
        time.sleep(_SECONDS_BETWEEN_INTERRUPTS / 2)
        deadline = now() + _DIAGNOSIS_SECONDS
        while self._interrupts > _MOST_INTERRUPTS and now() < deadline:
            self._snooze(trial)
            time.sleep(_TICK_SECONDS)
        self._snooze(trial, 0.0)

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
