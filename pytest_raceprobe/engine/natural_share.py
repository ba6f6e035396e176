"""Decides which of a test's trials are natural."""

from dataclasses import dataclass

from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.model.seeds import NATURAL_EVERY

_USUAL = 1 / NATURAL_EVERY
# Of the time, where there is nobody to race with, and where pauses only hide the failure.
_IF_ALONE, _IF_BETTER = 0.92, 0.8
_FAILURES_TO_COMPARE = 3


@dataclass
class _Side:
    """The natural trials, or the provoked ones."""

    trials: int = 0
    failures: int = 0
    seconds: float = 0.0
    latest_seconds: float = 0.0


class NaturalShare:
    """A fifth of the trials, unless their costs or results call for a share of the time."""

    def __init__(self) -> None:
        self._is_by_time = self._has_skipped = self._has_paused = False
        self._natural, self._provoked = _Side(), _Side()

    @property
    def provoked_seconds(self) -> float:
        """What a provoked trial takes, on average."""
        return self._provoked.seconds / max(1, self._provoked.trials)

    @property
    def natural_seconds(self) -> float:
        return self._natural.seconds / max(1, self._natural.trials)

    def is_due(self, by_count: bool, *, needs_only_seeds: bool) -> bool:
        natural, provoked = self._natural, self._provoked
        if needs_only_seeds and self._has_paused:
            share = _IF_ALONE
        elif self._fails_more_left_alone():
            share = _IF_BETTER
        elif self._is_by_time:
            share = _USUAL
        else:
            return by_count
        ahead = natural.latest_seconds / 2 if share == _USUAL else 0.0
        return natural.seconds + ahead <= share * (natural.seconds + provoked.seconds + ahead)

    def _fails_more_left_alone(self) -> bool:
        natural, provoked = self._natural, self._provoked
        is_known = natural.failures >= _FAILURES_TO_COMPARE and provoked.trials > 0
        return is_known and natural.failures / natural.trials > provoked.failures / provoked.trials

    def add(self, outcome: Outcome, seconds: float) -> None:
        side = self._provoked if outcome.schedule.provoked else self._natural
        side.trials += 1
        side.failures += outcome.finding is not None
        side.seconds += seconds
        side.latest_seconds = outcome.seconds  # without the making of a snapshot
        if outcome.schedule.provoked:
            is_quicker = outcome.evidence.skipped > 0 and 2 * seconds < self._natural.latest_seconds
            self._is_by_time = outcome.warm > 0 or is_quicker or self._has_skipped
            self._has_skipped |= is_quicker
            self._has_paused |= outcome.was_provoked
