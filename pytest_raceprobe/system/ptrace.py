"""Linux's calls for following another process's threads, as a debugger does.

A thread is followed by the one thread that seized it. When that one ends, for whatever reason, the
kernel lets all of them go, so none can be left stopped.
"""

from __future__ import annotations

import ctypes
import struct
from typing import NamedTuple

from pytest_raceprobe.system.unpatched import os

_CONTINUE, _UNTIL_CALL, _EVENT_MESSAGE = 7, 24, 0x4201
_SEIZE, _INTERRUPT, _LISTEN, _CALL_INFO = 0x4206, 0x4207, 0x4208, 0x420E
_MARKS_CALLS, _FOLLOWS_THREADS = 1, 8
_ALL_THREADS, _ONLY_THIS_TRACER = 0x40000000, 0x20000000
_ENTRY, _RETURN = 1, 2
_CALL_INFO_BYTES, _CALL_AT = 88, 24
# In a wait status: the signal of a stop at a system call, and the events of other stops.
AT_CALL, NEW_THREAD, PLAIN_STOP = 0x85, 3, 128

_ptrace = ctypes.CDLL(None, use_errno=True).ptrace
_ptrace.argtypes, _ptrace.restype = [ctypes.c_long] * 4, ctypes.c_long


class Call(NamedTuple):
    """A system call that a thread is about to make."""

    number: int
    arguments: tuple[int, ...]


def _request(request: int, tid: int, address: int = 0, data: int = 0) -> None:
    """Raises ProcessLookupError if the thread has been killed."""
    if _ptrace(request, tid, address, data) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def seize(tid: int) -> None:
    """Follow a thread and those that it starts. It goes on, and stops only for signals."""
    _request(_SEIZE, tid, 0, _MARKS_CALLS | _FOLLOWS_THREADS)


def interrupt(tid: int) -> None:
    _request(_INTERRUPT, tid)


def resume(tid: int, *, stops_at_calls: bool, signal: int = 0) -> None:
    _request(_UNTIL_CALL if stops_at_calls else _CONTINUE, tid, 0, signal)


def leave_stopped(tid: int) -> None:
    """Have a thread that job control has stopped wait for its SIGCONT."""
    _request(_LISTEN, tid)


def new_thread(tid: int) -> int:
    """Return the id of the thread that this one has just started."""
    message = ctypes.c_ulong()
    _request(_EVENT_MESSAGE, tid, 0, ctypes.addressof(message))
    return message.value


def call_or_result(tid: int) -> Call | int | None:
    """Say what a thread that has stopped at a system call is about to call, or has got back."""
    info = ctypes.create_string_buffer(_CALL_INFO_BYTES)
    _request(_CALL_INFO, tid, len(info), ctypes.addressof(info))
    if info.raw[0] == _ENTRY:
        number, *arguments = struct.unpack_from("7Q", info, _CALL_AT)
        return Call(number, tuple(arguments))
    return int(struct.unpack_from("q", info, _CALL_AT)[0]) if info.raw[0] == _RETURN else None


def next_stop() -> tuple[int, int] | None:
    """Return the id and wait status of a thread that has stopped or ended, if one has."""
    try:
        tid, status = os.waitpid(-1, _ALL_THREADS | _ONLY_THIS_TRACER | os.WNOHANG)
    except ChildProcessError:
        return None
    return (tid, status) if tid else None
