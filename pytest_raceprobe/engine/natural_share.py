"""Decides how many of a test's trials are natural."""

from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.model.seeds import NATURAL_EVERY


class NaturalShare:
    """A fifth of the trials, or beside provoked ones that are much quicker, a fifth of the time."""

    def __init__(self) -> None:
        self._is_by_time = self._has_skipped = False
        self._natural_seconds = self._all_seconds = self._latest_natural_seconds = 0.0

    def is_due(self, by_count: bool) -> bool:
        if not self._is_by_time:
            return by_count
        ahead = self._latest_natural_seconds / 2
        return NATURAL_EVERY * (self._natural_seconds + ahead) <= self._all_seconds + ahead

    def add(self, outcome: Outcome, seconds: float) -> None:
        self._all_seconds += seconds
        if outcome.schedule.provoked:
            is_quicker = outcome.evidence.skipped > 0 and 2 * seconds < self._latest_natural_seconds
            self._is_by_time = outcome.warm > 0 or is_quicker or self._has_skipped
            self._has_skipped |= is_quicker
        else:
            self._natural_seconds += seconds
            self._latest_natural_seconds = seconds
