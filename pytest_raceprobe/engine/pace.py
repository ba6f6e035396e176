"""Spends one test's part of --race-budget. With no budget, it changes nothing."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple

from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.model.schedule import NATURAL, Schedule
from pytest_raceprobe.search.portfolio import Portfolio
from pytest_raceprobe.search.siblings import Siblings

# A first survey may use up all the time, so this many natural trials may come before it, within
# this part of the time.
_LEADING_TRIALS, _LEADING_SHARE = 8, 0.25
# Natural trials keep up with plain repetition where provoked ones cost this many times as much,
# but take no more than this part of the time.
_DEAR, _MOST_NATURAL_SHARE = 2.0, 0.5
# A sibling's survey is borrowed if one of this test's own would take this part of its time.
_SURVEY_SHARE = 0.05
# Templates take about two cold runs to load, so they pay only if there's time for more.
_RUNS_THAT_REPAY_TEMPLATES = 3
# Until it has had this many trials, a test has no time to spare for its margin.
_TRIALS_BEFORE_MARGIN = 20


class Allowance(NamedTuple):
    """What a test is given, once its first trial has shown what it costs."""

    seconds: float
    rounds: float  # the trials that plain repetition would give each test


@dataclass(frozen=True)
class Plan:
    """What a run with a budget tells one test."""

    allow: Callable[[float], Allowance]  # is given the seconds of the first trial
    siblings: Siblings
    seconds_to_limit: Callable[[], float]  # that the run can spare, if a test overruns its share


class Pace:
    """Chooses the trials that the search wouldn't, and knows when the time is up."""

    def __init__(self, budget: float | None, plan: Plan | None, portfolio: Portfolio) -> None:
        self.budget, self._plan, self._portfolio = budget, plan, portfolio
        self._rounds = 0.0
        self._actors: frozenset[str] = frozenset()
        self._naturals, self._provoked = _Spent(), _Spent()
        self._borrowed: deque[Schedule] = deque()
        self._has_borrowed = self._is_warm = False

    @property
    def _trials(self) -> int:
        return self._naturals.trials + self._provoked.trials

    @property
    def is_tight(self) -> bool:
        return self._plan is not None and self._trials < _TRIALS_BEFORE_MARGIN

    @property
    def least_seconds(self) -> float:
        """With no more than this left, another trial would overrun by more than it leaves."""
        return (self._provoked.mean or self._naturals.mean) / 2 if self._plan else 0.0

    def add(self, outcome: Outcome, seconds: float) -> None:
        if self._plan is None:
            return
        if not self._trials:
            self.budget, self._rounds = self._plan.allow(seconds)
            self._actors = frozenset(outcome.evidence.lives)
        (self._provoked if outcome.schedule.provoked else self._naturals).add(seconds)
        self._is_warm |= outcome.warm > 0
        if outcome.schedule.provoked:
            self._plan.siblings.learn(outcome.attempt(), self._actors)

    def propose(self, rng: Random, seconds_left: float) -> tuple[Schedule, str]:
        """Return a schedule, and the name of where it came from."""
        if self._plan is None or self.budget is None:
            return self._portfolio.propose(rng)
        if not self._has_borrowed:
            self._borrow(self._plan.siblings, self.budget)
        if self._borrowed:
            schedule, origin = self._borrowed.pop(), "sibling"
        elif self._is_behind_repetition(self.budget):
            return NATURAL, "natural"
        else:
            schedule, origin = self._portfolio.propose(rng)
        repays = self._is_warm or seconds_left > _RUNS_THAT_REPAY_TEMPLATES * self._naturals.mean
        return schedule if repays else replace(schedule, cold=True), origin

    def _borrow(self, siblings: Siblings, budget: float) -> None:
        self._has_borrowed, self._borrowed = True, siblings.failing_schedules()
        survey = siblings.survey_of(self._actors)
        if survey is not None and survey.seconds > _SURVEY_SHARE * budget:
            self._portfolio.observe(survey)

    def _is_behind_repetition(self, budget: float) -> bool:
        naturals, provoked = self._naturals, self._provoked
        after_another = naturals.seconds + naturals.mean
        if not provoked.trials:
            is_owed = naturals.trials + 1 < min(self._rounds, _LEADING_TRIALS)
            return is_owed and after_another <= _LEADING_SHARE * budget
        spent = naturals.seconds + provoked.seconds
        # As it would stand after one more provoked trial.
        is_owed = (self._trials + 1) * budget < self._rounds * min(budget, spent + provoked.mean)
        is_cheap = provoked.mean > _DEAR * naturals.mean
        return is_owed and is_cheap and after_another <= _MOST_NATURAL_SHARE * spent


@dataclass
class _Spent:
    """Some trials, and the time that they took."""

    trials: int = 0
    seconds: float = 0.0

    @property
    def mean(self) -> float:
        return self.seconds / max(1, self.trials)

    def add(self, seconds: float) -> None:
        self.trials += 1
        self.seconds += seconds
