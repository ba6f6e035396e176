"""Decides whether a failure is the trial's own, or the wreck that an earlier failure left."""

from dataclasses import dataclass, field

from pytest_raceprobe.diagnose.outcome import Outcome

# One rebuild that changes an outcome may be luck. After this many, every failure gets one.
_STRIKES = 2


@dataclass
class Echoes:
    """For processes that are kept between trials. Making them anew is slow, so a failure is
    taken to do them no harm once that has been seen: a trial passed after it, or failed in the
    same way on new processes as on the old."""

    last_failure: str | None = None  # the id of one that no pass has followed yet
    _harmless: set[tuple[str, bool]] = field(default_factory=set)  # to natural or provoked trials
    _doubted: tuple[str, bool, str | None] | None = None
    _strikes: int = 0

    def may_be_echo(self, outcome: Outcome) -> bool:
        """If so, run the trial again on new processes, and pass that outcome to `count`."""
        if self.last_failure is None or (outcome.ran and outcome.finding is None):
            return False
        key = (self.last_failure, outcome.schedule.provoked)
        if key in self._harmless and outcome.ran and not outcome.hung:
            return False
        self._doubted = (*key, outcome.finding.id if outcome.finding else None)
        self.last_failure = None
        return True

    def count(self, outcome: Outcome) -> bool:
        """Returns whether the next trial needs new processes."""
        found = outcome.finding.id if outcome.finding else None
        doubted, self._doubted = self._doubted, None
        if doubted is not None and doubted[2] == found:
            self._harmless.add(doubted[:2])
        elif doubted is not None:
            self._strikes += 1
        elif found is None and outcome.ran and self.last_failure is not None:
            self._harmless |= {(self.last_failure, False), (self.last_failure, True)}
        is_broken = found is not None and (outcome.hung or self._strikes >= _STRIKES)
        self.last_failure = None if is_broken else found
        return is_broken
