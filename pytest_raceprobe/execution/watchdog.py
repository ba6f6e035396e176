"""Examines a trial that has overrun, takes its stacks, and gets the main thread out of it.

Say that the test joins a child that never ends, under a limit of 5 s:

1. The janitor keeps the time. After 5 s it signals pytest, whose handler starts a thread here. So
   a test that stays within its limit never meets one.
2. That thread looks for signs of life. If there are any, the trial gets more time.
3. There are none, so it has every process write its stacks, and that is the hang's evidence.
4. It kills the trial's processes, and has the handler raise an exception in the main thread.
5. If the test catches that, it's raised again each second. After six, the process ends.

The janitor also rings early if it sees a deadlock, which is then looked at from here.
"""

import contextlib
import ctypes
import functools
import signal
import sys
from _signal import pthread_sigmask  # type: ignore[import-not-found]
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import Any

from pytest_raceprobe.agent.session.shared_state import STOPPED_UNTIL
from pytest_raceprobe.diagnose.stacks import ThreadStack
from pytest_raceprobe.diagnose.symptom import Diagnostician, Hang
from pytest_raceprobe.execution import child_signal
from pytest_raceprobe.execution.live import Trial, older_threads
from pytest_raceprobe.execution.native_frames import add_native_frames
from pytest_raceprobe.execution.task_stacks import raise_in_test
from pytest_raceprobe.execution.time_limit import FIRST_LIMIT, Life, TimeLimit, signs_of_life
from pytest_raceprobe.execution.trial_files import is_stopped
from pytest_raceprobe.processes import by_id, handlers, shutdown, waits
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
_DEADLOCK_LOOKS = 2
_LOOK_AGAIN_SECONDS = 2.0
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
        self._polled_at: str | None = None  # where the trial stood, when its test's time was over
        self._untraced: Trial | None = None
        self._has_thread = False
        self._wake = thread.allocate_lock()
        self._main = thread.get_ident()
        # No signal reaches a pytest that runs in another thread, so there ours runs all along.
        self._signals = handlers.is_main_thread()
        self._interrupts = 0
        self._has_reached_python = False
        self._last_interrupt = 0.0
        self._earlier_trace, self._has_traced = sys.gettrace(), False

    def watch(self, trial: Trial) -> None:
        trial.allowed = min(
            self._limit.seconds,
            self._limit.for_polling(trial.began),
            self._limit.for_work(trial.began),
        )
        trial.longest = self._limit.patience(traced=trial.probe.provoker is not None)
        self._interrupts, self._polled_at, self._has_reached_python = 0, None, False
        self._trial = trial
        shutdown.call_off = functools.partial(trial.workspace.alarm.call_off, trial.shared)
        trial.workspace.on_alarm = self._on_alarm
        self._set_alarm(trial)
        if not self._signals:
            self._start_thread(trial)

    def release(self, trial: Trial) -> float:
        """Return when the trial was called off, or 0. After this, `trial.hang` is final."""
        trial.interruptible = False
        trial.phase_began = now()
        self._trial = trial.workspace.on_alarm = shutdown.call_off = None
        if self._has_thread:
            self._wake.release()
            deadline = now() + _DIAGNOSIS_SECONDS
            while self._has_thread and now() < deadline:
                time.sleep(_POLL_SECONDS)
        called_off_at = trial.workspace.alarm.called_off_at
        trial.workspace.alarm.clear()
        if self._has_traced:
            self._has_traced = False
            sys.settrace(self._earlier_trace)
        return called_off_at

    def _set_alarm(self, trial: Trial) -> None:
        if self._signals and not trial.workspace.alarm.called_off_at:
            due, last = trial.began + trial.allowed, trial.began + trial.longest
            trial.workspace.alarm.set(due, last, is_learned=self._limit.fixed is None)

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
        alarm, elapsed = trial.workspace.alarm, trial.elapsed()
        if trial.hang is None and alarm.called_off_at:
            trial.hang = Hang(elapsed, ())
        elif trial.hang is None and (elapsed >= trial.allowed or alarm.seems_stuck):
            alarm.seems_stuck = False
            try:
                is_overdue = elapsed >= trial.allowed
                trial.hang = self._examine(trial, elapsed) if is_overdue else self._deadlock(trial)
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

    def _deadlock(self, trial: Trial) -> Hang | None:
        """Return the hang, if from here too every thread is seen to wait for another."""
        pids = [one.pid for one in trial.workspace.running(trial.epoch)]
        for _ in range(_DEADLOCK_LOOKS):
            time.sleep(_TICK_SECONDS)
            if not waits.of_trial(trial.shared, pids).are_deadlocked():
                return None
        if self._trial is not trial:
            return None
        hang = self._describe(trial, trial.snapshot(), is_busy=False)
        return replace(hang, limit=trial.elapsed(), reason="deadlock")

    def _examine(self, trial: Trial, elapsed: float) -> Hang | None:
        limit = self._limit
        if elapsed >= trial.longest and self._stop_heavy_tracing(trial):
            trial.allowed = elapsed + limit.seconds
            trial.longest = elapsed + limit.patience(traced=False)
            return None
        began = now()
        running = trial.workspace.running(trial.epoch)
        has_stopped = any(map(is_stopped, running))
        is_learned = limit.fixed is None
        older = {one.native_id for one in older_threads(trial.probe)}
        life = Life(False, False, 0.0)
        if is_learned or (elapsed < trial.longest and not has_stopped):
            watched = {*running, psutil.Process()} if trial.hosts_test else running
            ours = {os.getpid()} if trial.waits_for_ranks else set()
            horizon = now() + FIRST_LIMIT - elapsed
            life = signs_of_life(watched, trial.evidence().answered, older, ours, horizon)
        asks_outside = is_learned and not (life.is_busy or has_stopped)
        asks_outside = asks_outside and waits.of_members(trial.shared, running).is_for_outside(
            older
        )
        if self._trial is not trial:
            return None  # it was idle only because it had ended
        # On the trial clock, a trial that polls has soon had all the time that there is.
        has_waited_in_vain = elapsed + trial.own_skipped >= FIRST_LIMIT
        is_alive = life.is_busy or (is_learned and life.will_wake and not has_waited_in_vain)
        is_alive &= elapsed < trial.longest and not has_stopped
        is_alive |= asks_outside and elapsed < FIRST_LIMIT
        if is_alive and (life.is_busy or asks_outside) and elapsed >= limit.for_work(trial.began):
            return Hang(elapsed, (), reason="abandoned")
        only_polls = is_alive and not (life.is_busy or asks_outside)
        is_out_of_time = only_polls and elapsed >= limit.for_polling(trial.began)
        # A signal can cut a wait short, and walking the stack of a running thread can crash its
        # process. So not without cause.
        needs_stacks = not is_alive or is_out_of_time or life.is_busy in limit.known_hangs.values()
        stacks = trial.snapshot() if needs_stacks else []
        identity = self._diagnostician.identify_stacks(stacks)
        is_polling_on = is_out_of_time and identity == self._polled_at
        if is_alive and not (is_polling_on or (stacks and identity in limit.known_hangs)):
            self._polled_at = identity if is_out_of_time else None
            self._extend(trial, life, asks_outside=asks_outside)
            return None
        is_early = elapsed < min(limit.seconds, limit.for_polling(trial.began))
        if is_learned and not has_stopped and (trial.phase_began > began or is_early):
            trial.allowed = (
                elapsed + _LOOK_AGAIN_SECONDS
            )  # it moved on, or its limit is yet to come
            return None
        hang = self._describe(trial, stacks, is_busy=life.is_busy)
        return replace(hang, reason="out of time") if is_polling_on else hang

    def _extend(self, trial: Trial, life: Life, *, asks_outside: bool) -> None:
        """Say when a trial that is alive is to be looked at again."""
        limit, elapsed = self._limit, trial.elapsed()
        wakes_after = elapsed + max(0.0, life.sleeps_until - now())
        if limit.fixed is None and elapsed < limit.patience(traced=False) and limit.has_learned:
            trial.longest = max(trial.longest, wakes_after + limit.seconds)
        if asks_outside:
            trial.longest = max(trial.longest, min(FIRST_LIMIT, elapsed + 2 * limit.seconds))
        # Once the test's time is over, it has one more round to show that it's getting on.
        after_a_round = wakes_after + _LOOK_AGAIN_SECONDS
        for_polling = max(limit.for_polling(trial.began), after_a_round)
        for_work = max(limit.for_work(trial.began), elapsed + _LOOK_AGAIN_SECONDS)
        trial.allowed = min(trial.longest, elapsed + limit.seconds, for_polling, for_work)

    def _describe(self, trial: Trial, stacks: list[ThreadStack], *, is_busy: bool) -> Hang:
        identity = self._diagnostician.identify_stacks(stacks)
        if identity not in self._limit.known_hangs:
            stacks = add_native_frames(stacks)
        self._limit.known_hangs[identity] = is_busy
        evidence, running = trial.evidence(), trial.workspace.running(trial.epoch)
        names = evidence.processes
        notes = [
            f"{names[pid].name} was stopped (SIGSTOP)" for pid in trial.found_stopped & set(names)
        ]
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
        # A copy is cheap to give up, if the first interrupts didn't even reach Python.
        is_beyond_reach = trial.probe.plan["in_copy"] and not self._has_reached_python
        if self._interrupts > (
            _INTERRUPTS_BEFORE_FORCE - 1 if is_beyond_reach else _MOST_INTERRUPTS
        ):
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
        if frame is not None:
            self._has_reached_python |= was_known
            child_signal.muffle_after(lambda: trial.hang is not None)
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
