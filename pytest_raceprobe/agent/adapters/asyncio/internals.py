"""What we need of the private attributes of asyncio's loops, tasks and handles."""

from __future__ import annotations

import sys
from typing import Any

from pytest_raceprobe.model.tasks import Wake
from pytest_raceprobe.system.attributes import attribute, own_attributes, stored
from pytest_raceprobe.system.clock import trace_time
from pytest_raceprobe.system.source import PACKAGE_DIR

MOST_DEADLINES, MOST_TIMERS = 3, 200
_NEVER_SECONDS = 3600.0  # as in sleep(math.inf)


def is_woken(task: Any) -> bool:
    return task._fut_waiter is not None and bool(task._fut_waiter.done())


def is_asyncios(loop: object) -> bool:
    module = sys.modules.get("asyncio.base_events")
    return module is not None and issubclass(type(loop), module.BaseEventLoop)


def has_own_clock(loop: Any) -> bool:
    """Whether it jumps to its next timer, as looptime's does. Nothing can be late on that one."""
    usual = sys.modules["asyncio.base_events"].BaseEventLoop
    is_wrapped = "select" in own_attributes(stored(loop, "_selector"))
    return is_wrapped or attribute(loop, "time")[1] is not usual


def as_if_unwrapped(handle: Any) -> Any:
    """In debug mode a handle says where it was made."""
    if type(stack := getattr(handle, "_source_traceback", None)).__name__ == "StackSummary":
        while stack and stack[-1].filename.startswith(PACKAGE_DIR):
            stack.pop()
    return handle


class _LongerOnce(float):
    """A loop's `slow_callback_duration`, until it has been compared with one callback's time."""

    loop: Any
    usual: Any

    def __le__(self, seconds: float) -> bool:
        self.loop.slow_callback_duration = self.usual
        return float(self) <= seconds


def excuse_slow_callback(loop: Any, seconds: float) -> None:
    """In debug mode a loop warns of a slow callback. Keep it from counting so much of our time."""
    usual = vars(loop).get("slow_callback_duration")
    if type(usual) in (int, float) and seconds > 0 and loop._current_handle is not None:
        longer = _LongerOnce(loop.slow_callback_duration + seconds)
        longer.loop, longer.usual = loop, usual
        loop.slow_callback_duration = longer


def coroutine_of(task: Any) -> Any:
    return getattr(task, "_coro", None)


def arrival(loop: Any, handle: object, time: float) -> Wake:
    """Describe what has come from outside. `time` stands for loop.time(), which may be mocked."""
    when = getattr(handle, "_when", None)
    gaps = timer_gaps(time if when is None else when, loop._scheduled[:MOST_TIMERS])
    return Wake("", "", 0, trace_time(), when is not None, gaps)


def timer_gaps(time: float, handles: list[Any]) -> tuple[float, ...]:
    """From `time` to the next few timers among these."""
    deadlines = (getattr(one, "_when", None) for one in handles if not one._cancelled)
    gaps = (when - time for when in deadlines if type(when) is float and when > time)
    gaps = (gap for gap in gaps if gap < _NEVER_SECONDS)
    return tuple(sorted(gaps)[:MOST_DEADLINES])
