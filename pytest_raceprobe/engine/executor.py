"""What the engine needs of whatever runs a test: real processes, or the simulator."""

from typing import Protocol

from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.diagnose.stacks import Locator
from pytest_raceprobe.execution.time_limit import TimeLimit
from pytest_raceprobe.model.schedule import Schedule


class Executor(Protocol):
    """Runs one test, once for each call of `run`."""

    limit: TimeLimit
    locator: Locator
    has_older_actors: bool  # threads or processes that are older than the trials are at work
    left_stuck_threads: bool

    def now(self) -> float:
        """Read the clock by which the engine shares out its time."""

    def run(self, schedule: Schedule, *, is_counted: bool) -> Outcome:
        """Run the test. Only a counted run's traceback is ever read."""

    def may_be_echo(self, outcome: Outcome) -> bool:
        """Whether an earlier failure may have caused this one. If so, its wreck is cleared away."""

    def excuse(self, identity: str, is_excused: bool) -> None:
        """Say whether an exception in a thread is usual for the test, and so fails no trial."""

    def end_templates(self, *, for_good: bool) -> None:
        """End the interpreters from which children start warm."""

    def catch_up(self) -> None:
        """Wait until real time has come as far as any trial's clock has."""

    def notes(self) -> tuple[str, ...]:
        """Say what wasn't reached, and what was left running."""

    def close(self) -> None: ...
