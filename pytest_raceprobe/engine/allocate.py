"""Chooses what each of a test's trials is: natural, or provoked under which schedule."""

import random
from dataclasses import dataclass

from pytest_raceprobe.config.settings import Settings
from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.engine.lab import Lab
from pytest_raceprobe.engine.pace import Pace
from pytest_raceprobe.model.schedule import NATURAL, Schedule
from pytest_raceprobe.model.seeds import NATURAL_EVERY, is_natural, seed_for
from pytest_raceprobe.search.knowledge import Knowledge
from pytest_raceprobe.search.strategies.blind.sleeps import random_sleeps

# Of a test's time, once it has a finding. The rest is for explaining that.
TRIALS_SHARE = 0.75
_RUNS_TO_EXPLAIN = 12  # the fewest in which a cause is cut down and confirmed
_PROVOKED_IF_ALONE = 8  # enough to make one actor late for each of its few timers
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


class Allocation:
    """A fifth of the trials are natural, unless their costs or results call for a share of time."""

    def __init__(
        self, test: str, seed: int, settings: Settings, lab: Lab, knowledge: Knowledge, pace: Pace
    ) -> None:
        self._test, self._seed, self._settings = test, seed, settings
        self._lab, self._knowledge, self._pace = lab, knowledge, pace
        self._is_by_time = self._has_skipped = self._has_paused = False
        self._natural, self._provoked = _Side(), _Side()

    def choose(self, index: int, seconds_left: float, *, is_last: bool) -> tuple[Schedule, str]:
        """Return the schedule of the trial with this index, and the name of what chose it."""
        settings, seed, test = self._settings, self._seed, self._test
        if settings.jitter == "pinned":
            replay = settings.replay
            return replay.schedule if replay else Schedule(settings.pauses), "pinned"
        # With copies, only a second natural trial shows that a test can't run twice in one process.
        has_run_once = self._natural.trials == 1 and self._provoked.trials >= NATURAL_EVERY - 1
        is_owed = is_last and has_run_once and self._lab.executor.has_copies
        is_due = is_owed or self._is_natural_due(is_natural(seed, test, index))
        if settings.jitter == "off" or is_due or self._is_too_late_to_explain():
            return NATURAL, "natural"
        rng = random.Random(seed_for(seed, test, index))
        if settings.jitter == "random":
            return random_sleeps(rng), "random"
        return self._pace.propose(rng, seconds_left)

    def _needs_only_seeds(self) -> bool:
        """Whether pauses can do no more: there's one actor, and any timers have had their turn."""
        surveys, settings = self._knowledge.surveys, self._settings
        is_searching = settings.jitter == "auto" and not (
            self._lab.target.faults or settings.strategy
        )
        if not (is_searching and self._lab.is_alone and surveys):
            return False
        return not surveys[0].timers or self._provoked.trials >= _PROVOKED_IF_ALONE

    def _is_too_late_to_explain(self) -> bool:
        """The end of a test's time is kept for explaining what the search has just found."""
        duration, provoked = self._settings.duration, self._provoked
        if not (duration and self._settings.explains and provoked.trials >= _RUNS_TO_EXPLAIN):
            return False
        needed = _RUNS_TO_EXPLAIN * provoked.seconds / provoked.trials
        return self._lab.share.seconds_left < min(needed, (1 - TRIALS_SHARE) * duration)

    @property
    def natural_seconds(self) -> float:
        return self._natural.seconds / max(1, self._natural.trials)

    def _is_natural_due(self, by_count: bool) -> bool:
        natural, provoked = self._natural, self._provoked
        if self._has_paused and self._needs_only_seeds():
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
