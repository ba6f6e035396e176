"""Makes each trio task an actor, and what it awaits arrive late.

Only what comes from outside the loop is held: a ready socket, a thread's result or a deadline. The
task has then been scheduled as usual, and is merely kept out of the queue for a while.
"""

from __future__ import annotations

import sys
from _thread import get_ident
from collections.abc import Callable
from typing import Any

from pytest_raceprobe.agent.accesses.strands import Strand, Wait
from pytest_raceprobe.agent.accesses.tasks import Cause, Notes, Tasks, TaskState
from pytest_raceprobe.agent.host import Host
from pytest_raceprobe.agent.timing.timers import Running
from pytest_raceprobe.model.tasks import Wake
from pytest_raceprobe.system.clock import trace_time
from pytest_raceprobe.system.unpatched import thread

_CORE = "trio._core._run"
_TRIOS_OWN = ("<init>", "<TrioToken.run_sync_soon task>")
_MOST_DEADLINES, _MOST_TIMERS = 3, 200
_NEVER_SECONDS = 3600.0
_IS_COROUTINE = 0x80  # CO_COROUTINE


def install(host: Host) -> None:
    runs = _Runs(host)
    host.on("join", runs.begin)
    host.wrap(_CORE, "Runner.reschedule", runs.around_reschedule)
    host.wrap(_CORE, "Deadlines.expire", runs.around_expiry)
    host.wrap(_CORE, "Deadlines.add", runs.around_deadline)
    host.wrap(_CORE, "Deadlines.remove", runs.around_removal)
    host.plumbing("trio")


class _Run:
    """One call of trio.run. It's also the instrument through which trio tells of each step."""

    def __init__(self, host: Host, runner: Any) -> None:
        self._probe, self._runner = host.probe, runner
        self._tasks: Tasks = host.probe.tasks()
        self._recorder = self._tasks.recorder
        self._states: Notes[TaskState] = Notes()
        self._causes: Notes[Cause] = Notes()
        self._cause: Cause | None = None  # of the step that is running, unless that is trio's own
        self._strands: set[Strand] = set()
        self._held: dict[Any, bool] = {}  # tasks, and whether a deadline woke each
        self.is_expiring = self.is_putting_off = False
        self.timers: dict[int, tuple[Any, Running]] = {}  # by the id of a cancel scope
        self.has_real_clock = type(runner.clock) is sys.modules[_CORE].SystemClock
        if not self.has_real_clock:
            host.keep_real_time("it gives trio a clock of its own")
        self.before_task_step = host.guard(self._before_step)
        self.after_task_step = host.guard(self._after_step)
        self.after_run = host.guard(self._after_run)

    def scheduled(self, task: Any) -> None:
        """Note why a task has just been put in the queue, and take it out again if it's held."""
        state = self._states.get(task) or self._begin(task)
        if self._cause is not None:
            self._causes.set(task, self._cause._replace(time=trace_time()))
            return
        self._causes.set(
            task, Cause(wake=Wake("", "", 0, trace_time(), self.is_expiring, self._gaps()))
        )
        if state is not None and self._may_hold() and (wait := state.take_hold()) is not None:
            self._runner.runq.pop()
            self._held[task] = self.is_expiring
            thread.start_new_thread(self._release_after, (wait, task))

    def _may_hold(self) -> bool:
        """A held task looks blocked, which would mislead a mock clock or wait_all_tasks_blocked."""
        return self.has_real_clock and not self._runner.waiting_for_idle

    def set_timer(self, deadline: float, scope: Any) -> None:
        frame: Any = sys._getframe()
        while frame is not None and frame.f_code.co_name != "sleep_until":
            frame = None if frame.f_code.co_flags & _IS_COROUTINE else frame.f_back
        if self.has_real_clock and id(scope) not in self.timers:
            seconds = max(0.0, deadline - self._runner.clock.current_time())
            kind = "limit" if frame is None else "sleep"
            self.timers[id(scope)] = (scope, self._probe.timers().begin(kind, seconds))

    def expire_timers(self, time: float) -> None:
        """Give those that have fallen due more time, if they're eased, or note their expiry."""
        for key, (scope, running) in list(self.timers.items()):
            if scope.deadline <= time:
                del self.timers[key]
                if seconds := running.extension():
                    self.is_putting_off, scope.deadline = True, time + seconds
                    self.is_putting_off, self.timers[key] = False, (scope, running)
                else:
                    running.end(has_expired=True)

    def _gaps(self) -> tuple[float, ...]:
        time = self._runner.clock.current_time()
        timers = self._runner.deadlines._heap[:_MOST_TIMERS]
        gaps = (when - time for when, _, scope in timers if when == scope._registered_deadline)
        return tuple(sorted(gap for gap in gaps if 0 < gap < _NEVER_SECONDS)[:_MOST_DEADLINES])

    def _release_after(self, wait: Wait, task: Any) -> None:
        wait()
        try:
            self._runner.entry_queue.run_sync_soon(self._release, task)
        except RuntimeError:
            return  # the task was let go early, and the run has finished

    def _release(self, task: Any) -> None:
        if self._held.pop(task, None) is not None:
            self._runner.runq.append(task)

    def release_timers(self) -> None:
        """A later deadline may come together with a held one, but never before it."""
        for task in [task for task, is_timer in self._held.items() if is_timer]:
            self._release(task)

    def _begin(self, task: Any) -> TaskState | None:
        """Name a task as it's spawned, since trio shuffles the order of first steps."""
        if task.name in _TRIOS_OWN:
            return None
        own = self._recorder.strand(self._probe.actors[get_ident()])
        state = self._tasks.begin(task.coro, _coroutine_of, own, Cause())
        if state is not None:
            self._states.set(task, state).bind(task)
        return state

    def _before_step(self, task: Any) -> None:
        state = self._states.get(task)
        if state is None or not self._probe.is_current():
            return
        self._cause = self._tasks.before_step(state, self._causes.get(task) or Cause())
        self._strands.add(state.strand)
        self._recorder.switch(state.strand)

    def _after_step(self, task: Any) -> None:
        self._cause = None
        self._recorder.switch(None)
        if self._held and not self._may_hold():
            for held in list(self._held):
                self._release(held)
        if not self._probe.is_current():
            self._runner.instruments.remove_instrument(self)  # the run has outlived the trial

    def task_exited(self, task: Any) -> None:
        """The end of a nursery comes after all its tasks, though only the last wakes the parent."""
        parent = task.parent_nursery and self._states.get(task.parent_nursery.parent_task)
        if parent and (state := self._states.get(task)) is not None:
            parent.awaited.append(state.strand)

    def _after_run(self) -> None:
        if (actor := self._probe.actors.get(get_ident())) is not None:
            self._recorder.join(self._recorder.strand(actor), self._strands)


def _coroutine_of(task: Any) -> Any:
    return task.coro


class _Runs:
    """The runs of one process in one trial."""

    def __init__(self, host: Host) -> None:
        self._host, self._probe = host, host.probe

    def begin(self) -> None:
        self._by_thread: dict[int, tuple[int, _Run]] = {}  # with the id of its runner

    def around_reschedule(
        self, reschedule: Callable[..., None], runner: Any, task: Any, *args: Any, **kwargs: Any
    ) -> None:
        __tracebackhide__ = True
        reschedule(runner, task, *args, **kwargs)
        if get_ident() not in self._probe.actors or not self._probe.is_current():
            return
        key, run = self._by_thread.get(get_ident(), (0, None))
        if run is None or key != id(runner):
            run = _Run(self._host, runner)
            self._by_thread[get_ident()] = (id(runner), run)
            runner.instruments.add_instrument(run)
        run.scheduled(task)

    def _run(self) -> _Run | None:
        return self._by_thread.get(get_ident(), (0, None))[1]

    def around_deadline(
        self, add: Callable[..., None], deadlines: Any, deadline: float, scope: Any
    ) -> None:
        __tracebackhide__ = True
        add(deadlines, deadline, scope)
        if (run := self._run()) is not None and not run.is_putting_off:
            run.set_timer(deadline, scope)

    def around_removal(
        self, remove: Callable[..., None], deadlines: Any, deadline: float, scope: Any
    ) -> None:
        __tracebackhide__ = True
        remove(deadlines, deadline, scope)
        if (run := self._run()) is not None and id(scope) in run.timers:
            run.timers.pop(id(scope))[1].end(has_expired=False)

    def around_expiry(self, expire: Callable[..., bool], deadlines: Any, time: float) -> bool:
        __tracebackhide__ = True
        if (run := self._run()) is None:
            return expire(deadlines, time)
        if deadlines.next_deadline() <= time:
            run.release_timers()
            run.expire_timers(time)
        run.is_expiring = True
        try:
            return expire(deadlines, time)
        finally:
            run.is_expiring = False
