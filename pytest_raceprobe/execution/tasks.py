"""asyncio's tasks and gevent's greenlets, whose thread's own stack shows only the event loop."""

import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

from pytest_raceprobe.agent.source import real_file
from pytest_raceprobe.diagnose.stacks import ThreadStack

_MOST_TASKS = 200


def task_stacks(actors: Mapping[int, str]) -> list[ThreadStack]:
    """Of the loops that these threads are running, by the threads' idents."""
    # asyncio.all_tasks wants the loop, and no public call gives another thread's.
    module = sys.modules.get("asyncio.tasks")
    known = getattr(module, "_scheduled_tasks", None) or getattr(module, "_all_tasks", None)
    stacks = []
    for reference in list(getattr(known, "data", ())):
        task = reference()
        actor = task and actors.get(getattr(task.get_loop(), "_thread_id", 0))
        if actor and (awaits := list(_awaits(task.get_coro()))):
            stacks.append(ThreadStack(f"{actor}/{awaits[0][2]}", awaits))
    return stacks[:_MOST_TASKS]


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
