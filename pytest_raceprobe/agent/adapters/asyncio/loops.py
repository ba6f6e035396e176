"""Stands around each callback of asyncio's own loops, to follow tasks and to hold arrivals."""

from __future__ import annotations

import sys
from _thread import get_ident
from collections.abc import Callable, Iterator
from functools import partial
from heapq import heappush
from itertools import islice
from typing import Any

from pytest_raceprobe.agent.accesses.resources import Use
from pytest_raceprobe.agent.accesses.strands import Hold, Strand
from pytest_raceprobe.agent.accesses.tasks import Cause, Notes, Tasks, TaskState, nearest
from pytest_raceprobe.agent.adapters.asyncio.arrivals import task_of, tasks_behind
from pytest_raceprobe.agent.adapters.asyncio.internals import (
    MOST_DEADLINES,
    MOST_TIMERS,
    arrival,
    as_if_unwrapped,
    coroutine_of,
    excuse_slow_callback,
    has_own_clock,
    is_asyncios,
    is_woken,
    timer_gaps,
)
from pytest_raceprobe.agent.adapters.asyncio.loop_state import LoopState, Timeout
from pytest_raceprobe.agent.host import Host
from pytest_raceprobe.agent.session.participant import call_as_test
from pytest_raceprobe.agent.timing.timers import Running, Timers
from pytest_raceprobe.model.tasks import Wake
from pytest_raceprobe.model.trace import Access, Mode, Verb
from pytest_raceprobe.system.clock import now, trace_time
from pytest_raceprobe.system.unpatched import time

_MOST_OVERDUE = 20
# A thread may have its answer before the task that asked has come to await it.
_STEP_SECONDS, _POLL_SECONDS = 0.25, 0.0002
# Futures and tasks are written in C, so their methods have no lines to trace.
_FUTURE_USES: dict[str, tuple[Mode, Verb]] = {
    "cancel": ("write", Verb.CANCELS),
    **dict.fromkeys(("set_result", "set_exception"), ("write", Verb.COMPLETES)),
    **dict.fromkeys(("done", "cancelled", "result", "exception"), ("read", Verb.LOOKS_AT)),
}


def install(host: Host) -> None:
    loops = _Loops(host)
    host.on("join", loops.begin)
    host.objects("asyncio", "Future", _use_of_future)
    host.wrap("asyncio", "Handle._run", loops._run)
    host.wrap("asyncio", "BaseEventLoop.call_at", loops._call_at)
    host.wrap("asyncio", "TimerHandle.cancel", loops._cancel)
    host.wrap("asyncio", "BaseEventLoop.call_soon_threadsafe", loops._call_from_thread)
    host.wrap("concurrent.futures.thread", "ThreadPoolExecutor.submit", loops._submit)
    if sys.version_info >= (3, 13):
        host.wrap("asyncio", "BaseEventLoop.run_in_executor", _never_done_at_once)
    if sys.version_info >= (3, 12):
        host.wrap("asyncio", "BaseEventLoop.create_task", loops._create_task)


def _use_of_future(use: Use) -> Iterator[Access]:
    if use.method in _FUTURE_USES:
        mode, verb = _FUTURE_USES[use.method]
        yield Access(use.identity, mode, use.label, verb)


class _Loops:
    """The loops of one process in one trial."""

    def __init__(self, host: Host) -> None:
        self._host, self._probe = host, host.probe
        self._selectors: set[type] = set()

    def begin(self) -> None:
        """Forget all loops: at first, and again in a forked child."""
        self._tasks: Tasks = self._probe.tasks()
        self._recorder = self._tasks.recorder
        self._loops: Notes[LoopState] = Notes()
        self._causes: Notes[Cause] = Notes()
        self._timeouts: Notes[Timeout] = Notes()
        self._running: dict[int, tuple[Any, LoopState]] = {}  # by thread
        self._timers: Timers = self._probe.timers()
        self._set: Notes[Running] = Notes()
        self._overdue = 0

    def _current(self) -> TaskState | None:
        running = self._running.get(get_ident())
        return running[1].running if running else None

    def _on_hold(self) -> None:
        """Get ready to delay the first arrival that the running task awaits."""
        loop, state = self._running[get_ident()]
        assert state.running is not None
        if (task := state.running.task()) is not None:
            state.held[id(task)] = state.running
        state.held_since = now()
        self._steer(loop)

    def _steer(self, loop: Any) -> None:
        selector = type(getattr(loop, "_selector", None))
        if selector.__module__ == "selectors" and selector not in self._selectors:
            self._selectors.add(selector)
            self._host.wrap("selectors", f"{selector.__name__}.select", self._select)

    def _run(self, run: Callable[[Any], Any], handle: Any) -> Any:
        __tracebackhide__ = True
        thread, loop = get_ident(), handle._loop
        actor = self._probe.actors.get(thread)
        is_ours = thread not in self._running and is_asyncios(loop)
        if actor is None or not is_ours or not self._probe.is_current():
            return run(handle)
        state = self._loops.get(loop) or self._loops.set(loop, LoopState())
        is_timer = hasattr(handle, "_when")
        if is_timer and self._is_steered(loop) and state.arrivals.defers(loop, handle):
            return None
        if is_timer and self._is_put_off(loop, handle):
            return None
        own = self._recorder.strand(actor)
        cause = self._causes.get(handle) or Cause(wake=self._arrival(loop, handle))
        task = self._task(state, task_of(handle._callback), own, cause)
        if is_timer:
            self._before_timer(loop, state, handle)
        if task is None:
            self._before_callback(state, handle, cause)
        else:
            cause = self._tasks.before_step(task, cause)
        queued, running, ours = len(loop._ready), self._running, self._timers.clock.ours
        ours_before = ours() if loop._debug else None
        running[thread], state.running = (loop, state), task
        self._recorder.switch(task.strand if task else None)
        try:
            # Under a plugin's loop, no frame of the test's lies below a library's task.
            return call_as_test(run, (handle,), {}) if state.is_the_tests else run(handle)
        finally:
            self._recorder.switch(None)
            running.pop(thread, None)
            state.running = None
            if is_timer and (timeout := self._timeouts.get(handle)) is not None:
                self._after_timer(handle, timeout)
            self._after(loop, state, task, own, cause, queued)
            if ours_before is not None:
                excuse_slow_callback(loop, ours() - ours_before)

    def _is_steered(self, loop: Any) -> bool:
        return type(getattr(loop, "_selector", None)) in self._selectors and not has_own_clock(loop)

    def _task(self, state: LoopState, task: Any, own: Strand, cause: Cause) -> TaskState | None:
        known = state.tasks.get(id(task))
        if task is None or (known is not None and known.task() is task):
            return known
        new = self._begin_task(coroutine_of(task), own, cause)
        return new and state.bind(new, task)

    def _begin_task(self, coroutine: Any, own: Strand, cause: Cause) -> TaskState | None:
        task = self._tasks.begin(coroutine, coroutine_of, own, cause)
        if task is not None:
            task.strand.on_hold = self._host.guard(self._on_hold)
        return task

    def _create_task(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """An eager task takes its first step in here, and not in a callback of its own."""
        __tracebackhide__ = True
        running, actor = self._running.get(get_ident()), self._probe.actors.get(get_ident())
        if running is None or actor is None or len(args) < 2 or args[0] is not running[0]:
            return create(*args, **kwargs)
        loop, state = running
        if loop._task_factory is None and not kwargs.get("eager_start"):
            return create(*args, **kwargs)
        creator, own, queued = state.running, self._recorder.strand(actor), len(loop._ready)
        if (task := self._begin_task(args[1], own, Cause())) is None:
            return create(*args, **kwargs)
        state.running = task
        self._recorder.switch(task.strand)
        try:
            made = create(*args, **kwargs)
        finally:
            state.running = creator
            self._recorder.switch(creator.strand if creator else None)
        # Its first step is certain to come before the rest of its creator's.
        self._recorder.join(own, [task.strand])
        self._after(loop, state, state.bind(task, made), own, Cause(task.strand), queued)
        return made

    def _before_timer(self, loop: Any, state: LoopState, timer: Any) -> None:
        """Note a timer that comes together with later ones."""
        due = list(islice(loop._ready, MOST_TIMERS)) if self._overdue < _MOST_OVERDUE else []
        if not (gaps := timer_gaps(timer._when, due)):
            return
        self._overdue += 1
        behind = tasks_behind(timer._callback, timer._args) & state.tasks.keys()
        # If all was slow, the task that it's for may not have come to await it yet.
        for key in behind or list(reversed(state.tasks))[:MOST_DEADLINES]:
            task = state.tasks[key]
            if (call := self._tasks.waiting_at(task)) is not None:
                late = self._tasks.wake_at(task, call, Wake("", "", 0, trace_time(), True, gaps))
                self._recorder.at_await(task.strand, call, [Access(tuple(late), "overdue")])

    def _after_timer(self, timer: Any, timeout: Timeout) -> None:
        """It was a timeout if it has woken or cancelled the task that set it."""
        task, began = timeout.task, timeout.began
        real = task.task()
        if real is None or not (real.cancelling() or is_woken(real)):
            return
        calls = [call for call in self._tasks.suspended(task) if call in timeout.calls]
        if (call := nearest(calls) or self._tasks.waiting_at(task)) is not None:
            seconds = min(timeout.seconds, trace_time() - began)
            late = self._tasks.wake_at(task, call, Wake("", "", 0, began, False, (seconds,)))
            self._recorder.at_await(task.strand, call, [Access(tuple(late), "overdue")])

    def _before_callback(self, state: LoopState, handle: Any, cause: Cause) -> None:
        args: Any = handle._args or ()
        ended = state.tasks.get(id(args[0])) if len(args) == 1 else None
        if ended is not None and ended.strand is cause.waker:
            # As in gather(), only the last of several to end does the waking.
            for key in tasks_behind(handle._callback, ()) & state.tasks.keys():
                state.tasks[key].awaited.append(ended.strand)

    def _after(
        self,
        loop: Any,
        state: LoopState,
        task: TaskState | None,
        own: Strand,
        cause: Cause,
        queued: int,
    ) -> None:
        """All that the callback has added to the loop's queue is its doing."""
        passed_on = cause._replace(time=trace_time())
        for index in range(queued, len(loop._ready)):
            if self._causes.get(handle := loop._ready[index]) is None:
                self._causes.set(handle, passed_on)
                if task is not None and task.strand.holds and (other := task_of(handle._callback)):
                    state.arrivals.is_early |= id(other) not in state.tasks
        if task is not None:
            state.is_the_tests |= bool(task.strand.actor.visits)
            state.strands.add(task.strand)
            if not task.strand.holds:
                state.held.pop(id(task.task()), None)
        if loop._stopping and state.running is None:
            self._recorder.join(own, state.strands)
            state.strands.clear()

    def _select(self, select: Callable[..., Any], selector: Any, timeout: Any = None) -> Any:
        __tracebackhide__ = True
        loop = sys.modules["asyncio.events"]._get_running_loop()
        state = self._loops.get(loop)
        if state is None or getattr(loop, "_selector", None) is not selector or has_own_clock(loop):
            return select(selector, timeout)
        return state.arrivals.select(loop, partial(select, selector), timeout)

    def _arrival(self, loop: Any, handle: object) -> Wake:
        return arrival(loop, handle, self._timers.read())

    def _call_at(self, call_at: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        timer, task = as_if_unwrapped(call_at(*args, **kwargs)), self._current()
        is_sleep = timer._callback is sys.modules["asyncio.futures"]._set_result_unless_cancelled
        if get_ident() not in self._probe.actors or not isinstance(timer._when, int | float):
            return timer
        seconds = max(0.0, timer._when - self._timers.read())
        if has_own_clock(timer._loop):
            self._host.keep_real_time("its event loop has a clock of its own")
        else:
            self._set.set(timer, self._timers.begin("sleep" if is_sleep else "limit", seconds))
        if task is not None and not is_sleep:
            calls, frame = [], sys._getframe().f_back
            while frame is not None and frame.f_code is not _Loops._run.__code__:
                calls += [call] if (call := self._tasks.find(frame)) else []
                frame = frame.f_back
            self._timeouts.set(timer, Timeout(task, trace_time(), seconds, calls))
        return timer

    def _cancel(self, cancel: Callable[[Any], None], timer: Any) -> None:
        __tracebackhide__ = True
        if (running := self._set.get(timer)) is not None:
            running.end(has_expired=False)
        cancel(timer)

    def _is_put_off(self, loop: Any, timer: Any) -> bool:
        """Give a timer that has fallen due more time, if it's eased. Else note that it expired."""
        if (running := self._set.get(timer)) is None:
            return False
        if seconds := running.extension():
            timer._when, timer._scheduled = self._timers.read() + seconds, True
            heappush(loop._scheduled, timer)
        else:
            running.end(has_expired=True)
        return bool(seconds)

    def _call_from_thread(
        self, call: Callable[..., Any], loop: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """The calling thread is held, since a callback keeps its place once it's given."""
        __tracebackhide__ = True
        state, actor = self._loops.get(loop), self._probe.actors.get(get_ident())
        if state is None or not self._probe.is_current():
            return as_if_unwrapped(call(loop, *args, **kwargs))
        if state.held and args and loop._thread_id != get_ident():
            deadline, task = state.held_since + _STEP_SECONDS, state.running
            while (
                task is not None
                and task.strand.holds
                and state.running is task
                and now() < deadline
            ):
                time.sleep(_POLL_SECONDS)
            if (wait := state.claim(args[0], args[1:])) is not None:
                wait()
        waker = None if actor is None else self._recorder.strand(actor)
        cause = Cause(waker, trace_time(), self._arrival(loop, None))
        handle = as_if_unwrapped(call(loop, *args, **kwargs))
        self._causes.set(handle, cause)
        return handle

    def _submit(self, submit: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A quick job may be done before the task awaits it, so the hold goes with the job."""
        __tracebackhide__ = True
        task = self._current()
        is_plain = len(args) > 1 and _is_thread_pool(args[0])
        if task is not None and task.strand.holds and is_plain:
            args = (args[0], _late, task.strand.holds.pop()[1], *args[1:])
        return submit(*args, **kwargs)


def _is_thread_pool(executor: object) -> bool:
    """Not a subclass, which may promise more of when its jobs are done."""
    return type(executor).__name__ == "ThreadPoolExecutor"


def _never_done_at_once(run: Callable[..., Any], /, loop: Any, *args: Any, **kwargs: Any) -> Any:
    """Let a quick job's result arrive through the loop, as a slow one's does.

    Newer Pythons hand it over at once. The task then doesn't wait, and a survey would miss that
    other tasks may run at its `await`.
    """
    __tracebackhide__ = True
    future = run(loop, *args, **kwargs)
    if not (args and future.done() and _is_thread_pool(args[0] or loop._default_executor)):
        return future
    later = loop.create_future()
    loop.call_soon_threadsafe(_pass_on, future, later)
    return later


def _pass_on(done: Any, later: Any) -> None:
    error = None if done.cancelled() else done.exception()
    if done.cancelled() or later.cancelled():
        later.cancel()
    elif error is not None:
        later.set_exception(error)
    else:
        later.set_result(done.result())


def _late(hold: Hold, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    try:
        return job(*args, **kwargs)
    finally:
        wait = hold()
        wait()
