"""What Linux says each thread is doing: running, waiting for a time, or waiting for good."""

from __future__ import annotations

from io import FileIO
from sys import byteorder, modules
from time import CLOCK_MONOTONIC, CLOCK_REALTIME

from pytest_raceprobe.system.unpatched import os, time

FOR_EVER = float("inf")
IS_AVAILABLE = os.uname().sysname == "Linux"
OUR_THREADS_NAME = b"raceprobe"

# The calls that wait, by their numbers on each architecture.
WAITING_CALLS = {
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
_COUNT_AT = {"poll": 1, "ppoll": 1, "select": 0, "pselect": 0}  # of the descriptors
_ESTABLISHED = "01"
_SET_PTRACER = 0x59616D61
_FUTEX_WAIT_BITSET, _FUTEX_CLOCK_REALTIME, _TIMER_ABSTIME = 9, 256, 1
# Where only the fact of a sleep can be seen, it's taken to end about this soon.
_UNSEEN_SLEEP_SECONDS = 0.02


class ThreadState:
    """One thread at one moment."""

    __slots__ = ("futex", "is_running", "is_sleep", "is_unseen", "tid", "wakes_at")

    def __init__(self, tid: int, is_running: bool) -> None:
        self.tid = tid
        self.is_running = is_running  # or waiting for a CPU or a disk
        # By the monotonic clock. Where the timeout is relative, this is the latest it can be.
        self.wakes_at = FOR_EVER
        self.futex = 0  # the address of the lock that it waits on
        self.is_sleep = False  # it waits for the time alone, and not for something with a timeout
        self.is_unseen = False  # the system hides its call, so it may wake by itself at any time


def read(path: str, size: int = 512, offset: int = 0) -> bytes:
    """Empty if the thread has gone, or the file isn't ours to read."""
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            return os.pread(fd, size, offset)
        finally:
            os.close(fd)
    except (OSError, OverflowError):
        return b""


def read_all(path: str) -> str:
    """Empty if the process has gone, or the file isn't ours to read."""
    try:
        with FileIO(path) as file:
            return file.readall().decode(errors="replace")
    except OSError:
        return ""


def show_calls_to(pid: int) -> None:
    """Yama shows a process's calls to its ancestors alone, and a child that a template or a server
    has forked doesn't descend from its supervisor. Those have ctypes, so it's imported for none."""
    if IS_AVAILABLE and (ctypes := modules.get("ctypes")) is not None:
        ctypes.pythonapi["prctl"](_SET_PTRACER, ctypes.c_ulong(pid), 0, 0, 0)


def thread_name(pid: int, tid: int) -> bytes:
    return read(f"/proc/{pid}/task/{tid}/comm")


def name_this_thread() -> None:
    """Let others tell that it's ours."""
    try:
        with FileIO("/proc/thread-self/comm", "w") as file:
            file.write(OUR_THREADS_NAME)
    except OSError:
        return  # there's no /proc for them to look in either


def thread_ids(pid: int) -> list[int]:
    """Empty if the process has gone, and on systems without /proc."""
    try:
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []


def children(pid: int, tid: int) -> list[int]:
    return list(map(int, read(f"/proc/{pid}/task/{tid}/children", 4096).split()))


def cpu_seconds(pid: int, tid: int) -> float:
    return int(read(f"/proc/{pid}/task/{tid}/schedstat").partition(b" ")[0] or 0) / 1e9


def threads(pid: int) -> list[ThreadState]:
    return list(filter(None, (thread(pid, tid, traced=True) for tid in thread_ids(pid))))


def has_exited(pid: int) -> bool:
    """Whether all of a process's threads have ended, and so its sockets are closed."""
    return len(thread_ids(pid)) <= 1 and thread(pid, pid, timed=False) is None


def thread(pid: int, tid: int, *, timed: bool = True, traced: bool = False) -> ThreadState | None:
    """Return None if it has ended. Without `timed`, it says only whether the thread runs.

    A thread that may be `traced` takes a second look, since it shows a call while stopped at it.
    """
    folder = f"/proc/{pid}/task/{tid}"
    words = read(f"{folder}/syscall").split()
    state = ThreadState(tid, words[:1] == [b"running"])
    if state.is_running or (traced and _letter(folder) in (b"t", b"R")):
        state.is_running = True
        return state
    # Most threads are in a call that only waits, and then one file has told all.
    if not (words and int(words[0]) in WAITING_CALLS):
        letter = _letter(folder)
        if letter in (b"", b"Z", b"X"):
            return None
        state.is_running = letter in (b"R", b"D")
        # Yama lets a process see the calls of its descendants alone.
        state.is_unseen = letter == b"S" and not words
        if timed and state.is_unseen and b"nanosleep" in read(f"{folder}/wchan"):
            state.wakes_at = time.clock_gettime(CLOCK_MONOTONIC) + _UNSEEN_SLEEP_SECONDS
            state.is_sleep = True
    elif timed:
        _add_wait(state, folder, words)
    elif WAITING_CALLS[int(words[0])] == "futex":
        state.futex = int(words[1], 16)
    return state


def _letter(folder: str) -> bytes:
    return read(f"{folder}/stat").rpartition(b") ")[2][:1]


def _add_wait(state: ThreadState, folder: str, words: list[bytes]) -> None:
    now = time.clock_gettime(CLOCK_MONOTONIC)
    call = WAITING_CALLS.get(int(words[0]), "")
    args = [int(word, 16) for word in words[1:]]
    state.futex = args[0] if call == "futex" else 0
    if call in _MILLISECONDS_AT:
        milliseconds = args[_MILLISECONDS_AT[call]] & 0xFFFFFFFF
        if milliseconds < 1 << 31:
            state.wakes_at = now + milliseconds / 1000
    elif call and (address := args[_TIMESPEC_AT[call]]):
        data = read(f"{folder}/mem", 16, address)
        fraction = int.from_bytes(data[8:], byteorder) / (1e6 if call == "select" else 1e9)
        seconds = int.from_bytes(data[:8], byteorder) + fraction
        clock = _clock_of_deadline(call, args)
        state.wakes_at = now + seconds - (0.0 if clock is None else time.clock_gettime(clock))
    # Nothing can end a poll of no descriptors early.
    polls_nothing = call in _COUNT_AT and not args[_COUNT_AT[call]] & 0xFFFFFFFF
    state.is_sleep = state.wakes_at < FOR_EVER and (call.endswith("nanosleep") or polls_nothing)


def _clock_of_deadline(call: str, args: list[int]) -> int | None:
    """None where the timeout is a length of time."""
    if call == "futex" and args[1] & 127 == _FUTEX_WAIT_BITSET:
        return CLOCK_REALTIME if args[1] & _FUTEX_CLOCK_REALTIME else CLOCK_MONOTONIC
    if call == "clock_nanosleep" and args[1] & _TIMER_ABSTIME:
        return CLOCK_REALTIME if args[0] == CLOCK_REALTIME else CLOCK_MONOTONIC
    return None


def _open_files(pid: int) -> list[str]:
    """List what a process's descriptors lead to, other than its standard streams."""
    found = []
    try:
        names = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        names = []
    for name in names:
        try:
            found += [os.readlink(f"/proc/{pid}/fd/{name}")] if int(name) > 2 else []
        except OSError:
            continue  # it has been closed
    return found


def sockets(pid: int) -> set[str]:
    """Return the inodes of a process's sockets."""
    return {target[8:-1] for target in _open_files(pid) if target.startswith("socket:[")}


def has_started_a_gpu_driver() -> bool:
    """Whichever library did it. To ask NVML about the GPUs opens neither of these."""
    return not {"/dev/nvidia-uvm", "/dev/kfd"}.isdisjoint(_open_files(os.getpid()))


def tcp_sockets() -> dict[str, tuple[str, str, str]]:
    """Return each TCP socket's own address, its peer's and its state, by its inode."""
    tables = (read_all(f"/proc/net/{table}").splitlines()[1:] for table in ("tcp", "tcp6"))
    rows = (row.split() for table in tables for row in table)
    return {rest[5]: (local, remote, state) for _, local, remote, state, *rest in rows}


def has_outside_peer(inodes: set[str]) -> bool:
    """Whether one of these sockets has a TCP connection whose other end is none of them."""
    rows = [row for inode, row in tcp_sockets().items() if inode in inodes]
    ports = {local.rpartition(":")[2] for local, _, _ in rows}
    return any(
        state == _ESTABLISHED and remote.rpartition(":")[2] not in ports
        for _, remote, state in rows
    )
