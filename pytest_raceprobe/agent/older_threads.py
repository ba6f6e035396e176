"""Brings threads that are older than the trial into it, as they wake to take up work."""

from __future__ import annotations

import sys
from _thread import get_ident
from collections.abc import Callable
from typing import Any

from pytest_raceprobe.agent import kernel
from pytest_raceprobe.agent.actors import target_name
from pytest_raceprobe.agent.attributes import names_of, stored
from pytest_raceprobe.agent.participant import Participant

# A thread that is blocked can't be given a tracer from outside. Most soon call one of these.
_DOORS = (
    ("concurrent.futures.thread", "_WorkItem", "run"),
    ("threading", "Condition", "_acquire_restore"),
    ("threading", "Condition", "__enter__"),
    ("asyncio.events", "Handle", "_run"),
    ("socketserver", "BaseServer", "_handle_request_noblock"),
)
# Each trial may leave one more behind, and those have no part in later trials.
_MOST_THREADS = 32
# One that uses this much of a CPU in a trial has done some of its work, unless it's one of these.
_WORK_SECONDS = 0.005
_PLUMBING = ("multiprocessing.", "concurrent.futures.process", "pytest_timeout", "execnet")


def open_doors(probe: Participant, enter: Callable[[], None]) -> Callable[[], None]:
    """`enter` is called once in each thread that comes in. What is returned ends the trial."""
    threading: Any = sys.modules.get("threading")
    threads = {
        ident: thread
        for ident, thread in list(getattr(threading, "_active", {}).items())[:_MOST_THREADS]
        if ident in probe.outsiders and type(thread).__name__ not in ("_MainThread", "_DummyThread")
    }
    before = {ident: _cpu_seconds(probe, thread) for ident, thread in threads.items()}

    def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        thread = threads.pop(get_ident(), None) if probe.is_current() else None
        if thread is not None and thread is threading._active.get(get_ident()):
            probe.outsiders.discard(get_ident())
            probe.native_actor(target_name(thread)[0])
            enter()
        return original(*args, **kwargs)

    for module, cls, method in _DOORS if threads else ():
        if module in sys.modules:
            probe.patches.wrap(getattr(sys.modules[module], cls), method, around)

    def name_the_rest() -> None:
        for ident, thread in list(threads.items()):
            target = stored(thread, "_target")
            is_plumbing = names_of(thread if target is None else target)[0].startswith(_PLUMBING)
            if not is_plumbing and _cpu_seconds(probe, thread) - before[ident] > _WORK_SECONDS:
                probe.log.write(("unprobed", f"thread {thread.name}"))
        threads.clear()

    return name_the_rest


def _cpu_seconds(probe: Participant, thread: Any) -> float:
    return kernel.cpu_seconds(probe.pid, thread.native_id)
