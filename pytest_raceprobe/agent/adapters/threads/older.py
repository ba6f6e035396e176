"""Brings threads that are older than the trial into it, as they wake to take up work."""

from __future__ import annotations

import sys
from _thread import get_ident, get_native_id
from collections.abc import Callable
from typing import Any

from pytest_raceprobe.agent.adapters.workers import target_name
from pytest_raceprobe.agent.host import Host
from pytest_raceprobe.model.records import Unprobed
from pytest_raceprobe.system import kernel, source
from pytest_raceprobe.system.attributes import class_name, names_of, stored

# A thread that is blocked can't be given a tracer from outside. Most soon call one of these.
_WAKING_CALLS = (
    ("concurrent.futures.thread", "_WorkItem.run"),
    ("threading", "Condition._acquire_restore"),
    ("threading", "Condition.__enter__"),
    ("asyncio.events", "Handle._run"),
    ("socketserver", "BaseServer._handle_request_noblock"),
)
# Each trial may leave one more behind, and those have no part in later trials.
_MOST_THREADS = 32
# One that uses this much of a CPU in a trial has done some of its work, unless it's one of these.
_WORK_SECONDS = 0.005
_PLUMBING = ("multiprocessing.", "concurrent.futures.process", "pytest_timeout", "execnet")


def install(host: Host) -> None:
    probe = host.probe
    threads: dict[int, tuple[Any, float]] = {}  # by ident, each with the CPU that it had used

    def find_them(threading: Any) -> None:
        for ident, thread in list(threading._active.items())[:_MOST_THREADS]:
            is_plain = class_name(type(thread)) not in ("_MainThread", "_DummyThread")
            if ident in probe.outsiders and is_plain:
                threads.setdefault(ident, (thread, kernel.cpu_seconds(probe.pid, thread.native_id)))
        for module, path in _WAKING_CALLS if threads else ():
            if module in sys.modules:
                host.wrap(module, path, around)

    def bring_in() -> None:
        # One that came in before the tracer had started would never be traced.
        is_ready = probe.is_attached and probe.is_current()
        thread, _ = threads.pop(get_ident(), (None, 0)) if is_ready else (None, 0)
        if thread is not None and thread is sys.modules["threading"]._active.get(get_ident()):
            probe.outsiders.discard(get_ident())
            probe.thread_handles[get_ident()] = id(thread)
            probe.native_actor(target_name(thread)[0])
            probe.trace_this_thread()

    def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        bring_in()
        return original(*args, **kwargs)

    def bring_in_poller() -> None:
        """Not a library's thread, nor a daemon that an earlier trial of this test has left."""
        is_wanted = get_ident() in threads and get_native_id() not in probe.plan["bystanders"]
        if is_wanted and _runs_own_function():
            probe.older_pollers.add(get_ident())
            bring_in()

    def name_the_rest() -> None:
        for thread, before in list(threads.values()):
            target = stored(thread, "_target")
            is_plumbing = names_of(thread if target is None else target)[0].startswith(_PLUMBING)
            used = kernel.cpu_seconds(probe.pid, thread.native_id) - before
            if not is_plumbing and used > _WORK_SECONDS:
                probe.log.write(Unprobed(f"thread {thread.name}"))
        threads.clear()

    host.when_imported("threading", find_them)
    host.on("outsider sleeps", bring_in_poller)
    host.on("finish", name_the_rest)


def _runs_own_function() -> bool:
    """Whether this thread was started to run a function of the project's own."""
    frame: Any = sys._getframe()
    outermost = ""
    while frame is not None:
        file = frame.f_code.co_filename
        if frame.f_globals.get("__name__") != "threading" and not file.startswith(source.OUR_FILES):
            outermost = file
        frame = frame.f_back
    return source.classify(outermost, (), ()) == source.OWN
