"""Notices when the test's own thread stops waiting for a thread, a process or an event.

If the test then fails, that failure is an echo: the cause is where the others were stuck.
"""

from __future__ import annotations

import sys
from _weakref import ref
from io import FileIO

from pytest_raceprobe.system.attributes import class_name, lineage, stored
from pytest_raceprobe.system.unpatched import os, thread, time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pytest_raceprobe.system.patches import Patches

# A shorter wait is more likely a poll, or a check that something hasn't happened yet.
_LEAST_SECONDS = 0.1
_DUMP_POLLS, _DUMP_POLL_SECONDS = 100, 0.002
# By name, since most are in modules that the test may not have imported.
_TIMEOUTS = {"TimeoutError", "TimeoutExpired", "Empty", "Full"}

_watched_thread = 0
# Threads and processes that outlasted a join, and the lines where an event outlasted a wait.
_workers: list[Callable[[], Any]] = []
_event_lines: set[tuple[str, int]] = set()
# Children that the test killed once it had given up. Their stacks are in their dump files.
killed: set[int] = set()


def forget() -> None:
    for seen in (_workers, _event_lines, killed):
        seen.clear()


def watch(patches: Patches) -> None:
    """From now on, for the calling thread."""
    global _watched_thread
    _watched_thread = thread.get_ident()

    def threads(threading: Any) -> None:
        patches.wrap(threading.Thread, "join", _around_join)
        patches.wrap(threading.Event, "wait", _around_wait)

    patches.when_imported("threading", threads)
    patches.when_imported(
        "multiprocessing.process", lambda one: patches.wrap(one.BaseProcess, "join", _around_join)
    )


def _is_patient(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    timeout = args[0] if args else kwargs.get("timeout")
    is_long = type(timeout) in (int, float) and timeout >= _LEAST_SECONDS  # type: ignore[operator]
    return is_long and thread.get_ident() == _watched_thread


def _is_at_work(worker: Any) -> bool:
    """Without is_alive(), which reaps a child and is the test's to call."""
    if (popen := stored(worker, "_popen")) is not None:
        return popen.returncode is None
    return stored(worker, "_ident") in sys._current_frames()


def _around_join(join: Callable[..., None], worker: Any, *args: Any, **kwargs: Any) -> None:
    __tracebackhide__ = True
    if not _is_patient(args, kwargs):
        return join(worker, *args, **kwargs)
    join(worker, *args, **kwargs)
    if _is_at_work(worker):
        _workers.append(ref(worker))
    return None


def _around_wait(wait: Callable[..., bool], event: Any, *args: Any, **kwargs: Any) -> bool:
    __tracebackhide__ = True
    is_set = wait(event, *args, **kwargs)
    if not is_set and _is_patient(args, kwargs):
        caller = sys._getframe(2)
        _event_lines.add((caller.f_code.co_filename, caller.f_lineno))
    return is_set


def _is_timeout(error: BaseException | None) -> bool:
    return any(class_name(kind) in _TIMEOUTS for kind in lineage(type(error)))


def _waits_in_vain() -> bool:
    return any(_is_at_work(worker()) for worker in _workers)


def explains(error: BaseException) -> bool:
    """Whether the test raised this because it had stopped waiting."""
    if killed or _waits_in_vain() or _is_timeout(error) or _is_timeout(error.__context__):
        return True
    entry = error.__traceback__
    while entry is not None:
        file, line = entry.tb_frame.f_code.co_filename, entry.tb_lineno
        # `assert done.wait(5)`, or `if not done.wait(5):` and then the failure.
        if {(file, line), (file, line - 1)} & _event_lines:
            return True
        entry = entry.tb_next
    return False


def before_kill(pid: int, stem: str, stack_signal: int) -> None:
    """Have a child that's given up on write its stacks, in its file `stem`*.dump."""
    if thread.get_ident() != _watched_thread or pid in killed:
        return
    if not (killed or _waits_in_vain() or _is_timeout(sys.exception())):
        return
    folder, _, start = stem.rpartition("/")
    try:
        names = [
            one for one in os.listdir(folder) if one.startswith(start) and one.endswith("dump")
        ]
        with FileIO(f"/proc/{pid}/wchan") as file:
            wait = file.readall()
        # Any signal ends these waits, and the child might then exit before the test has killed it.
        if not names or b"pause" in wait or b"sigsuspend" in wait:
            return
        path = f"{folder}/{max(names)}"
        size = before = os.stat(path).st_size
        os.kill(pid, stack_signal)
        killed.add(pid)
        for _ in range(_DUMP_POLLS):
            time.sleep(_DUMP_POLL_SECONDS)
            earlier, size = size, os.stat(path).st_size
            if earlier == size > before:
                return
    except OSError:
        return  # it has gone
