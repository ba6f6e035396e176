"""What a pytest asks of a new interpreter that it starts for one test, and how that answers."""

import os
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from io import BufferedReader, BufferedWriter, FileIO

from pytest_raceprobe.agent import unpatched
from pytest_raceprobe.agent.conditions import hash_seed
from pytest_raceprobe.plugin.result import ProbeResult
from pytest_raceprobe.plugin.selection import Probed
from pytest_raceprobe.report.model import Finding
from pytest_raceprobe.settings import Settings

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

    def give(self) -> dict[str, str]:
        """The variables by which the interpreter finds it."""
        _store(f"{self.folder}/assignment", self)
        return {VARIABLE: self.folder}

    def applied_to(self, probed: Probed) -> Probed:
        return replace(probed, settings=self.settings, share=self.share, shares=self.shares)

    def answer(self, result: ProbeResult, *, is_last: bool) -> None:
        _store(f"{self.folder}/answer", (result.to_text(), is_last))

    def latest_answer(self) -> tuple[ProbeResult | None, bool]:
        """And whether it's the last."""
        try:
            with BufferedReader(FileIO(f"{self.folder}/answer")) as file:
                text, is_last = pickle.load(file)
        except FileNotFoundError:
            return None, False
        return ProbeResult.from_text(text), is_last


def take() -> Assignment | None:
    """This interpreter's, if it has one. The test's children inherit neither it nor its seed."""
    if (folder := os.environ.pop(VARIABLE, None)) is None:
        return None
    os.environ.pop(hash_seed.VARIABLE, None)
    with open(f"{folder}/assignment", "rb") as file:
        assignment: Assignment = pickle.load(file)
    return assignment


def _store(path: str, value: object) -> None:
    with BufferedWriter(FileIO(f"{path}.part", "w")) as file:
        pickle.dump(value, file)
    unpatched.os.rename(f"{path}.part", path)
