"""What one process saw in one trial, kept where the supervisor finds it even after a SIGKILL.

Shared memory and not a descriptor: a child that closes all its descriptors and opens others would
have our records land in its own files.
"""

from __future__ import annotations

from errno import EINVAL
from io import BufferedReader, FileIO
from marshal import dumps, loads

from pytest_raceprobe.agent.session.shared_state import map_file
from pytest_raceprobe.model.records import KINDS, Note
from pytest_raceprobe.system.unpatched import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Record = tuple[Any, ...]  # one of `model.records`

_SIZE = 16 << 20  # sparse, so only what's written takes room
# Room is taken this far ahead, for other threads' records and for the note that there is no more.
_MARGIN = 8 << 10
# Linux 5.14. It fails where a write to a hole would raise SIGBUS, which is when the disk is full.
_MADV_POPULATE_WRITE = 23


class MemoryLog:
    """For pytest's own process, which reads it itself."""

    def __init__(self) -> None:
        self.records: list[Record] = []

    def write(self, record: Record) -> None:
        self.records.append(record)


class FileLog:
    """For every other process. Raises OSError if there's no room for it."""

    def __init__(self, path: str) -> None:
        self._memory = map_file(path, _SIZE, create=True)
        self._room, self._pid = 0, os.getpid()
        self._is_full = False
        self._grow(2 * _MARGIN)

    def write(self, record: Record) -> None:
        # A fork shares the memory but not the position in it, so it would write over other records.
        # It runs traced code, such as other libraries' hooks, before it has a log of its own.
        if self._is_full or os.getpid() != self._pid:
            return
        data = _packed(record)
        needed = self._memory.tell() + len(data) + _MARGIN
        if needed > _SIZE:
            data = self._last_note("its log was full")
        elif needed > self._room:
            try:
                self._grow(min(_SIZE, needed + self._room))
            except OSError:
                data = self._last_note("the temporary folder was full")
        try:
            # One call, so that threads can't interleave.
            self._memory.write(len(data).to_bytes(4, "little") + data)
        except ValueError:
            return  # another thread took the last of the room

    def _grow(self, size: int) -> None:
        try:
            self._memory.madvise(_MADV_POPULATE_WRITE, 0, size)
        except OSError as error:
            if error.errno != EINVAL:  # else this system has no such advice
                raise
        self._room = max(size, self._room)

    def _last_note(self, reason: str) -> bytes:
        self._is_full = True
        return _packed(Note(f"a process wasn't recorded to its end: {reason}"))


def _packed(record: Record) -> bytes:
    return dumps((type(record).__name__, *record), 4)


def read_log(path: str) -> list[Record]:
    plain = []
    try:
        # Not mapped: on a full tmpfs even reading a hole raises SIGBUS.
        with BufferedReader(FileIO(path)) as file:
            while size := int.from_bytes(file.read(4), "little"):
                plain.append(loads(file.read(size)))
    except (OSError, EOFError, ValueError, TypeError):
        pass  # the writer was killed in the middle of a record, or before its first
    return [KINDS[kind](*fields) for kind, *fields in plain]
