"""Tells from a native thread's system call whether it has just met another thread or process."""

from errno import EAGAIN

from pytest_raceprobe.system import kernel
from pytest_raceprobe.system.ptrace import Call
from pytest_raceprobe.system.unpatched import os

_CALLS = {
    "x86_64": {
        **dict.fromkeys((1, 20, 44, 46, 307), "sent"),
        **dict.fromkeys((0, 19, 43, 45, 47, 288, 299), "received"),
        157: "prctl",
        24: "yield",
    },
    "aarch64": {
        **dict.fromkeys((64, 66, 206, 211, 269), "sent"),
        **dict.fromkeys((63, 65, 202, 207, 212, 242, 243), "received"),
        167: "prctl",
        124: "yield",
    },
}.get(os.uname().machine, {})
ARE_KNOWN = bool(_CALLS)
_SET_NAME = 15
_FUTEX_WAITS, _FUTEX_WAKES, _FUTEX_OPERATION = (0, 9), (1, 10), 0x7F
_POLLS = ("poll", "ppoll", "select", "pselect", "epoll")


def futex_of(call: Call) -> int:
    """Return the address of the lock or condition that a call is about, or 0."""
    return call.arguments[0] if kernel.WAITING_CALLS.get(call.number) == "futex" else 0


def is_wake(call: Call) -> bool:
    return bool(futex_of(call)) and call.arguments[1] & _FUTEX_OPERATION in _FUTEX_WAKES


def may_be_spin(call: Call, result: int) -> bool:
    """Whether a thread that made only such calls would be going round without ever waiting."""
    is_poll = kernel.WAITING_CALLS.get(call.number) in _POLLS
    return (is_poll and result > 0) or _CALLS.get(call.number) == "yield"


def after(call: Call, result: int, tid: int) -> str | None:
    """Return one of `sites.NATIVE_MOMENTS`. A wait that has only timed out is none."""
    kind = _CALLS.get(call.number) or kernel.WAITING_CALLS.get(call.number)
    if kind == "prctl":
        return "start" if call.arguments[0] == _SET_NAME else None
    if is_wake(call):
        return "waking"
    if kind == "futex":
        is_wait = call.arguments[1] & _FUTEX_OPERATION in _FUTEX_WAITS
        return "woken" if is_wait and result in (0, -EAGAIN) else None
    if kind in _POLLS:
        return "woken" if result > 0 else None
    is_transfer = kind in ("sent", "received") and result >= 0
    return kind if is_transfer and _is_channel(tid, call.arguments[0]) else None


def _is_channel(tid: int, descriptor: int) -> bool:
    """Whether it's a socket, a pipe or an event, and not a file."""
    try:
        return not os.readlink(f"/proc/{tid}/fd/{descriptor & 0xFFFFFFFF}").startswith("/")
    except OSError:
        return False
