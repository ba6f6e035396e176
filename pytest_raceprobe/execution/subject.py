"""What is probed, as `execution` needs to know it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from pytest_raceprobe.diagnose.outcome import Outcome, Result
from pytest_raceprobe.execution.live import Trial


class Copyable(Protocol):
    """The test runner's part in running a test in copies of its process."""

    def set_up(self, trial: Trial) -> Result | None:
        """Set up what the trials share. Return why no trial can run, if none can."""

    def has_changed(self) -> bool:
        """Whether some of that has been torn down since, or a copy has found more to be needed."""

    def has_company(self) -> bool:
        """Whether it has wider fixtures of the project's, or older processes are running."""

    def obstacle(self) -> str | None:
        """Say why a copy can't stand in for this process, by what is known so far."""

    def prepare_in_place(self) -> None:
        """Note how the project's objects are, before a first provoked run in this process."""

    def restore_state(self) -> None: ...

    def owns(self, thread: object) -> bool:
        """Whether an import or one of this test's wider fixtures started that thread."""

    def kept_descriptors(self) -> Collection[int]:
        """List those through which a copy's output comes back."""

    def briefing(self) -> Any:
        """Return what a new copy must know of the trials so far."""

    def enter_copy(self, briefing: Any) -> None: ...

    def leave_copy(self) -> Any:
        """In a copy: return what its trial has left for the test's report."""

    def tear_down_copy(self) -> None:
        """In a copy whose test was cut short: end the fixtures that it has set up."""

    def take_back(self, left: Any, result: Result, *, has_failed: bool) -> Result:
        """Take in what `leave_copy` returned, or None if the copy died, and complete the result."""


@dataclass(frozen=True)
class Subject:
    """A test, or a command."""

    body: Callable[[Trial], Result]
    own_files: Sequence[str]
    focus: Sequence[str]
    root: str
    hosts_test: bool  # its main thread is that of the process that calls `body`
    interrupt: type[BaseException]  # raised in `body` when it hangs
    # Sees each outcome. True if it may only echo an earlier failure, so the trial must run again.
    may_be_echo: Callable[[Outcome], bool] = lambda outcome: False
    copyable: Copyable | None = None
