"""What the engine needs of whatever runs a test: real processes, or the simulator."""

from typing import Protocol

from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.diagnose.stacks import Locator
from pytest_raceprobe.execution.time_limit import TimeLimit
from pytest_raceprobe.model.schedule import Schedule


class TrialsMustStop(Exception):
    """A failure has left what the trials share unusable, so no later trial would count."""

    def __init__(self, reason: str, culprit: Outcome | None = None) -> None:
        """`culprit` is that failure, if it's yet to be counted."""
        super().__init__(reason)
        self.culprit = culprit


class Executor(Protocol):
    """Runs one test, once for each call of `run`."""

    limit: TimeLimit
    locator: Locator
    has_older_actors: bool  # threads or processes that are older than the trials are at work

    @property
    def has_copies(self) -> bool:
        """Whether experiments run in copies of the process, each from the same state."""

    @property
    def runs_in_place(self) -> bool:
        """Whether they run in the process that later tests will run in."""

    @property
    def why_in_place(self) -> str | None:
        """Why they do, if they were meant to run in copies."""

    @property
    def real_time_reason(self) -> str | None:
        """Why no run can be on the trial clock, whatever its schedule says."""

    @property
    def left_stuck_threads(self) -> bool: ...

    def now(self) -> float:
        """Read the clock by which the engine shares out its time."""

    def run(self, schedule: Schedule, *, is_counted: bool) -> Outcome:
        """Run the test. Only a counted run's traceback is ever read."""

    def may_be_echo(self, outcome: Outcome) -> bool:
        """Whether an earlier failure may have caused this one. If so, its wreck is cleared away."""

    def undo_failure(self) -> None:
        """Put what the runs share in this process back as it was before any was provoked."""

    def excuse(self, identity: str, is_excused: bool) -> None:
        """Say whether an exception in a thread is usual for the test, and so fails no trial."""

    def end_templates(self) -> None:
        """Start all later children cold."""

    def why_cold(self) -> str:
        """Say why no child has started warm, if none has."""

    def notes(self) -> tuple[str, ...]:
        """Say what wasn't reached, and what was left running."""

    def close(self) -> None: ...
