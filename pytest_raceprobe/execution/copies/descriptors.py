"""Cuts a fork off from the connections and files that it shares with its parent.

What a copy sent down the user's database connection, or read from a pipe, couldn't be taken back.
So it has none of them. A test that needs one fails in a copy, and is then run in place.
"""

import contextlib
import fcntl
import stat
from collections.abc import Iterable

from pytest_raceprobe.system.unpatched import os


def set_apart(kept: Iterable[int]) -> dict[int, int]:
    """Leave only the standard streams and `kept` shared. Return the offsets of files being read."""
    shared = {_identity(fd) for fd in (0, 1, 2, *kept)}
    offsets = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # one of them was the listing's own
            kind, flags = os.fstat(fd).st_mode, fcntl.fcntl(fd, fcntl.F_GETFL)
            if _identity(fd) in shared or (stat.S_ISCHR(kind) and not os.isatty(fd)):
                continue
            access = flags & (os.O_ACCMODE | os.O_APPEND)
            if not (stat.S_ISREG(kind) or stat.S_ISDIR(kind)) or access & os.O_RDWR:
                disconnect(fd)
            elif access == os.O_WRONLY:
                _replace(fd, os.devnull, os.O_WRONLY)
            else:
                # Opened anew, it has an offset of its own, and holds none of the parent's locks.
                offsets[fd] = os.lseek(fd, 0, os.SEEK_CUR)
                _replace(fd, f"/proc/self/fd/{fd}", access)
    return offsets


def rewind(offsets: dict[int, int]) -> None:
    for fd, offset in offsets.items():
        with contextlib.suppress(OSError):
            os.lseek(fd, offset, os.SEEK_SET)


def disconnect(fd: int) -> None:
    """Keep the number taken, by a descriptor that can be closed and nothing else."""
    _replace(fd, "/", os.O_PATH)


def _replace(fd: int, path: str, flags: int) -> None:
    new = os.open(path, flags)
    os.dup2(new, fd, inheritable=os.get_inheritable(fd))
    os.close(new)


def _identity(fd: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(fd)
    except OSError:
        return None
    return status.st_dev, status.st_ino
