"""Chooses what each of a test's trials is: natural, or provoked under which schedule."""

import math
import random
from collections import deque
from dataclasses import dataclass, replace

from pytest_raceprobe.config.settings import Settings
from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.engine.lab import Lab
from pytest_raceprobe.engine.plan import Allowance, Plan
from pytest_raceprobe.model.schedule import NATURAL, WARM_NATURAL, Schedule
from pytest_raceprobe.model.seeds import NATURAL_EVERY, is_natural, seed_for
from pytest_raceprobe.report.model import FEWEST_TRIALS
from pytest_raceprobe.search.portfolio import Portfolio
from pytest_raceprobe.search.strategies.blind.sleeps import random_sleeps

# Of a test's time, once it has a finding. The rest is for explaining that.
TRIALS_SHARE = 0.75
_RUNS_TO_EXPLAIN = 12  # the fewest in which a cause is cut down and confirmed
_PROVOKED_IF_ALONE = 8  # enough to make one actor late for each of its few timers
_USUAL = 1 / NATURAL_EVERY
# Of the time, where there is nobody to race with, and where pauses only hide the failure.
_IF_ALONE, _IF_BETTER = 0.92, 0.8
_FAILURES_TO_COMPARE = 3
# Templates take about two cold runs to load, so they pay only if there's time for more.
_RUNS_THAT_REPAY_TEMPLATES = 3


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
        self,
        test: str,
        seed: int,
        settings: Settings,
        lab: Lab,
        portfolio: Portfolio,
        plan: Plan | None,
    ) -> None:
        self._test, self._seed, self._settings = test, seed, settings
        self._lab, self._knowledge, self._portfolio = lab, portfolio.knowledge, portfolio
        self._plan, self._borrowed = plan, plan.siblings.failing_schedules() if plan else deque()
        self.allowance: Allowance | None = None  # under a budget, from the first trial on
        self.least_seconds = math.inf  # of any trial
        self._is_warm = False
        self._is_by_time = self._has_skipped = self._has_paused = False
        self._natural, self._provoked = _Side(), _Side()

    def choose(self, index: int, seconds_left: float, *, is_last: bool) -> tuple[Schedule, str]:
        """Return the schedule of the trial with this index, and the name of what chose it."""
        settings, seed, test = self._settings, self._seed, self._test
        if settings.jitter == "pinned":
            replay = settings.replay
            return replay.schedule if replay else Schedule(settings.pauses), "pinned"
        if settings.jitter == "off":
            return self.natural, "natural"
        # With copies, only a second natural trial shows that a test can't run twice in one process.
        has_run_once = self._natural.trials == 1 and self._provoked.trials >= NATURAL_EVERY - 1
        is_owed = is_last and has_run_once and self._lab.executor.has_copies
        is_due = is_owed or self._is_natural_due(is_natural(seed, test, index))
        if is_due or self._is_too_late_to_explain() or self._is_too_dear(seconds_left):
            return self.natural, "natural"
        rng = random.Random(seed_for(seed, test, index))
        if settings.jitter == "random":
            return random_sleeps(rng), "random"
        if self._borrowed:
            return self._borrowed.pop(), "sibling"
        schedule, origin = self._portfolio.propose(rng)
        repays = self._is_warm or seconds_left > _RUNS_THAT_REPAY_TEMPLATES * self.natural_seconds
        return schedule if repays or not self._plan else replace(schedule, cold=True), origin

    @property
    def natural(self) -> Schedule:
        return WARM_NATURAL if self._settings.warm == "all" else NATURAL

    def _is_too_dear(self, seconds_left: float) -> bool:
        """Whether a provoked trial would use up time that a budget owes to further trials."""
        plan, natural, provoked = self._plan, self._natural, self._provoked
        if plan is None or self.allowance is None or self.allowance.must_search:
            return False
        cost = provoked.latest_seconds or plan.search_cost.ratio * self.least_seconds
        owed = max(0, FEWEST_TRIALS - natural.trials - provoked.trials - 1)
        return cost > self.least_seconds and cost + owed * self.least_seconds > seconds_left

    def has_time(self, seconds_left: float) -> bool:
        """Whether another trial is due. Under a budget, one may overrun by as much as it leaves."""
        if self.allowance is None:
            return seconds_left > 0
        return self.allowance.owes_trial or seconds_left > self.least_seconds / 2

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
        self._is_warm |= outcome.warm > 0
        if self._plan is not None:
            self._tell(self._plan, outcome, seconds)
        if outcome.schedule.provoked:
            is_quicker = outcome.evidence.skipped > 0 and 2 * seconds < self._natural.latest_seconds
            is_warmer = outcome.warm > 0 and self._settings.warm != "all"
            self._is_by_time = is_warmer or is_quicker or self._has_skipped
            self._has_skipped |= is_quicker
            self._has_paused |= outcome.was_provoked

    def _tell(self, plan: Plan, outcome: Outcome, seconds: float) -> None:
        if outcome.schedule.provoked and self._provoked.trials == 1 and self._natural.trials:
            plan.search_cost.natural += self.least_seconds
            plan.search_cost.provoked += seconds
        if outcome.finding is not None:
            plan.siblings.learn(outcome.attempt())
        self.least_seconds = min(self.least_seconds, seconds)
        if self.allowance is None or self.allowance.owes_trial:
            trials = self._natural.trials + self._provoked.trials
            self.allowance = plan.allow(trials, self.least_seconds)
