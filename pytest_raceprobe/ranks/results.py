"""What a test gets back from its ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pytest_raceprobe.diagnose.evidence import Incident


@dataclass(frozen=True)
class RankResult:
    """How one rank ended. A negative `exitcode` is the signal that killed it."""

    rank: int
    value: Any = None
    exception: BaseException | None = None
    exitcode: int | None = None
    stdout: str = ""
    stderr: str = ""
    seconds: float = 0.0


class RankFailure(Exception):
    """A rank raised, died or exited non-zero. `rank` is the first to fail; `results` has all."""

    __module__ = "pytest_raceprobe"

    def __init__(
        self, message: str = "", rank: int = 0, results: Sequence[RankResult] = ()
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.results = list(results)
        # For the diagnosis of a trial.
        self._pids: tuple[int, ...] = ()
        self._deaths: tuple[Incident, ...] = ()
        self._frames: Sequence[Any] = ()  # copies of the first rank's, for --pdb
