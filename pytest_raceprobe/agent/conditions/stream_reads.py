"""Stands around the reads of stream sockets and pipes, and asks for fewer bytes than are ready.

No byte is lost or held back: the rest stay in the kernel for the next read.
"""

import _socket
import sys
from collections import Counter
from collections.abc import Callable
from fcntl import F_GETFL, fcntl, ioctl
from io import FileIO
from select import POLLIN, poll
from stat import S_ISFIFO
from termios import FIONREAD
from typing import Any
from weakref import WeakSet

from pytest_raceprobe.agent.conditions.condition import Condition
from pytest_raceprobe.agent.host import caller
from pytest_raceprobe.agent.session import state
from pytest_raceprobe.agent.timing import timekeeping
from pytest_raceprobe.model.short_read import EVERY_READ, ShortRead
from pytest_raceprobe.system.unpatched import os, thread

Original = Callable[..., Any]

# POSIX has a pipe deliver a write of up to this in one piece, so a reader may count on it.
_ATOMIC_BYTES = 512
# A megabyte that came a byte at a time would look like a hang.
_MOST_CUTS_AT_A_LINE = 256


class StreamReads:
    """Cuts reads short, in one process of one trial."""

    def __init__(self, condition: Condition) -> None:
        self._condition, self._probe = condition, condition.probe
        self._cut = ShortRead.from_plain(condition.value)
        self._reads: Counter[object] = Counter()  # that could have been cut, by actor
        self._cuts: Counter[object] = Counter()  # by actor and line
        self._peeked: WeakSet[Any] = WeakSet()

    def attach(self) -> None:
        patches = self._probe.patches

        def patch_sockets(module: Any) -> None:
            patches.wrap(module.socket, "recv", self._around_recv)
            patches.wrap(module.socket, "recv_into", self._around_recv_into)

        patches.when_imported("socket", patch_sockets)
        timekeeping.replace(patches, sys.modules["os"], "read", self._around_read)
        timekeeping.replace(patches, FileIO, "read", self._around_read)
        timekeeping.replace(patches, FileIO, "readinto", self._around_readinto)

    def _around_recv(self, recv: Original, socket: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if len(args) in (1, 2) and not kwargs and (size := self._socket_size(socket, *args)):
            return recv(socket, size)
        return recv(socket, *args, **kwargs)

    def _around_recv_into(
        self, recv_into: Original, socket: Any, /, buffer: Any, nbytes: Any = 0, flags: Any = 0
    ) -> Any:
        __tracebackhide__ = True
        room = _room(buffer)
        fits = type(nbytes) is int and nbytes <= room
        size = self._socket_size(socket, nbytes or room, flags) if fits else None
        return recv_into(socket, buffer, size or nbytes, flags)

    def _around_read(self, read: Original, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if len(args) == 2 and not kwargs and (size := self._pipe_size(*args)):
            return read(args[0], size)
        return read(*args, **kwargs)

    def _around_readinto(self, readinto: Original, file: FileIO, buffer: Any, /) -> Any:
        __tracebackhide__ = True
        if size := self._pipe_size(file, _room(buffer)):
            with memoryview(buffer) as view:
                return readinto(file, view.cast("B")[:size])
        return readinto(file, buffer)

    def _may_cut(self, asked: object) -> bool:
        return type(asked) is int and asked > 1 and state.probe_of_this_thread() is self._probe

    def _socket_size(self, socket: Any, asked: Any, flags: Any = 0) -> int | None:
        """Wait as the read would. Return how many bytes it's to ask for, if it's to be cut."""
        __tracebackhide__ = True
        if flags:  # such as MSG_WAITALL
            if flags & _socket.MSG_PEEK:
                self._peeked.add(socket)
            return None
        if socket in self._peeked:  # the reader knows what is there
            self._peeked.discard(socket)
            return None
        if not self._may_cut(asked) or socket.type != _socket.SOCK_STREAM:
            return None
        ready = len(_socket.socket.recv(socket, asked, _socket.MSG_PEEK))
        if socket.getsockopt(_socket.SOL_SOCKET, _socket.SO_RCVLOWAT) > 1:
            return None
        return self._size(ready)

    def _pipe_size(self, file: Any, asked: Any) -> int | None:
        """Wait as the read would. Return how many bytes it's to ask for, if it's to be cut."""
        __tracebackhide__ = True
        if not self._may_cut(asked) or asked <= _ATOMIC_BYTES:
            return None
        try:
            descriptor = file if type(file) is int else FileIO.fileno(file)
            mode, flags = os.fstat(descriptor).st_mode, fcntl(descriptor, F_GETFL)
        except (OSError, TypeError, ValueError, OverflowError):
            return None  # the read itself will say what is wrong
        if not S_ISFIFO(mode) or flags & os.O_WRONLY:
            return None
        if not flags & os.O_NONBLOCK:
            readable = poll()
            readable.register(descriptor, POLLIN)
            readable.poll()
        try:
            ready = int.from_bytes(ioctl(descriptor, FIONREAD, bytes(4)), sys.byteorder)
        except OSError:
            return None  # another thread has closed it
        return self._size(min(ready, asked)) if ready > _ATOMIC_BYTES else None

    def _size(self, ready: int) -> int | None:
        """Count a read that could give `ready` bytes, and record the first cut at each line."""
        if ready < 2:
            return None
        actor, frame = self._probe.actors.get(thread.get_ident()), caller()
        self._reads[actor] += 1
        line = (actor, frame.f_code, frame.f_lineno)
        is_chosen = self._cut.read in (EVERY_READ, self._reads[actor])
        if not is_chosen or self._cuts[line] >= _MOST_CUTS_AT_A_LINE:
            return None
        self._cuts[line] += 1
        size = self._cut.size(ready)
        if self._cuts[line] == 1:
            self._condition.record(self._condition.kind, f"{size} of {ready} bytes")
        return size


def _room(buffer: Any) -> int:
    """How many bytes a buffer takes. It's 0 for one that the read will refuse."""
    try:
        with memoryview(buffer) as view:
            return view.nbytes if view.c_contiguous and not view.readonly else 0
    except (TypeError, ValueError):
        return 0
