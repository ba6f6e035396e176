"""What a pytest asks of a new interpreter or a fork for one test, and how that answers."""

import contextlib
import os
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pytest_raceprobe.agent.conditions import hash_seed
from pytest_raceprobe.config.settings import Settings
from pytest_raceprobe.plugin.output.result import ProbeResult
from pytest_raceprobe.plugin.select.selection import Probed
from pytest_raceprobe.plugin.worker import mailbox
from pytest_raceprobe.plugin.worker.watch import Left, Watch
from pytest_raceprobe.report.model import Finding

VARIABLE = "RACEPROBE_ASSIGNMENT"


@dataclass(frozen=True)
class Assignment:
    """Some of one test's trials."""

    folder: str
    file: str  # the test's
    nodeid: str
    settings: Settings
    share: int = 0
    shares: int = 1
    budget: float | None = None
    rechecks: Sequence[Finding] = ()
    seed: int = 0  # the run's
    earlier: tuple[str, ...] = ()  # the ids of tests to run first, unprobed
    watch: Watch | None = None

    def give(self) -> dict[str, str]:
        """Store it, and return the variables by which the interpreter finds it."""
        mailbox.post(f"{self.folder}/assignment", pickle.dumps(self))
        return {VARIABLE: self.folder}

    def applied_to(self, probed: Probed) -> Probed:
        return replace(probed, settings=self.settings, share=self.share, shares=self.shares)

    def answer(self, result: ProbeResult, *, is_last: bool) -> None:
        mailbox.post(f"{self.folder}/answer", pickle.dumps((result.to_text(), is_last)))

    def latest_answer(self) -> tuple[ProbeResult | None, bool]:
        """Return the latest answer, and whether it's the last."""
        try:
            text, is_last = pickle.loads(mailbox.read(f"{self.folder}/answer"))
        except FileNotFoundError:
            return None, False
        return ProbeResult.from_text(text), is_last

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
    folder = os.environ.get(VARIABLE)
    return None if folder is None else pickle.loads(mailbox.read(f"{folder}/assignment"))


def take() -> Assignment | None:
    """Return this process's assignment, and hide it and its seed from the test's children."""
    if (assignment := peek()) is not None:
        del os.environ[VARIABLE]
        os.environ.pop(hash_seed.VARIABLE, None)
    return assignment
