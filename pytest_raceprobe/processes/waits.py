"""Tells from /proc who could end a blocked thread's wait: the trial, or somebody outside."""

import _socket
import contextlib
import struct
from collections.abc import Collection, Iterable, Iterator
from enum import IntEnum
from functools import cached_property
from signal import ITIMER_REAL, SIGALRM, getitimer

from pytest_raceprobe.agent.session.shared_state import WAITS_FOR_RANKS, SharedState
from pytest_raceprobe.agent.timing.idleness import threads_of_trial
from pytest_raceprobe.processes import by_id
from pytest_raceprobe.processes.own_psutil import psutil
from pytest_raceprobe.system import kernel
from pytest_raceprobe.system.clock import now
from pytest_raceprobe.system.unpatched import os, thread

# No trial gets longer than this without a limit of the user's, so a longer wait never ends.
LONGEST_TRIAL = 300.0
# The calls that `kernel` doesn't name, since they have no timeout.
_CALLS = {
    "x86_64": {
        **dict.fromkeys((0, 1, 19, 20, 42, 43, 44, 45, 46, 47, 288), "descriptor"),
        **dict.fromkeys((72, 73), "file lock"),
        61: "wait4",
    },
    "aarch64": {
        **dict.fromkeys((63, 64, 65, 66, 202, 203, 206, 207, 211, 212, 242), "descriptor"),
        **dict.fromkeys((25, 32), "file lock"),
        260: "wait4",
    },
}.get(os.uname().machine, {})
# These threads poll for as long as a process group lives, and only pass on what peers send.
_CARRIERS = (b"gloo_tcp_loop", b"pt_tcpstore", kernel.OUR_THREADS_NAME)
_MOST_POLLED = 1024
_TCP_LISTENING, _TCP_CONNECTING = "0A", "02"
# From linux/unix_diag.h: a request for one socket's peer, and where the answer has that.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _SHOW_PEER, _PEER_ATTRIBUTE = 4, 20, 4, 2
_UNIX_DIAG_REQUEST, _ATTRIBUTES_AT = "=IHHIIBBHIII8s", 32


class Waker(IntEnum):
    """Who may end a wait. Of several, the greatest counts."""

    TRIAL = 0  # only another of the trial's threads
    UNSEEN = 1  # the system doesn't let us look
    ANYBODY = 2  # as with a signal, or a socket that listens
    OUTSIDE = 3  # it has asked something outside the trial


class Waits:
    """One look at the waits of a trial's processes."""

    def __init__(self, pids: Collection[int], ignored: Collection[int | None]) -> None:
        """`ignored` are the ids of threads and processes that have no part in the trial."""
        self._pids, self._ignored = set(pids), set(ignored)

    def _threads(self) -> Iterator[tuple[int, kernel.ThreadState]]:
        for pid in self._pids:
            yield from ((pid, one) for one in kernel.threads(pid) if one.tid not in self._ignored)

    def is_for_outside(self, older: Collection[int | None]) -> bool:
        """Whether a thread waits for an answer from outside. An older one counts only by a socket,
        since many a fixture has a thread that reads its server's log for ever."""
        return any(
            self._waker(pid, one.tid, only_sockets=one.tid in older) is Waker.OUTSIDE
            for pid, one in self._threads()
            if not one.is_running
        )

    def are_deadlocked(self, *, at_most: Waker = Waker.TRIAL) -> bool:
        """Whether every thread waits for another of the trial's, with no timeout to speak of."""
        blocked = []
        for pid, one in self._threads():
            is_carrier = kernel.thread_name(pid, one.tid).startswith(_CARRIERS)
            if not is_carrier and (one.is_running or one.wakes_at < now() + LONGEST_TRIAL):
                return False
            blocked.append((pid, one.tid, Waker.ANYBODY if is_carrier else at_most))
        if not blocked or any(_of_alarm(pid) > at_most for pid in self._pids):
            return False
        return all(self._waker(pid, tid) <= most for pid, tid, most in blocked)

    def _waker(self, pid: int, tid: int, *, only_sockets: bool = False) -> Waker:
        words = kernel.read(f"/proc/{pid}/task/{tid}/syscall").split()
        if not words:
            is_paused = b"pause" in kernel.read(f"/proc/{pid}/task/{tid}/wchan")
            return Waker.ANYBODY if is_paused else Waker.UNSEEN
        number = int(words[0]) if words[0].isdigit() else -1
        call = kernel.WAITING_CALLS.get(number) or _CALLS.get(number, "")
        args = [int(word, 16) for word in words[1:]]
        if call in ("futex", "nanosleep", "clock_nanosleep"):
            return Waker.TRIAL
        if call == "wait4":
            return Waker.TRIAL if args[0] in self._pids else Waker.ANYBODY
        if call == "file lock":
            return self._of_file_lock(pid, args[0])
        if (descriptors := _awaited_descriptors(pid, call, args)) is None:
            return Waker.ANYBODY
        targets = (_target(pid, fd) for fd in descriptors)
        targets = (one for one in targets if one.startswith("socket:") or not only_sockets)
        return max(map(self._of_target, targets), default=Waker.TRIAL)

    def _of_file_lock(self, pid: int, fd: int) -> Waker:
        with contextlib.suppress(OSError, IndexError):
            inode = f":{os.stat(f'/proc/{pid}/fd/{fd}').st_ino}"
            rows = [row.split() for row in kernel.read_all("/proc/locks").splitlines()]
            holders = {int(row[4]) for row in rows if row[1] != "->" and row[5].endswith(inode)}
            if holders <= self._pids:
                return Waker.TRIAL
            return Waker.OUTSIDE if any(map(by_id.has_pid, holders - self._pids)) else Waker.ANYBODY
        return Waker.ANYBODY

    def _of_target(self, target: str) -> Waker:
        if target.startswith("pipe:"):
            return Waker.OUTSIDE if target in self._pipes_outside else Waker.TRIAL
        if target.startswith("socket:"):
            return self._of_socket(target[8:-1])
        return Waker.TRIAL if target == "anon_inode:[eventfd]" else Waker.ANYBODY

    def _of_socket(self, inode: str) -> Waker:
        if (row := self._tcp.get(inode)) is not None:
            _, remote, state = row
            if state == _TCP_LISTENING:
                return Waker.ANYBODY
            ours = (self._tcp[one][0] for one in self._sockets & self._tcp.keys())
            is_ours = _port(remote) in map(_port, ours) and state != _TCP_CONNECTING
            return Waker.TRIAL if is_ours else Waker.OUTSIDE
        peer = _unix_peer(int(inode))
        if peer is None:
            return Waker.ANYBODY
        return Waker.TRIAL if str(peer) in self._sockets else Waker.OUTSIDE

    @cached_property
    def _tcp(self) -> dict[str, tuple[str, str, str]]:
        return kernel.tcp_sockets()

    @cached_property
    def _sockets(self) -> set[str]:
        return set().union(*map(kernel.sockets, self._pids))

    @cached_property
    def _pipes_outside(self) -> set[str]:
        """Not those of a forkserver or a resource tracker, which only answer for the trial."""
        pipes: set[str] = set()
        for pid in set(psutil.pids()) - self._pids - self._ignored:
            with contextlib.suppress(psutil.Error):
                if (held := by_id.pipes(pid)) and not by_id.is_helper(psutil.Process(pid)):
                    pipes |= held
        return pipes


def of_trial(shared: SharedState, others: Iterable[int] = ()) -> Waits:
    """Look at all that could take part in the running trial, such as a fixture's idle server.
    `others` are processes of the trial's that may not have signed in."""
    pids = {pid for pid, _ in threads_of_trial(shared, shared.supervisor())}
    return Waits({*pids, *others}, _ignored(shared))


def of_members(shared: SharedState, running: Iterable[psutil.Process]) -> Waits:
    """Look at this process and those that have joined its trial. Their parents only report."""
    pids, parents = {os.getpid()}, set()
    for process in running:
        with contextlib.suppress(psutil.Error):
            parents.add(process.ppid())
            pids.add(process.pid)
    return Waits(pids, _ignored(shared) | (parents - pids))


def _ignored(shared: SharedState) -> set[int]:
    plan = shared.plan()
    ignored = {*plan["unwatched"], *plan["copied_from"], thread.get_native_id()}
    return ignored | {shared.supervisor()} if shared.counters[WAITS_FOR_RANKS] else ignored


def _awaited_descriptors(pid: int, call: str, args: list[int]) -> Iterable[int] | None:
    """None if the call waits for no descriptor."""
    if call == "descriptor":
        return args[:1]
    if call in ("poll", "ppoll"):
        polled = kernel.read(f"/proc/{pid}/mem", 8 * min(args[1], _MOST_POLLED), args[0])
        return [fd for fd, _ in struct.iter_unpack("ii", polled) if fd >= 0] or None
    if call in ("select", "pselect"):
        sets = (kernel.read(f"/proc/{pid}/mem", _MOST_POLLED // 8, at) for at in args[1:3] if at)
        bits = [int.from_bytes(one, "little") for one in sets]
        return [fd for fd in range(args[0] & 0xFFFF) if any(one >> fd & 1 for one in bits)] or None
    if call == "epoll":
        rows = map(str.split, kernel.read_all(f"/proc/{pid}/fdinfo/{args[0]}").splitlines())
        return [int(row[1]) for row in rows if row[:1] == ["tfd:"]]
    return None


def _target(pid: int, fd: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/fd/{fd}")
    except (OSError, OverflowError):
        return ""


def _port(address: str) -> str:
    return address.rpartition(":")[2]


def _unix_peer(inode: int) -> int | None:
    """Ask the kernel for the other end of a Unix socket, which no file of /proc has."""
    size = struct.calcsize(_UNIX_DIAG_REQUEST)
    header = (size, _SOCK_DIAG_BY_FAMILY, 1, 0, 0)
    query = (_socket.AF_UNIX, 0, 0, 0xFFFFFFFF, inode, _SHOW_PEER, b"\xff" * 8)
    with (
        contextlib.suppress(OSError, struct.error),
        contextlib.closing(
            _socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW, _NETLINK_SOCK_DIAG)
        ) as line,
    ):
        line.send(struct.pack(_UNIX_DIAG_REQUEST, *header, *query))
        answer = line.recv(256)
        _, kind, peer = struct.unpack_from("=HHI", answer, _ATTRIBUTES_AT)
        is_answer = struct.unpack_from("=IH", answer)[1] == _SOCK_DIAG_BY_FAMILY
        return peer if is_answer and kind == _PEER_ATTRIBUTE else None
    return None


def _of_alarm(pid: int) -> Waker:
    """Tell whether `signal.alarm` may yet wake a process. No file shows another's timer."""
    if pid == os.getpid():
        return Waker.ANYBODY if 0 < getitimer(ITIMER_REAL)[0] < LONGEST_TRIAL else Waker.TRIAL
    caught = kernel.read_all(f"/proc/{pid}/status").partition("SigCgt:")[2].split()[:1]
    return Waker.UNSEEN if caught and int(caught[0], 16) >> (SIGALRM - 1) & 1 else Waker.TRIAL
