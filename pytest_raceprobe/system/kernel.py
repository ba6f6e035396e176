"""What Linux says each thread is doing: running, waiting for a time, or waiting for good."""

from __future__ import annotations

from io import FileIO
from sys import byteorder
from time import CLOCK_MONOTONIC, CLOCK_REALTIME

from pytest_raceprobe.system.unpatched import os, time

FOR_EVER = float("inf")
IS_AVAILABLE = os.uname().sysname == "Linux"

# The calls that wait, by their numbers on each architecture.
_CALLS = {
    "x86_64": {
        7: "poll",
        23: "select",
        35: "nanosleep",
        128: "sigtimedwait",
        202: "futex",
        230: "clock_nanosleep",
        232: "epoll",
        270: "pselect",
        271: "ppoll",
        281: "epoll",
    },
    "aarch64": {
        22: "epoll",
        72: "pselect",
        73: "ppoll",
        98: "futex",
        101: "nanosleep",
        115: "clock_nanosleep",
        137: "sigtimedwait",
    },
}.get(os.uname().machine, {})
# Which argument holds the timeout: in milliseconds, or as the address of a timespec.
_MILLISECONDS_AT = {"poll": 2, "epoll": 3}
_TIMESPEC_AT = {
    "nanosleep": 0,
    "clock_nanosleep": 2,
    "sigtimedwait": 2,
    "ppoll": 2,
    "futex": 3,
    "select": 4,
    "pselect": 4,
}
_ESTABLISHED = "01"
_FUTEX_WAIT_BITSET, _FUTEX_CLOCK_REALTIME, _TIMER_ABSTIME = 9, 256, 1
# Where only the fact of a sleep can be seen, it's taken to end about this soon.
_UNSEEN_SLEEP_SECONDS = 0.02


class ThreadState:
    """One thread at one moment."""

    __slots__ = ("futex", "is_running", "is_sleep", "tid", "wakes_at")

    def __init__(self, tid: int, is_running: bool) -> None:
        self.tid = tid
        self.is_running = is_running  # or waiting for a CPU or a disk
        # By the monotonic clock. Where the timeout is relative, this is the latest it can be.
        self.wakes_at = FOR_EVER
        self.futex = 0  # the address of the lock that it waits on
        self.is_sleep = False  # it waits for the time alone, and not for something with a timeout


def _read(path: str, size: int = 512, offset: int = 0) -> bytes:
    """Empty if the thread has gone, or the file isn't ours to read."""
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            return os.pread(fd, size, offset)
        finally:
            os.close(fd)
    except (OSError, OverflowError):
        return b""


def thread_ids(pid: int) -> list[int]:
    """Empty if the process has gone, and on systems without /proc."""
    try:
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []


def children(pid: int, tid: int) -> list[int]:
    return list(map(int, _read(f"/proc/{pid}/task/{tid}/children", 4096).split()))


def cpu_seconds(pid: int, tid: int) -> float:
    return int(_read(f"/proc/{pid}/task/{tid}/schedstat").partition(b" ")[0] or 0) / 1e9


def threads(pid: int) -> list[ThreadState]:
    return [state for tid in thread_ids(pid) if (state := thread(pid, tid)) is not None]


def thread(pid: int, tid: int, *, timed: bool = True) -> ThreadState | None:
    """Return None if it has ended. Without `timed`, it says only whether the thread runs."""
    folder = f"/proc/{pid}/task/{tid}"
    words = _read(f"{folder}/syscall").split()
    state = ThreadState(tid, words[:1] == [b"running"])
    if state.is_running:
        return state
    # Most threads are in a call that only waits, and then one file has told all.
    if not (words and int(words[0]) in _CALLS):
        letter = _read(f"{folder}/stat").rpartition(b") ")[2][:1]
        if letter in (b"", b"Z", b"X"):
            return None
        state.is_running = letter in (b"R", b"D")
        # Yama lets a process see the calls of its descendants alone.
        if timed and letter == b"S" and not words and b"nanosleep" in _read(f"{folder}/wchan"):
            state.wakes_at = time.clock_gettime(CLOCK_MONOTONIC) + _UNSEEN_SLEEP_SECONDS
            state.is_sleep = True
    elif timed:
        _add_wait(state, folder, words)
    elif _CALLS[int(words[0])] == "futex":
        state.futex = int(words[1], 16)
    return state


def _add_wait(state: ThreadState, folder: str, words: list[bytes]) -> None:
    now = time.clock_gettime(CLOCK_MONOTONIC)
    call = _CALLS.get(int(words[0]), "")
    args = [int(word, 16) for word in words[1:]]
    state.futex = args[0] if call == "futex" else 0
    if call in _MILLISECONDS_AT:
        milliseconds = args[_MILLISECONDS_AT[call]] & 0xFFFFFFFF
        if milliseconds < 1 << 31:
            state.wakes_at = now + milliseconds / 1000
    elif call and (address := args[_TIMESPEC_AT[call]]):
        data = _read(f"{folder}/mem", 16, address)
        fraction = int.from_bytes(data[8:], byteorder) / (1e6 if call == "select" else 1e9)
        seconds = int.from_bytes(data[:8], byteorder) + fraction
        clock = _clock_of_deadline(call, args)
        state.wakes_at = now + seconds - (0.0 if clock is None else time.clock_gettime(clock))
        state.is_sleep = call.endswith("nanosleep")


def _clock_of_deadline(call: str, args: list[int]) -> int | None:
    """None where the timeout is a length of time."""
    if call == "futex" and args[1] & 127 == _FUTEX_WAIT_BITSET:
        return CLOCK_REALTIME if args[1] & _FUTEX_CLOCK_REALTIME else CLOCK_MONOTONIC
    if call == "clock_nanosleep" and args[1] & _TIMER_ABSTIME:
        return CLOCK_REALTIME if args[0] == CLOCK_REALTIME else CLOCK_MONOTONIC
    return None


def sockets(pid: int) -> set[str]:
    """Return the inodes of a process's sockets, other than its standard streams."""
    found = set()
    try:
        names = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        names = []
    for name in names:
        try:
            target = os.readlink(f"/proc/{pid}/fd/{name}") if int(name) > 2 else ""
        except OSError:
            continue  # it has been closed
        if target.startswith("socket:["):
            found.add(target[8:-1])
    return found


def has_outside_peer(inodes: set[str]) -> bool:
    """Whether one of these sockets has a TCP connection whose other end is none of them."""
    ports, peers = set(), set()
    for table in ("tcp", "tcp6"):
        try:
            with FileIO(f"/proc/net/{table}") as file:
                rows = [row.split() for row in file.readall().decode().splitlines()[1:]]
        except OSError:
            continue
        for _, local, remote, state, *rest in rows:
            if rest[5] in inodes:
                ports.add(local.rpartition(":")[2])
                peers.update([remote.rpartition(":")[2]] if state == _ESTABLISHED else [])
    return not peers <= ports
