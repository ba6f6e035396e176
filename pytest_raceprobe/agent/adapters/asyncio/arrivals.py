"""Makes what a task awaits arrive late: a ready socket, a due timer or another thread's result.

A loop promises nothing about when those come. All else keeps its order, since no callback is ever
moved once the loop has been given it, and timers wait behind the one that is held.
"""

from __future__ import annotations

import sys
from _weakref import ReferenceType
from collections.abc import Callable, Iterable
from gc import get_referents
from heapq import heappush
from select import POLLIN, POLLOUT, poll
from types import CodeType, CoroutineType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from pytest_raceprobe.agent.accesses.strands import Wait
from pytest_raceprobe.system.attributes import class_name
from pytest_raceprobe.system.unpatched import thread

_TIMERS = -1  # among descriptors
_EVENT_READ, _EVENT_WRITE = 1, 2
# From a transport to the future of its stream's reader is five references, and with TLS eight.
_MOST_DEPTH, _MOST_OBJECTS, _MOST_REFERENTS = 8, 1_500, 100
_OPAQUE = (type, ModuleType, CodeType, FrameType, CoroutineType, GeneratorType, str, bytes, int)
_STEP_NAMES = (None, "task_wakeup", "__step", "__wakeup")


def task_of(callback: Any) -> Any:
    """The task that this callback resumes, or None."""
    module: Any = sys.modules["asyncio.tasks"]
    if class_name(type(callback)) not in (
        "method",
        "builtin_function_or_method",
        "TaskStepMethWrapper",
    ):
        return None
    task = callback.__self__
    is_task = issubclass(type(task), (module.Task, module._PyTask))
    return task if is_task and getattr(callback, "__name__", None) in _STEP_NAMES else None


def tasks_behind(callback: Any, args: Any) -> set[int]:
    """The ids of the tasks that a callback may wake, and of those that await them in turn.

    It's a guess from what the callback refers to. A wrong one only delays the wrong arrival.
    """
    futures: Any = sys.modules["asyncio.futures"]
    asyncio: Any = sys.modules["asyncio"]
    tasks = (asyncio.Task, asyncio.tasks._PyTask)
    found: set[int] = set()
    seen: set[int] = set()
    pending: list[tuple[Any, int]] = [(callback, 0), (args, 0)]
    for thing, depth in pending:
        kind = type(thing)
        if id(thing) in seen or depth > _MOST_DEPTH or issubclass(kind, _OPAQUE):
            continue
        if len(seen) >= _MOST_OBJECTS:
            break
        seen.add(id(thing))
        if (task := task_of(thing)) is not None:
            found.add(id(task))
            pending += [(waiter, 0) for waiter, _ in task._callbacks or ()]
        elif issubclass(kind, (*tasks, asyncio.AbstractEventLoop)):
            continue  # to hold a task isn't to wake it, and a loop leads to everything
        elif issubclass(kind, (futures.Future, futures._PyFuture)):
            pending += [(waiter, 0) for waiter, _ in getattr(thing, "_callbacks", None) or ()]
        else:
            pending += [(other, depth + 1) for other in _referents(thing)]
    return found


def _referents(thing: Any) -> Iterable[Any]:
    if type(thing) is FunctionType:
        return get_referents(*thing.__closure__ or ())
    return [thing()] if type(thing) is ReferenceType else get_referents(thing)[:_MOST_REFERENTS]


class Arrivals:
    """The sockets and timers that are held back from one loop."""

    def __init__(self, claim: Callable[[Any, Any], Wait | None]) -> None:
        """`claim` is given an arrival's callback and arguments, and says how long to hold it."""
        self._claim = claim
        self._held: set[int] = set()
        # Changed only by the loop's thread, between iterations, so no timer passes an earlier one.
        self._holds_timers = False
        # A held task has just made another, as wait_for does, which doesn't await its socket yet.
        self.is_early = False

    def _hold(self, loop: Any, source: int, handle: Any) -> bool:
        wait = None if handle is None else self._claim(handle._callback, handle._args)
        if wait is None:
            return False

        def release() -> None:
            try:
                wait()
            finally:
                self._held.discard(source)
                loop._write_to_self()

        self._held.add(source)
        try:
            # A thread waits in the task's place, so the loop goes on and is seen to be busy or not.
            thread.start_new_thread(release, ())
        except RuntimeError:
            self._held.discard(source)  # the process is exiting, or may have no more threads
        return source in self._held

    def defers(self, loop: Any, timer: Any) -> bool:
        """Whether a timer that has fallen due was put back."""
        self._holds_timers = self._holds_timers or self._hold(loop, _TIMERS, timer)
        if self._holds_timers:
            timer._scheduled = True
            heappush(loop._scheduled, timer)
        return self._holds_timers

    def select(self, loop: Any, select: Callable[[Any], Any], timeout: float | None) -> Any:
        """What the loop's selector gives, without the sockets that are held."""
        if _TIMERS in self._held and not (loop._ready or loop._stopping):
            timeout = None
        held = set(self._held) - {_TIMERS}
        if held and timeout != 0:
            _wait_for_others(loop._selector, held, timeout)
            timeout = 0
        is_early, self.is_early = self.is_early, False
        found = () if is_early and timeout == 0 else select(timeout)
        ready = [(key, mask) for key, mask in found if not self._keeps(loop, key, mask)]
        self._holds_timers = _TIMERS in self._held
        return ready

    def _keeps(self, loop: Any, key: Any, mask: int) -> bool:
        handles = zip((_EVENT_READ, _EVENT_WRITE), key.data, strict=False)
        return key.fd in self._held or any(
            self._hold(loop, key.fd, handle) for event, handle in handles if mask & event
        )


def _wait_for_others(selector: Any, held: set[int], timeout: float | None) -> None:
    """A held socket stays ready, so the selector itself would never block."""
    others = poll()
    for key in list(selector.get_map().values()):
        if key.fd not in held:
            wanted = POLLIN * bool(key.events & _EVENT_READ)
            others.register(key.fd, wanted | POLLOUT * bool(key.events & _EVENT_WRITE))
    others.poll(None if timeout is None else 1000 * timeout)
