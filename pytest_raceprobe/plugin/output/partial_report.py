"""Keeps the JSON report on disk up to date during the run, in case pytest dies before its end."""

import json
from dataclasses import replace
from pathlib import Path

from pytest_raceprobe.processes import stuck_report
from pytest_raceprobe.processes.janitor import ISOLATE_ADVICE
from pytest_raceprobe.report import codec, files
from pytest_raceprobe.report.model import Entry, Finding, Report
from pytest_raceprobe.system.unpatched import os

_TAIL = "\n]}\n"
_STUCK = "a trial hung beyond reach in native code, and pytest was killed"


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
        data = codec.report_to_json(replace(header, unfinished=True))
        del data["tests"]
        opening = json.dumps(data).removesuffix("}") + ', "tests": ['
        self._is_usable = self._write(0, opening, os.O_CREAT | os.O_TRUNC)

    def put(self, key: int, entry: Entry) -> None:
        """Adds a test, or replaces the last one if it has the same key."""
        offset, text = self._place(key, entry)
        if self._write(offset, text):
            self._entries += key != self._last_key
            self._last_key, self._last_began = key, offset

    def leave_will(self, root: str, key: int, so_far: Entry) -> None:
        """How the running test is to be reported if it gets stuck where no Python can run."""
        if self._is_usable:
            hang = Finding("stuck", "hang", 1, "hang in native code", traceback=stuck_report.STACKS)
            error, findings = f"{_STUCK}. {ISOLATE_ADVICE}", (*so_far.findings, hang)
            entry = replace(so_far, outcome="failed", error=error, findings=findings)
            offset, text = self._place(key, entry)
            stuck_report.leave(root, self._path, offset, text + _TAIL)

    def _place(self, key: int, entry: Entry) -> tuple[int, str]:
        is_new = key != self._last_key
        separator = ",\n" if self._entries + is_new > 1 else "\n"
        text = separator + json.dumps(codec.entry_to_json(entry))  # ASCII, so a byte a character
        return self._end if is_new else self._last_began, text

    def _write(self, offset: int, text: str, flags: int = 0) -> bool:
        if not self._is_usable:
            return False
        data = (text + _TAIL).ljust(self._size - offset).encode()
        try:
            # Opened each time, since a test may close a descriptor that we kept, and reuse it.
            file = os.open(self._path, os.O_WRONLY | flags, 0o666)
            try:
                # Grown first, with white space, so that a full disk can't cut an entry in two.
                room = b" " * (offset + len(data) - self._size)
                if os.pwrite(file, room, self._size) < len(room):
                    return False
                self._size += len(room)
                os.pwrite(file, data, offset)
            finally:
                os.close(file)
        except OSError:
            return False
        self._end = offset + len(text)
        return True
