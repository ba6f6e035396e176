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


def _as_text(entry: Entry) -> str:
    return json.dumps(codec.entry_to_json(entry))  # ASCII, so a byte a character


def _separator(entries_before: int) -> str:
    return ",\n" if entries_before else "\n"


class PartialReport:
    """A report file that is valid after every test, for the cost of writing that test alone.

    `tests` is its last key, so one write puts an entry over the closing brackets, and closes
    them again. An error in writing is left for the final report to meet, and to tell.
    """

    def __init__(self, path: Path, header: Report) -> None:
        self._path = str(path)
        self._texts: dict[int, str] = {}  # of the entries, by key, in the file's order
        self._end = self._size = 0
        # A pipe or a terminal can't be written twice.
        is_stream = files.standard_stream(path) is not None
        self._is_usable = not is_stream and (path.is_file() or not path.exists())
        data = codec.report_to_json(replace(header, unfinished=True))
        del data["tests"]
        opening = json.dumps(data).removesuffix("}") + ', "tests": ['
        self._is_usable = self._write(0, opening, os.O_CREAT | os.O_TRUNC)

    def put(self, key: int, entry: Entry) -> None:
        """Adds a test at the end, in place of any that has the same key."""
        text = _as_text(entry)
        if self._write(*self._place(key, text)):
            self._texts.pop(key, None)
            self._texts[key] = text

    def leave_will(self, root: str, key: int, so_far: Entry) -> None:
        """How the running test is to be reported if it gets stuck where no Python can run."""
        if self._is_usable:
            hang = Finding("stuck", "hang", 1, "hang in native code", traceback=stuck_report.STACKS)
            error, findings = f"{_STUCK}. {ISOLATE_ADVICE}", (*so_far.findings, hang)
            entry = replace(so_far, outcome="failed", error=error, findings=findings)
            offset, text = self._place(key, _as_text(entry))
            stuck_report.leave(root, self._path, offset, text + _TAIL)

    def _place(self, key: int, text: str) -> tuple[int, str]:
        """Return where to write, and what: any entries after this key's, and then its own."""
        moved: list[str] = []
        offset, staying = self._end, len(self._texts)
        for other in reversed(self._texts) if key in self._texts else ():
            staying -= 1
            offset -= len(self._texts[other]) + len(_separator(staying))
            if other == key:
                break
            moved.append(self._texts[other])
        texts = enumerate([*reversed(moved), text], staying)
        return offset, "".join(_separator(number) + one for number, one in texts)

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
