"""The statistics behind every verdict. docs/how-it-works/verdicts.md says what each verdict needs.

There are two questions. `compare` asks whether the test fails more often one way than another.
`look_for` asks whether something happens at all, and gives up after a number of runs that follows
from a stated error rate.

`compare` may be stopped at any moment, and taken up again. Its evidence is a ratio: how likely the
results are if A fails more often, averaged over the pairs of rates in `_DIFFERENT`, against how
likely they are under the one common rate that fits them best. If the rates are equal, that ratio
ever reaches 1/alpha with a chance of at most alpha. This is universal inference: Wasserman, Ramdas
and Balakrishnan (2020). Four failures against four passes are enough at 1%.
"""

import contextlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from pytest_raceprobe.experiment.budget import Budget, OutOfTime

# How often a claim may be wrong. That a failure has gone takes far more runs to show, so it has 5%.
ALPHA, ALPHA_OF_ABSENCE = 0.01, 0.05
MOST_PAIRS = 60
_MOST_PASSES = 10**6
# A bit for each pair, the lowest first: AB BA BA AB, and then irregular. So neither a trend nor a
# test that fails every nth run favours one arm.
_B_BEGINS = 0x629F6FD82C07CD6

_RATES = (0.0, 0.05, 0.15, 0.33, 0.5, 0.65, 0.8, 0.95, 1.0)
_LEAST_GAP = 0.14
_UNEQUAL = [(a, b) for a in _RATES for b in _RATES if a - b > _LEAST_GAP]
# Each weight with its two rates. A pinned order mostly fails every time, and its control never.
_DIFFERENT = [(0.4, 1.0, 0.0), *((0.6 / len(_UNEQUAL), a, b) for a, b in _UNEQUAL)]
_EQUAL = [(0.3, 0.0, 0.0), (0.3, 1.0, 1.0), *((0.4 / len(_RATES), rate, rate) for rate in _RATES)]


class Answer(Enum):
    """Whether A fails more often than B."""

    MORE = auto()
    NO_MORE = auto()
    UNDECIDED = auto()


class Counted(Protocol):
    """Some runs, and how many of them failed."""

    @property
    def trials(self) -> int: ...

    @property
    def failures(self) -> int: ...


@dataclass
class Arm:
    """One way to run the test, and its results so far.

    It may start with the counts of earlier runs, if those didn't choose what is being compared.
    """

    fails: Callable[[], object] | None  # makes one fresh run. None if no more can be made
    trials: int = 0
    failures: int = 0

    @property
    def passes(self) -> int:
        return self.trials - self.failures

    @property
    def rate(self) -> float:
        return self.failures / max(1, self.trials)

    def run(self) -> bool:
        assert self.fails is not None
        has_failed = bool(self.fails())
        self.trials += 1
        self.failures += has_failed
        return has_failed


def compare(
    a: Arm,
    b: Arm,
    budget: Budget,
    *,
    alpha: float = ALPHA,
    unless: Callable[[], object] = lambda: False,
) -> Answer:
    """Run both arms by turns until it's clear whether A fails more often than B.

    The answer is UNDECIDED if the time or the runs end first, or if `unless` says to give up.
    """
    with contextlib.suppress(OutOfTime):
        while not unless():
            if (answer := weigh(a, b, alpha)) is not Answer.UNDECIDED:
                return answer
            if (arm := next_arm(a, b)).trials >= MOST_PAIRS:
                break
            budget.require()
            arm.run()
    return Answer.UNDECIDED


def next_arm(a: Arm, b: Arm) -> Arm:
    """Return the one that is behind, or else the one that is to begin the next pair."""
    if a.fails is None or b.fails is None:
        return b if a.fails is None else a
    if a.trials != b.trials:
        return a if a.trials < b.trials else b
    return b if _B_BEGINS >> a.trials & 1 else a


def weigh(a: Counted, b: Counted, alpha: float = ALPHA) -> Answer:
    """Say what the counts show as they stand."""
    different, threshold = _log_chance(_DIFFERENT, a, b), -math.log(alpha)
    common = (a.failures + b.failures) / max(1, a.trials + b.trials)
    if different - _log_chance([(1.0, common, common)], a, b) >= threshold:
        return Answer.MORE
    is_equal = _log_chance(_EQUAL, a, b) - different >= -math.log(ALPHA)
    return Answer.NO_MORE if is_equal else Answer.UNDECIDED


def _log_chance(rates: Iterable[tuple[float, float, float]], a: Counted, b: Counted) -> float:
    logs = [
        math.log(weight) + _log_chance_at(of_a, a) + _log_chance_at(of_b, b)
        for weight, of_a, of_b in rates
    ]
    largest = max(logs)
    return largest + math.log(sum(math.exp(log - largest) for log in logs))


def _log_chance_at(rate: float, counts: Counted) -> float:
    sides = ((rate, counts.failures), (1 - rate, counts.trials - counts.failures))
    return sum(times * (math.log(p) if p else -math.inf) for p, times in sides if times)


def look_for(arm: Arm, runs: int, budget: Budget) -> bool | None:
    """Run until the first failure. Return False once `runs` have passed, or None if time's up."""
    with contextlib.suppress(OutOfTime):
        while not arm.failures and arm.trials < runs:
            budget.require()
            arm.run()
        return arm.failures > 0
    return None


def runs_to_rule_out(rate: float, alpha: float = ALPHA) -> int:
    """Return in how many runs something of this rate is missed with a chance of at most `alpha`."""
    return math.ceil(math.log(alpha) / math.log1p(-rate)) if rate < 1 else 1


def passes_to_beat(before: Counted, alpha: float = ALPHA_OF_ABSENCE) -> int:
    """Return how many runs in a row must pass to show that an earlier failure has gone.

    Its rate is known only from those counts: one failure in n runs needs 19n passes, at 5%.
    """
    too_few, enough = 0, _MOST_PASSES
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        is_enough = chance_of_split(before, Arm(None, middle)) < alpha * (1 - 1e-9)
        too_few, enough = (too_few, middle) if is_enough else (middle, enough)
    return enough


def chance_of_split(a: Counted, b: Counted) -> float:
    """Fisher's exact test, for counts of a fixed size: the chance, if both have one rate, that so
    many of the failures or more fall to A."""
    failures = a.failures + b.failures
    term = tail = math.exp(
        _log_choose(a.trials, a.failures)
        + _log_choose(b.trials, b.failures)
        - _log_choose(a.trials + b.trials, failures)
    )
    for k in range(a.failures, min(failures, a.trials)):
        term *= (a.trials - k) * (failures - k) / ((k + 1) * (b.trials - failures + k + 1))
        tail += term
        if term <= tail * 1e-15:
            break
    return tail


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
