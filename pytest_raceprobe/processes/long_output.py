"""Bounds what a trial prints into pytest's capture files, in memory and on disk."""

import contextlib
import mmap
from io import FileIO

from pytest_raceprobe.system.unpatched import os

KEPT_AT_EACH_END = 512 * 1024
_MOST_ON_DISK = 16 << 20
_LIST = "captures"


def ends_of(fd: int) -> str | None:
    """The start and end of a file with the cut marked, or None if it's short enough to keep."""
    size = os.fstat(fd).st_size
    if (cut := size - 2 * KEPT_AT_EACH_END) <= 0:
        return None
    head, tail = (os.pread(fd, KEPT_AT_EACH_END, at) for at in (0, size - KEPT_AT_EACH_END))
    return (head + f"\n[... {cut:,} bytes cut ...]\n".encode() + tail).decode(errors="replace")


def announce(root: str, fds: list[int]) -> None:
    """Tell the janitor which of our descriptors hold captured output."""
    with FileIO(f"{root}/{_LIST}", "w") as file:
        file.write("".join(f"{fd} {os.fstat(fd).st_ino}\n" for fd in fds).encode())


def free_the_middle(root: str, pid: int) -> None:
    """For the janitor: give back the disk under what `ends_of` won't read."""
    with contextlib.suppress(OSError, ValueError), open(f"{root}/{_LIST}") as listed:
        for fd, inode in map(str.split, listed):
            path = f"/proc/{pid}/fd/{fd}"
            if os.stat(path).st_blocks * 512 > _MOST_ON_DISK:
                _free(path, int(inode))


def _free(path: str, inode: int) -> None:
    with FileIO(path, "r+") as file:
        status = os.fstat(file.fileno())
        if (status.st_ino, status.st_nlink) != (inode, 0):
            return  # the descriptor has come to stand for another file
        length = (status.st_size - 2 * KEPT_AT_EACH_END) // mmap.PAGESIZE * mmap.PAGESIZE
        with mmap.mmap(file.fileno(), length, offset=KEPT_AT_EACH_END) as middle:
            middle.madvise(mmap.MADV_REMOVE)
