"""Chooses a strategy for each trial, by what each has paid for its time so far."""

import math
import statistics
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from random import Random

from pytest_raceprobe.model.attempt import Attempt
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.search.knowledge import Knowledge
from pytest_raceprobe.search.strategies import FAULTS, STRATEGIES
from pytest_raceprobe.search.strategies.survey import Survey
from pytest_raceprobe.search.strategy import Strategy

# The weight of the latest trial in a strategy's record.
_RECENCY = 0.25
# One that has stopped paying keeps this much of its share, since the blind ones pay seldom.
_LEAST_WORTH = 0.5
# A trial's cost is measured against the usual one's plus this, or any pause would seem dear.
_USUAL_PAUSE_SECONDS = 0.05
# A test whose code can't be traced gives no survey, however often one is tried.
_MOST_FIRST_SURVEYS = 2
# In strides. The larger a strategy's share, the sooner its first turn comes.
_FIRST_TURN = 1.5
# Trials before the insides of torch and multiprocessing are recorded. The least gives the blind
# strategies a round, and the most is for conflicts that can be neither turned nor proved ordered.
_LEAST_SHALLOW, _MOST_SHALLOW = 20, 100


@dataclass
class _Account:
    """One strategy's record."""

    strategy: Strategy
    due: float  # when its next turn comes, as in stride scheduling
    paid: float = 1.0  # how often its recent trials showed something new

    @property
    def stride(self) -> float:
        return 1 / (self.strategy.share * max(_LEAST_WORTH, self.paid))


class Portfolio:
    """The search for one test."""

    def __init__(
        self, knowledge: Knowledge, names: Collection[str] = (), faults: Collection[str] = ()
    ) -> None:
        self.knowledge = knowledge
        self._survey = Survey(knowledge)
        chosen = [kind(knowledge) for kind in STRATEGIES if not names or kind.name in names]
        chosen += [kind(knowledge) for kind in FAULTS if kind.name in faults]
        self._accounts = [_Account(strategy, _FIRST_TURN / strategy.share) for strategy in chosen]
        self._proposer: _Account | None = None
        self._clock = 0.0
        self._surveys = self._proposals = 0
        self._seconds: deque[float] = deque(maxlen=15)
        self._failures: set[str | None] = {None}

    def propose(self, rng: Random) -> tuple[Schedule, str]:
        """Return a schedule, and the name of the strategy that it came from."""
        self._proposer = None
        if not self.knowledge.surveys and self._surveys < _MOST_FIRST_SURVEYS:
            self._surveys += 1
            return self._survey.propose(rng), Survey.name
        self._proposals += 1
        if self._is_time_to_go_deep():
            self.knowledge.is_deep = True
            return self.knowledge.schedule(records="all"), Survey.name
        for account in sorted(self._accounts, key=lambda account: account.due):
            if (schedule := account.strategy.propose(rng)) is not None:
                self._proposer = account
                self._clock = account.due = max(account.due, self._clock)
                return schedule, account.strategy.name
        # Any pause here would find races, and the chosen strategies would get the credit.
        return Schedule(records="nothing"), "nothing to try"

    def _is_time_to_go_deep(self) -> bool:
        """Whether the rest has been searched, and so what the surveys have left out is next."""
        knowledge = self.knowledge
        if knowledge.is_deep or not any(survey.is_shallow for survey in knowledge.surveys):
            return False
        is_done = knowledge.pairs <= knowledge.both_ways | knowledge.ordered
        return self._proposals > (_LEAST_SHALLOW if is_done else _MOST_SHALLOW)

    def observe(self, attempt: Attempt) -> None:
        lesson = self.knowledge.learn(attempt)
        for account in self._accounts if attempt.schedule.provoked else ():
            account.strategy.observe(lesson)
        proposer, self._proposer = self._proposer, None
        if proposer is not None:
            has_paid = bool(lesson.new_conflicts) or attempt.failure not in self._failures
            proposer.paid += _RECENCY * (has_paid - proposer.paid)
            # Not a natural trial's time, which is far longer where children start warm.
            self._seconds.append(attempt.seconds)
            usual = statistics.median_low(self._seconds) + _USUAL_PAUSE_SECONDS
            proposer.due += proposer.stride * math.sqrt(max(1.0, attempt.seconds / usual))
        self._failures.add(attempt.failure)
