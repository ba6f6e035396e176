"""Reads faulthandler's dumps, and folds the stacks that are the same."""

import os
import re
import signal
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pytest_raceprobe.diagnose.evidence import Evidence, Frames
from pytest_raceprobe.report.model import Frame, Stack
from pytest_raceprobe.system import source

_THREAD = re.compile(r"(Current thread|Thread) 0x([0-9a-f]+)|Stack \(most recent")
_FRAME = re.compile(r'  File "(.*)", line (\d+|\?\?\?) in (.*)')
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_FATAL = "Fatal Python error: "
_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
}
_LAUNCHERS = ("multiprocessing/popen_", "multiprocessing/spawn.py", "multiprocessing/forkserver.py")


class ThreadStack(NamedTuple):
    """Where one thread or task stood. `pid` is 0 in the supervising process."""

    actor: str
    frames: Frames
    pid: int = 0
    ident: int = 0
    is_older: bool = False  # than the trial
    native: tuple[str, ...] = ()


class Dumped(NamedTuple):
    """One thread of a dump."""

    ident: int
    is_current: bool
    frames: Frames


def parse_dump(text: str) -> list[Dumped]:
    threads: list[tuple[int, bool, list[tuple[str, int, str]]]] = []
    for line in text.splitlines():
        if header := _THREAD.match(line):
            threads.append((int(header[2] or "0", 16), header[1] != "Thread", []))
        elif threads and (frame := _FRAME.match(line)):
            file, number, function = (
                _ESCAPE.sub(lambda code: chr(int(code[1][1:], 16)), part) for part in frame.groups()
            )
            number = number if number.isdigit() else "0"
            threads[-1][2].insert(0, (source.real_file(file), int(number), function))
    return [Dumped(*thread) for thread in threads]


def parse_crash(text: str) -> tuple[str, Dumped | None] | None:
    """The signal, and the thread that it struck, unless that one was running no Python."""
    _, fatal, rest = text.partition(_FATAL)
    if not fatal:
        return None
    description = rest.partition("\n")[0].strip()
    struck = next((thread for thread in parse_dump(rest) if thread.is_current), None)
    return _SIGNALS.get(description, description), struck


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def test_frames(frames: Frames) -> Frames:
    """Without our own frames, what a forked child inherited, or pytest's way down to the test."""
    start = 0
    for index, (file, _, function) in enumerate(frames):
        if function in ("call_as_test", "_bootstrap_inner") or "/pluggy/" in file:
            start = index + 1
        elif any(launcher in file for launcher in _LAUNCHERS) and index + 1 < len(frames):
            start = index + 1 if frames[index + 1][2] in ("wrapper", "_bootstrap") else start
    return [frame for frame in frames[start:] if not source.is_harness(frame[0])]


def format_frames(frames: Frames) -> list[str]:
    return [
        f'  File "{file}", line {line}, in {function}\n    {source.line_text(file, line)}'
        for file, line, function in test_frames(frames)
    ]


def _in_counting_order(name: str) -> list[str | int]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


class Locator:
    """Knows which files are the test's own, and how the user would write their paths."""

    def __init__(self, own_files: Sequence[str], root: str) -> None:
        self._own_files = own_files
        self._root = root.rstrip(os.sep) + os.sep
        self.starters: dict[str, tuple[str, int]] = {}  # of each `python -c` program, by its file

    def note_programs(self, evidence: Evidence) -> None:
        for pid, file in evidence.programs.items():
            frames = evidence.starters.get(pid, ())
            in_test = [frame for frame in frames if frame[0] in self._own_files]
            if (frame := self.blame(in_test or frames)) is not None:
                self.starters[file] = frame[:2]

    def is_own(self, file: str) -> bool:
        return source.classify(file, self._own_files, ()) == source.OWN

    def blame(self, frames: Frames) -> tuple[str, int, str] | None:
        """The innermost frame of the test's own code, or failing that the innermost of all."""
        frames = test_frames(frames)
        own = [frame for frame in frames if self.is_own(frame[0])]
        return own[-1] if own else frames[-1] if frames else None

    def short(self, file: str) -> str:
        if file.startswith(source.PROGRAM):
            return "python -c"
        if file.startswith(self._root) and not source.is_installed(file):
            return file.removeprefix(self._root)
        if not file.endswith(".py"):
            return os.path.basename(file)
        packages = source.module_name(file).count(".") + file.endswith("__init__.py")
        return os.sep.join(file.split(os.sep)[-packages - 1 :])

    def where(self, frames: Frames) -> str:
        if (frame := self.blame(frames)) is None:
            return ""
        file, line, _ = frame
        place = f" at {self.short(file)}:{line}"
        if file.startswith(source.PROGRAM):
            place += f" on `{source.line_text(file, line)}`"
        if (starter := self.starters.get(file)) is not None:
            place += f" (started at {self.short(starter[0])}:{starter[1]})"
        return place

    def fold(self, stacks: Iterable[ThreadStack]) -> tuple[Stack, ...]:
        alike: dict[tuple[Frame, ...], list[ThreadStack]] = {}
        for stack in stacks:
            frames = tuple(
                Frame(self.short(file), line, function, source.line_text(file, line))
                for file, line, function in test_frames(stack.frames)
            )
            if frames or stack.native:
                alike.setdefault(frames, []).append(stack)
        return tuple(
            Stack(
                tuple(sorted({stack.actor for stack in same}, key=_in_counting_order)),
                frames,
                next((stack.native for stack in same if stack.native), ()),
            )
            for frames, same in alike.items()
        )
