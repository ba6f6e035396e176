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
from weakref import WeakValueDictionary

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
        # By id, since a subclass may have no hash.
        self._peeked: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def attach(self) -> None:
        patches = self._probe.patches

        def patch_sockets(module: Any) -> None:
            patches.wrap(module.socket, "recv", self._around_recv)
            patches.wrap(module.socket, "recv_into", self._around_recv_into)

        patches.when_imported("socket", patch_sockets)
        timekeeping.replace(patches, sys.modules["os"], "read", self._around_read)
        timekeeping.replace(patches, FileIO, "read", self._around_file_read)
        timekeeping.replace(patches, FileIO, "readinto", self._around_readinto)

    # Each of these leaves a call that it doesn't understand to the real one, which may refuse it.

    def _around_recv(self, recv: Original, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if len(args) in (2, 3) and not kwargs and (size := self._socket_size(*args)):
            return recv(args[0], size)
        return recv(*args, **kwargs)

    def _around_recv_into(self, recv_into: Original, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        names = ("buffer", "nbytes", "flags")
        if 1 <= len(args) <= 4 and kwargs.keys() <= set(names[len(args) - 1 :]):
            given = dict(zip(names, args[1:], strict=False)) | kwargs
            buffer, nbytes = given.get("buffer"), given.get("nbytes", 0)
            room = _room(buffer)
            fits = type(nbytes) is int and nbytes <= room
            if fits and (size := self._socket_size(args[0], nbytes or room, given.get("flags", 0))):
                return recv_into(args[0], buffer, size)
        return recv_into(*args, **kwargs)

    def _around_read(self, read: Original, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if len(args) == 2 and not kwargs and (size := self._pipe_size(*args)):
            return read(args[0], size)
        return read(*args, **kwargs)

    def _around_file_read(self, read: Original, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        is_plain = len(args) == 2 and not kwargs
        if is_plain and (size := self._pipe_size(_descriptor_to_read(args[0]), args[1])):
            return read(args[0], size)
        return read(*args, **kwargs)

    def _around_readinto(self, readinto: Original, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        is_plain = len(args) == 2 and not kwargs
        if is_plain and (size := self._pipe_size(_descriptor_to_read(args[0]), _room(args[1]))):
            with memoryview(args[1]) as view:
                return readinto(args[0], view.cast("B")[:size])
        return readinto(*args, **kwargs)

    def _may_cut(self, asked: object) -> bool:
        return type(asked) is int and asked > 1 and state.probe_of_this_thread() is self._probe

    def _socket_size(self, socket: Any, asked: Any, flags: Any = 0) -> int | None:
        """Wait as the read would. Return how many bytes it's to ask for, if it's to be cut."""
        __tracebackhide__ = True
        native = _socket.socket  # a subclass's own methods play no part in a read
        if not (issubclass(type(socket), native) and isinstance(flags, int)):
            return None
        if flags:  # such as MSG_WAITALL
            if flags & _socket.MSG_PEEK:
                self._peeked[id(socket)] = socket
            return None
        if self._peeked.pop(id(socket), None) is not None:  # the reader knows what is there
            return None
        if not self._may_cut(asked):
            return None
        try:
            kind = native.getsockopt(socket, _socket.SOL_SOCKET, _socket.SO_TYPE)
            least = native.getsockopt(socket, _socket.SOL_SOCKET, _socket.SO_RCVLOWAT)
        except OSError:
            return None  # the read itself will say what is wrong
        if kind != _socket.SOCK_STREAM or least > 1:
            return None
        return self._size(len(native.recv(socket, asked, _socket.MSG_PEEK)))

    def _pipe_size(self, descriptor: Any, asked: Any) -> int | None:
        """Wait as the read would. Return how many bytes it's to ask for, if it's to be cut."""
        __tracebackhide__ = True
        if type(descriptor) is not int or not self._may_cut(asked) or asked <= _ATOMIC_BYTES:
            return None
        try:
            mode, flags = os.fstat(descriptor).st_mode, fcntl(descriptor, F_GETFL)
        except (OSError, ValueError, OverflowError):
            return None  # the read itself will say what is wrong
        if not S_ISFIFO(mode) or flags & os.O_WRONLY:
            return None
        # On a named pipe that has never had a writer, `poll` waits and a read doesn't.
        if not flags & os.O_NONBLOCK and not _has_a_name(descriptor):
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


def _descriptor_to_read(file: Any) -> int | None:
    """Return None for what isn't an open, readable file."""
    try:
        return FileIO.fileno(file) if FileIO.readable(file) else None
    except (TypeError, ValueError):
        return None


def _has_a_name(pipe: int) -> bool:
    try:
        return not os.readlink(f"/proc/self/fd/{pipe}").startswith("pipe:")
    except OSError:
        return False


def _room(buffer: Any) -> int:
    """How many bytes a buffer takes. It's 0 for one that the read will refuse."""
    try:
        with memoryview(buffer) as view:
            return view.nbytes if view.c_contiguous and not view.readonly else 0
    except (TypeError, ValueError):
        return 0
