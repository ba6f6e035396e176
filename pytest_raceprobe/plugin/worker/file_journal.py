"""Puts the project's files back as they were, after a process that has run only some of the tests.

Tests often work in pairs: one edits a file, and a later one restores it. A search for the test that
matters runs the first without the second. So each file is noted before Python first changes it.

Only what is certain is undone. A file that a command or native code had changed by then is left
alone, since nobody knows any more how it was.
"""

import contextlib
import hashlib
import os
import pickle
import stat
import sys
from typing import Any, NamedTuple

from pytest_raceprobe.plugin.worker import mailbox
from pytest_raceprobe.system import source
from pytest_raceprobe.system.unpatched import os as real_os

_FOLDER = "journal"
_MOST_BYTES = 64 * 2**20  # of one file
# CPython's audit events. For each path that one changes: its argument, and that of its folder.
_CHANGES: dict[str, tuple[tuple[int, int | None], ...]] = {
    "open": ((0, None),),
    "os.truncate": ((0, None),),
    "os.remove": ((0, 1),),
    "os.rmdir": ((0, 1),),
    "os.mkdir": ((0, 2),),
    "os.rename": ((0, 2), (1, 3)),
}


class _Before(NamedTuple):
    """How one path was."""

    path: str
    mode: int | None  # None if there was nothing
    content: bytes = b""
    times: tuple[int, int] = (0, 0)


class Journal:
    """Notes the changes that this process and its forks make below `root`, from now on."""

    def __init__(self, folder: str, root: str) -> None:
        self._own, self._root = f"{folder}/", f"{real_os.path.realpath(root)}/"
        self._folder = f"{folder}/{_FOLDER}"
        real_os.mkdir(self._folder)
        self._began = real_os.stat(self._folder).st_ctime_ns  # by the file system's own clock
        sys.addaudithook(self._on_event)

    def _on_event(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in _CHANGES or (event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        with contextlib.suppress(Exception):  # it must never reach the test
            path, *target = (
                _full_path(args[given], -1 if folder is None else args[folder])
                for given, folder in _CHANGES[event]
            )
            is_known = self._note(path, may_be_removed=True)
            is_folder = real_os.path.isdir(path)
            if target and is_known and is_folder:
                move = (path, target[0], real_os.lstat(path).st_ino)
                mailbox.post(self._entry(path, "move"), pickle.dumps(move))
            if target:  # what is moved there may be removed only if we have a copy
                self._note(target[0], may_be_removed=is_known and not is_folder)

    def _note(self, path: str, *, may_be_removed: bool) -> bool:
        """Return whether it's known how this path was."""
        is_ours = path.startswith(self._own) or "__pycache__" in path or source.is_installed(path)
        if is_ours or not path.startswith(self._root):
            return False
        entry = self._entry(path, "before")
        if not may_be_removed and (noted := _read(entry)) is not None and noted.mode is None:
            real_os.unlink(entry)
        elif not real_os.access(entry, os.F_OK):
            before = self._as_at_first(path)
            if before is not None and (may_be_removed or before.mode is not None):
                mailbox.post(entry, pickle.dumps(before))
        return real_os.access(entry, os.F_OK)

    def _as_at_first(self, path: str) -> _Before | None:
        folder, name = real_os.path.split(path)
        names = self._first_names(folder)
        try:
            status = real_os.lstat(path)
        except FileNotFoundError:
            return _Before(path, None) if names is not None and name not in names else None
        if stat.S_ISDIR(status.st_mode):
            return _Before(path, status.st_mode) if names is not None and name in names else None
        is_unchanged = stat.S_ISREG(status.st_mode) and status.st_ctime_ns < self._began
        if not is_unchanged or status.st_size > _MOST_BYTES:
            return None
        times = (status.st_atime_ns, status.st_mtime_ns)
        return _Before(path, status.st_mode, mailbox.read(path), times)

    def _first_names(self, folder: str) -> list[str] | None:
        """List what a folder held at first, unless it was changed before we came to it."""
        made = _read(self._entry(folder, "before"))
        if made is not None and made.mode is None:
            return []
        entry = self._entry(folder, "names")
        if not real_os.access(entry, os.F_OK):
            is_unchanged = real_os.stat(folder).st_ctime_ns < self._began
            mailbox.post(entry, pickle.dumps(real_os.listdir(folder) if is_unchanged else None))
        names: list[str] | None = pickle.loads(mailbox.read(entry))
        return names

    def _entry(self, path: str, kind: str) -> str:
        return f"{self._folder}/{hashlib.sha256(os.fsencode(path)).hexdigest()}.{kind}"


def _full_path(given: Any, dir_fd: int) -> str:
    path = os.fsdecode(given)
    parent, name = real_os.path.split(path.rstrip("/"))
    parent = parent if dir_fd < 0 else real_os.path.join(f"/proc/self/fd/{dir_fd}", parent)
    return real_os.path.join(real_os.path.realpath(parent), name)


def _read(entry: str) -> _Before | None:
    try:
        before: _Before = pickle.loads(mailbox.read(entry))
    except FileNotFoundError:
        return None
    return before


def undo(folder: str) -> None:
    """In pytest's process, once the other has ended: undo what its journal has, if it kept one."""
    journal = f"{folder}/{_FOLDER}"
    names = os.listdir(journal) if os.path.isdir(journal) else []
    for name in (name for name in names if name.endswith(".move")):
        path, target, inode = pickle.loads(mailbox.read(f"{journal}/{name}"))
        with contextlib.suppress(OSError):
            if not os.path.lexists(path) and os.lstat(target).st_ino == inode:
                os.rename(target, path)
    entries = (_read(f"{journal}/{name}") for name in names if name.endswith(".before"))
    noted = sorted(filter(None, entries), key=lambda before: before.path)
    for before in reversed(noted):
        if before.mode is None:
            with contextlib.suppress(OSError):  # a folder that holds something else stays
                (os.rmdir if os.path.isdir(before.path) else os.unlink)(before.path)
    for before in noted:
        if before.mode is not None:
            with contextlib.suppress(OSError):
                _restore(before, before.mode)


def _restore(before: _Before, mode: int) -> None:
    if stat.S_ISDIR(mode):
        os.mkdir(before.path, stat.S_IMODE(mode))
    elif not os.path.isfile(before.path) or mailbox.read(before.path) != before.content:
        # In place, since the session may have it open.
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
        with open(os.open(before.path, flags, stat.S_IMODE(mode)), "wb") as file:
            file.write(before.content)
        os.utime(before.path, ns=before.times)
