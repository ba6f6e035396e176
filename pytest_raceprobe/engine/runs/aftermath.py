"""Keeps a failure that we provoked in pytest's own process from failing what runs after it.

Such a failure skips the rest of the test, and with that its clean-up. So a different failure that
comes straight after isn't believed until the test has passed again.
"""

from collections.abc import Callable

from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.engine.executor import Executor, TrialsMustStop

# Natural runs for the test to pass again: by itself, and then once its objects are put back.
_CHANCES = 2


class Aftermath:
    """For one test. It has nothing to do where provoked runs are in other processes."""

    def __init__(self, executor: Executor, run_natural: Callable[[], Outcome]) -> None:
        self._executor, self._run_natural = executor, run_natural
        self._has_passed = self._fails_by_itself = False
        self._provoked: Outcome | None = None  # the latest run, if we made that fail

    def is_tainted(self, outcome: Outcome) -> bool:
        """Whether this run must be made again. If so, the test is sound again by now."""
        found, before = outcome.finding, self._provoked and self._provoked.finding
        if found and before and not (outcome.was_provoked and found.id == before.id):
            self.clear_away()
            return True
        self._has_passed |= found is None and outcome.ran
        self._fails_by_itself |= found is not None and not outcome.schedule.provoked
        # Where it fails by itself, failures in a row tell nothing.
        is_ours = found and self._has_passed and not self._fails_by_itself
        self._provoked = outcome if is_ours and self._executor.runs_in_place else None
        return False

    def clear_away(self) -> None:
        """See to it that the test passes again. Raises TrialsMustStop if it doesn't."""
        provoked, self._provoked = self._provoked, None
        if provoked is None or provoked.finding is None or self._passes():
            return
        self._executor.undo_failure()
        if not self._passes():
            raise TrialsMustStop(
                f"trials stopped: since a pause brought on {provoked.finding.summary}, the test "
                "fails without pauses too, so that failure has left something behind. The later "
                "failures aren't counted. Have a fixture clean up, to go on past such a failure"
            )

    def _passes(self) -> bool:
        return any(self._run_natural().finding is None for _ in range(_CHANCES))
