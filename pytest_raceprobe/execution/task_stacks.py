"""asyncio's tasks and gevent's greenlets, whose thread's own stack shows only the event loop."""

import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from pytest_raceprobe.agent.accesses import peek
from pytest_raceprobe.diagnose.stacks import ThreadStack
from pytest_raceprobe.system.source import real_file

_MOST_TASKS = 200


def task_stacks(threads: Mapping[str, FrameType]) -> list[ThreadStack]:
    """Take the stacks of the tasks in the loops that these threads, by name, are running."""
    asyncio: Any = sys.modules.get("asyncio")
    stacks = []
    for actor, frame in threads.items() if asyncio else ():
        for loop in _loops_below(frame, asyncio.BaseEventLoop.run_forever.__code__):
            awaits = (list(_awaits(task.get_coro())) for task in asyncio.all_tasks(loop))
            stacks += [ThreadStack(f"{actor}/{one[0][2]}", one) for one in awaits if one]
    return stacks[:_MOST_TASKS]


def _loops_below(frame: FrameType | None, run_forever: CodeType) -> Iterator[Any]:
    """No public call gives another thread's loop."""
    while frame is not None:
        if frame.f_code is run_forever:
            yield peek.local(frame, "self", 0, False)[0]
        frame = frame.f_back


def _awaits(coroutine: Any) -> Iterator[tuple[str, int, str]]:
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        yield real_file(frame.f_code.co_filename), frame.f_lineno or 0, frame.f_code.co_name
        coroutine = coroutine.cr_await


def greenlet_frames() -> dict[int, FrameType]:
    """Of those that are waiting, by the idents that gevent gives them."""
    module = sys.modules.get("greenlet")
    if module is None or "gevent.monkey" not in sys.modules:
        return {}
    greenlets = [one for one in gc.get_objects() if issubclass(type(one), module.greenlet)]
    return {id(one): one.gr_frame for one in greenlets if one.gr_frame is not None}


def raise_in_test(error: BaseException, is_still_stuck: Callable[[], bool]) -> None:
    """From a signal handler. gevent's event loop would only print it, and carry on."""
    __tracebackhide__ = True
    gevent = sys.modules.get("gevent")
    if gevent is not None and isinstance(hub := gevent.getcurrent(), gevent.hub.Hub):
        # Two signals may come before the loop turns, and the second mustn't reach a later trial.
        hub.loop.run_callback_threadsafe(lambda: is_still_stuck() and hub.parent.throw(error))
        return
    raise error
