"""What a pytest asks of a new interpreter or a fork for one test, and how that answers."""

import contextlib
import enum
import math
import os
import pickle
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from pytest_raceprobe.agent.conditions import hash_seed
from pytest_raceprobe.config.settings import Settings
from pytest_raceprobe.plugin import ASSIGNMENT_VARIABLE
from pytest_raceprobe.plugin.output.result import ProbeResult
from pytest_raceprobe.plugin.select.collection import Absent
from pytest_raceprobe.plugin.select.selection import Probed
from pytest_raceprobe.plugin.worker import mailbox
from pytest_raceprobe.plugin.worker.watch import Left, Watch
from pytest_raceprobe.report.model import Finding
from pytest_raceprobe.system import unpatched
from pytest_raceprobe.system.clock import now


class Phase(enum.Enum):
    """What the process is doing, which decides how it may be stopped."""

    STARTING = b""  # it has set nothing up
    FIXTURES = b"fixtures"  # it may be setting them up or tearing them down
    BODY = b"body"  # of a test
    DONE = b"done"  # all is torn down


@dataclass(frozen=True)
class Assignment:
    """Some of one test's trials."""

    file: str  # the test's
    nodeid: str
    settings: Settings
    share: int = 0
    shares: int = 1
    deadline: float = math.inf  # by `now`, which all of a host's processes share
    share_for_trials: float = 1.0  # of that time, if they find nothing. Earlier tests get the rest
    leads: Collection[tuple[str, int]] = ()  # absolute files and lines at which to search first
    rechecks: Sequence[Finding] = ()
    seed: int = 0  # the run's
    earlier: tuple[str, ...] = ()  # the ids of tests to run first, unprobed
    watch: Watch | None = None
    restores_files: bool = False  # what its tests do to the project's files is undone
    selected: frozenset[str] = frozenset()  # those of `earlier` that the user's session selected
    folder: str = ""  # for all that passes between the two processes

    @property
    def output(self) -> str:
        return f"{self.folder}/output"

    def give(self) -> dict[str, str]:
        """Store it, and return the variables by which the interpreter finds it."""
        mailbox.post(f"{self.folder}/assignment", pickle.dumps(self))
        return {ASSIGNMENT_VARIABLE: self.folder}

    def applied_to(self, probed: Probed) -> Probed:
        return replace(probed, settings=self.settings, share=self.share, shares=self.shares)

    def within_deadline(self, probed: Probed) -> tuple[Probed, float | None]:
        """Return the test and its budget, now that its turn has come."""
        left, duration = max(0.001, self.deadline - now()), probed.settings.duration
        if duration is None:
            return probed, left if math.isfinite(left) else None
        return replace(
            probed, settings=replace(probed.settings, duration=min(duration, left))
        ), None

    def answer(self, result: ProbeResult, *, is_last: bool) -> None:
        mailbox.post(f"{self.folder}/answer", pickle.dumps((result.to_text(), is_last)))

    def latest_answer(self) -> tuple[ProbeResult | None, bool]:
        """Return the latest answer, and whether it's the last."""
        try:
            text, is_last = pickle.loads(mailbox.read(f"{self.folder}/answer"))
        except FileNotFoundError:
            return None, False
        return ProbeResult.from_text(text), is_last

    def enter(self, phase: Phase) -> None:
        mailbox.post(f"{self.folder}/phase", phase.value)

    def phase(self) -> Phase:
        try:
            return Phase(mailbox.read(f"{self.folder}/phase"))
        except FileNotFoundError:
            return Phase.STARTING

    def ask_to_stop(self) -> None:
        mailbox.post(f"{self.folder}/stop", b"")

    def stop_if_asked(self) -> None:
        if unpatched.os.access(f"{self.folder}/stop", os.F_OK):
            raise KeyboardInterrupt

    def tell_absent(self, absent: Absent) -> None:
        mailbox.post(f"{self.folder}/absent", pickle.dumps(absent))

    def absent(self) -> Absent:
        with contextlib.suppress(FileNotFoundError):
            absent: Absent = pickle.loads(mailbox.read(f"{self.folder}/absent"))
            return absent
        return Absent()

    def tell_left(self, left: Left) -> None:
        mailbox.post(f"{self.folder}/left", pickle.dumps(left))

    def tell_running(self, nodeid: str) -> None:
        mailbox.add(f"{self.folder}/running", f"\0{nodeid}".encode(errors="replace"))

    def left(self) -> Left:
        with contextlib.suppress(FileNotFoundError):
            left: Left = pickle.loads(mailbox.read(f"{self.folder}/left"))
            return left
        with contextlib.suppress(FileNotFoundError):
            return Left(running=mailbox.read(f"{self.folder}/running").decode().split("\0")[-1])
        return Left()


def peek() -> Assignment | None:
    """Return this process's assignment, if it has one that hasn't been taken."""
    folder = os.environ.get(ASSIGNMENT_VARIABLE)
    return None if folder is None else pickle.loads(mailbox.read(f"{folder}/assignment"))


def take() -> Assignment | None:
    """Return this process's assignment, and hide it and its seed from the test's children."""
    if (assignment := peek()) is not None:
        del os.environ[ASSIGNMENT_VARIABLE]
        os.environ.pop(hash_seed.VARIABLE, None)
    return assignment
