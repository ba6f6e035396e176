"""Keeps the JSON report on disk up to date during the run, in case pytest dies before its end."""

import json
import posix  # and not os, which a wide fixture may have mocked or faked
from pathlib import Path

from pytest_raceprobe.report import codec, files
from pytest_raceprobe.report.model import Entry, Report

_TAIL = b"\n]}\n"


class PartialReport:
    """A report file that is valid after every test, for the cost of writing that test alone.

    `tests` is its last key, so one write puts an entry over the closing brackets, and closes
    them again. An error in writing is left for the final report to meet, and to tell.
    """

    def __init__(self, path: Path, header: Report) -> None:
        self._path = str(path)
        self._last_key: int | None = None
        self._last_began = self._end = self._size = self._entries = 0
        # A pipe or a terminal can't be written twice.
        is_stream = files.standard_stream(path) is not None
        self._is_usable = not is_stream and (path.is_file() or not path.exists())
        data = codec.report_to_json(header) | {"unfinished": True}
        del data["tests"]
        opening = json.dumps(data).removesuffix("}") + ', "tests": ['
        self._is_usable = self._write(0, opening.encode(), posix.O_CREAT | posix.O_TRUNC)

    def put(self, key: int, entry: Entry) -> None:
        """Adds a test, or replaces the last one if it has the same key."""
        is_new = key != self._last_key
        offset = self._end if is_new else self._last_began
        separator = ",\n" if self._entries + is_new > 1 else "\n"
        if self._write(offset, (separator + json.dumps(codec.entry_to_json(entry))).encode()):
            self._last_key, self._last_began = key, offset
            self._entries += is_new

    def _write(self, offset: int, text: bytes, flags: int = 0) -> bool:
        if not self._is_usable:
            return False
        data = (text + _TAIL).ljust(self._size - offset)
        try:
            # Opened each time, since a test may close a descriptor that we kept, and reuse it.
            file = posix.open(self._path, posix.O_WRONLY | flags, 0o666)
            try:
                # Grown first, with white space, so that a full disk can't cut an entry in two.
                room = b" " * (offset + len(data) - self._size)
                if posix.pwrite(file, room, self._size) < len(room):
                    return False
                self._size += len(room)
                posix.pwrite(file, data, offset)
            finally:
                posix.close(file)
        except OSError:
            return False
        self._end = offset + len(text)
        return True
