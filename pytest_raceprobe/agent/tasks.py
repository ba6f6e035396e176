"""Makes each asyncio task an actor, and records what woke it."""

from __future__ import annotations

import sys
from _thread import get_ident
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from types import CoroutineType, FrameType
from typing import Any

from pytest_raceprobe.agent import hurry
from pytest_raceprobe.agent.arrivals import task_of, tasks_behind
from pytest_raceprobe.agent.asyncio_internals import (
    MOST_DEADLINES,
    MOST_TIMERS,
    arrival,
    as_if_unwrapped,
    coroutine_name,
    has_own_clock,
    is_asyncios,
    is_woken,
    timer_gaps,
)
from pytest_raceprobe.agent.loop_state import Cause, Hold, LoopState, Notes, TaskState, Timeout
from pytest_raceprobe.agent.participant import Participant, call_as_test
from pytest_raceprobe.agent.recording import Activation, Recorder, Strand
from pytest_raceprobe.agent.shared_state import now
from pytest_raceprobe.agent.unpatched import time
from pytest_raceprobe.model import tasks
from pytest_raceprobe.model.tasks import Wake
from pytest_raceprobe.model.trace import Access

_MOST_TASKS = 2_000  # later ones count as their thread
_MOST_OVERDUE = 20
# A thread may have its answer before the task that asked has come to await it.
_STEP_SECONDS, _POLL_SECONDS = 0.25, 0.0002


class Tasks:
    """Stands around each callback of asyncio's own loops."""

    def __init__(
        self,
        probe: Participant,
        recorder: Recorder,
        find: Callable[[FrameType], Activation | None],
    ) -> None:
        """`find` gives a frame's traced call."""
        self._probe, self._find = probe, find
        self._selectors: set[type] = set()
        self._unsteered: set[str] = set()
        self._is_hurried = False
        self.begin(recorder)

    def begin(self, recorder: Recorder) -> None:
        """At first, and again in a forked child."""
        self._recorder = recorder
        self._loops: Notes[LoopState] = Notes()
        self._causes: Notes[Cause] = Notes()
        self._timeouts: Notes[Timeout] = Notes()
        self._running: dict[int, tuple[Any, LoopState]] = {}  # by thread
        self._count = self._overdue = 0

    def install(self, *, is_hurried: bool) -> None:
        patches, self._is_hurried = self._probe.patches, is_hurried
        self._selectors.clear()  # the patches may have been undone in between

        def patch(asyncio: Any) -> None:
            patches.wrap(asyncio.Handle, "_run", self._run)
            if sys.version_info >= (3, 12):
                patches.wrap(asyncio.BaseEventLoop, "create_task", self._create_task)
            patches.wrap(asyncio.BaseEventLoop, "call_at", self._call_at)
            patches.wrap(asyncio.BaseEventLoop, "call_soon_threadsafe", self._call_from_thread)
            patches.when_imported(
                "concurrent.futures.thread",
                lambda module: patches.wrap(module.ThreadPoolExecutor, "submit", self._submit),
            )

        patches.when_imported("asyncio", patch)
        patches.when_imported("trio", self._watch_trio)

    def _watch_trio(self, trio: Any) -> None:
        """Its tasks can't be steered, but a pause may use up their deadlines all the same."""

        def expire(original: Callable[..., bool], *args: Any) -> bool:
            actor = self._probe.actors.get(get_ident())
            if (has_expired := original(*args)) and actor is not None:
                self._recorder.note_expiry(self._recorder.strand(actor))
            return has_expired

        deadlines = getattr(sys.modules.get("trio._core._run"), "Deadlines", None)
        self._probe.patches.wrap(deadlines, "expire", expire)

    def _current(self) -> TaskState | None:
        running = self._running.get(get_ident())
        return running[1].running if running else None

    def hold(self, call: Activation, hold: Hold) -> None:
        """Delay the first arrival that the running task awaits in this call's statement."""
        loop, state = self._running[get_ident()]
        assert state.running is not None
        state.running.holds.append((call, hold))
        if (task := state.running.task()) is not None:
            state.held[id(task)] = state.running
        state.held_since = now()
        self._steer(loop)

    def _steer(self, loop: Any) -> None:
        selector = type(getattr(loop, "_selector", None))
        if selector.__module__ == "selectors" and selector not in self._selectors:
            self._selectors.add(selector)
            self._probe.patches.wrap(selector, "select", self._select)

    def move_on(self, call: Activation) -> None:
        """The running task has finished this call's statement."""
        if (task := self._current()) is not None and task.holds:
            task.holds = [hold for hold in task.holds if hold[0] is not call]

    def note_other_loop(self) -> None:
        """For an `await` outside our tasks. Whatever runs coroutines sets this hook."""
        hook = sys.get_asyncgen_hooks().firstiter
        owner = getattr(hook, "__self__", None)
        module = getattr(hook if owner is None else type(owner), "__module__", None) or "asyncio"
        name = module.partition(".")[0]
        if name != "asyncio" and name not in self._unsteered and not is_asyncios(owner):
            self._unsteered.add(name)
            self._probe.log.write(("unprobed", f"the tasks of {name}"))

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
        own = self._recorder.strand(actor)
        cause = self._causes.get(handle) or Cause(wake=arrival(loop, handle))
        task = self._task(state, task_of(handle._callback), own, cause)
        if is_timer:
            self._before_timer(loop, state, handle)
        if task is None:
            self._before_callback(state, handle, cause)
        else:
            cause = self._before_step(task, cause)
        queued, running = len(loop._ready), self._running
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

    def _is_steered(self, loop: Any) -> bool:
        return type(getattr(loop, "_selector", None)) in self._selectors and not has_own_clock(loop)

    def _task(self, state: LoopState, task: Any, own: Strand, cause: Cause) -> TaskState | None:
        known = state.tasks.get(id(task))
        if task is None or (known is not None and known.task() is task):
            return known
        new = self._begin_task(getattr(task, "_coro", None), own, cause)
        return new and state.bind(new, task)

    def _begin_task(self, coroutine: Any, own: Strand, cause: Cause) -> TaskState | None:
        if self._count >= _MOST_TASKS:
            return None
        self._count += 1
        if self._count == 2:
            self._probe.log.write(("tasks",))
        thread = tasks.thread_of(own.actor.name)
        actor = self._probe.namer.numbered(tasks.name(thread, coroutine_name(coroutine)))
        return TaskState(self._recorder.begin_task(actor, cause.waker or own, cause.time or now()))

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
        """Notes a timer that comes together with later ones."""
        due = list(islice(loop._ready, MOST_TIMERS)) if self._overdue < _MOST_OVERDUE else []
        if not (gaps := timer_gaps(timer._when, due)):
            return
        self._overdue += 1
        behind = tasks_behind(timer._callback, timer._args) & state.tasks.keys()
        # If all was slow, the task that it's for may not have come to await it yet.
        for key in behind or list(reversed(state.tasks))[:MOST_DEADLINES]:
            task = state.tasks[key]
            if (call := self._waiting_at(task)) is not None:
                late = self._wake_at(task, call, Wake("", "", 0, now(), True, gaps))
                self._recorder.at_await(task.strand, call, [Access(tuple(late), "overdue")])

    def _after_timer(self, timer: Any, timeout: Timeout) -> None:
        """It was a timeout if it has woken or cancelled the task that set it."""
        task, began = timeout.task, timeout.began
        real = task.task()
        if real is None or not (real.cancelling() or is_woken(real)):
            return
        calls = [call for call in self._suspended(task) if call in timeout.calls]
        if (call := _nearest(calls) or self._waiting_at(task)) is not None:
            seconds = max(0.0, min(timer._when, now()) - began)
            late = self._wake_at(task, call, Wake("", "", 0, began, False, (seconds,)))
            found = [Access(began, "expire"), Access(tuple(late), "overdue")]
            self._recorder.at_await(task.strand, call, found)

    def _before_callback(self, state: LoopState, handle: Any, cause: Cause) -> None:
        args: Any = handle._args or ()
        ended = state.tasks.get(id(args[0])) if len(args) == 1 else None
        if ended is not None and ended.strand is cause.waker:
            # As in gather(), only the last of several to end does the waking.
            for key in tasks_behind(handle._callback, ()) & state.tasks.keys():
                state.tasks[key].awaited.append(ended.strand)

    def _before_step(self, task: TaskState, cause: Cause) -> Cause:
        wake, strand = cause.wake, task.strand
        if wake is not None and not wake.actor and (calls := list(self._suspended(task))):
            wake = self._wake_at(task, calls[-1], wake)
        wakers = [(other, other.last_time) for other in task.awaited]
        if cause.waker is not None and cause.waker is not strand:
            wakers.append((cause.waker, cause.time))
        task.awaited = []
        told = tuple(wake) if wake is not None and wake.actor else None
        self._recorder.resume(strand, wakers, Access(told, "wake"))
        if (at := self._waiting_at(task)) is not None and at.is_recorded:
            self._recorder.at_await(strand, at, [self._recorder.resumption(task.task())])
        return cause._replace(waker=strand, wake=wake)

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
        passed_on = cause._replace(time=now())
        for index in range(queued, len(loop._ready)):
            if self._causes.get(handle := loop._ready[index]) is None:
                self._causes.set(handle, passed_on)
                if task is not None and task.holds and (other := task_of(handle._callback)):
                    state.arrivals.is_early |= id(other) not in state.tasks
        if task is not None:
            state.is_the_tests |= bool(task.strand.actor.visits)
            state.strands.add(task.strand)
            if not task.holds:
                state.held.pop(id(task.task()), None)
        if loop._stopping and state.running is None:
            self._recorder.join(own, state.strands)
            state.strands.clear()

    def _wake_at(self, task: TaskState, call: Activation, wake: Wake) -> Wake:
        site = self._recorder.announce(call.function, call.position)
        return wake._replace(actor=task.strand.actor.name, site=site, visit=call.visit)

    def _waiting_at(self, task: TaskState) -> Activation | None:
        return _nearest(list(self._suspended(task)))

    def _suspended(self, task: TaskState) -> Iterator[Activation]:
        """The recorded calls in which it waits, outermost first, without asyncio's own."""
        coroutine = getattr(task.task(), "_coro", None)
        while type(coroutine) is CoroutineType and coroutine.cr_frame is not None:
            call = self._find(coroutine.cr_frame)
            is_known = call is not None and call.records and call.visit and call.position > 0
            if call is not None and is_known and not tasks.is_asyncio(call.function.module):
                yield call
            coroutine = coroutine.cr_await

    def _select(self, select: Callable[..., Any], selector: Any, timeout: Any = None) -> Any:
        __tracebackhide__ = True
        loop = sys.modules["asyncio.events"]._get_running_loop()
        state = self._loops.get(loop)
        if state is None or getattr(loop, "_selector", None) is not selector or has_own_clock(loop):
            return select(selector, timeout)
        poll = partial(state.arrivals.select, loop, partial(select, selector))
        is_long = self._is_hurried and timeout is not None and timeout >= hurry.LEAST_SECONDS
        if not (is_long and loop._scheduled and self._timeouts.get(loop._scheduled[0])):
            return poll(timeout)
        ready = hurry.until_all_are_blocked(self._probe, poll, timeout)
        if not (ready or loop._ready):
            loop._scheduled[0]._when = loop.time()
            self._probe.log.write(("hurried",))
        return ready

    def _call_at(self, call_at: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        timer, task = as_if_unwrapped(call_at(*args, **kwargs)), self._current()
        is_sleep = timer._callback is sys.modules["asyncio.futures"]._set_result_unless_cancelled
        if task is not None and not is_sleep:
            calls, frame = [], sys._getframe().f_back
            while frame is not None and frame.f_code is not Tasks._run.__code__:
                calls += [call] if (call := self._find(frame)) else []
                frame = frame.f_back
            self._timeouts.set(timer, Timeout(task, now(), calls))
            if self._is_hurried:
                self._steer(timer._loop)
        return timer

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
            while task is not None and task.holds and state.running is task and now() < deadline:
                time.sleep(_POLL_SECONDS)
            if (wait := state.claim(args[0], args[1:])) is not None:
                wait()
        waker = None if actor is None else self._recorder.strand(actor)
        cause = Cause(waker, now(), arrival(loop, None))
        handle = as_if_unwrapped(call(loop, *args, **kwargs))
        self._causes.set(handle, cause)
        return handle

    def _submit(self, submit: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A quick job may be done before the task awaits it, so the hold goes with the job."""
        __tracebackhide__ = True
        task = self._current()
        is_plain = len(args) > 1 and type(args[0]).__name__ == "ThreadPoolExecutor"
        if task is not None and task.holds and is_plain:
            args = (args[0], _late, task.holds.pop()[1], *args[1:])
        return submit(*args, **kwargs)


def _nearest(calls: list[Activation]) -> Activation | None:
    """The innermost, among the user's own if there are any."""
    return next(reversed([call for call in calls if call.function.is_own] or calls), None)


def _late(hold: Hold, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    try:
        return job(*args, **kwargs)
    finally:
        wait = hold()
        wait()
