"""Shares --race-budget among the tests that this process will probe.

The time of one trial is set aside for each test that is still to come, and what is spare is shared.
Tests run one after another, so time goes back only to later ones. For an early test to gain
too, we guess which of the later ones have no concurrency and will stop early. A wrong guess moves
time, and never changes a verdict.
"""

import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass

import pytest

from pytest_raceprobe.engine.pace import Allowance
from pytest_raceprobe.plugin.select.claims import Claim
from pytest_raceprobe.system.clock import now

# In case tests that look sequential aren't, time is kept for this part of them, but never more
# than half as much as the others get.
_CAUTION, _MOST_CAUTION = 0.1, 0.5
# A survey, and a few of the orders that it suggests. With time for fewer, the survey is wasted.
FEWEST_USEFUL_TRIALS = 5
# This part of the budget waits for the last function whose time isn't known, which may be slow.
_FOR_SLOW_SURPRISES = 0.1
# Of the time that is left, the most that is set aside for tests that may be left out.
_MOST_FOR_OPTIONAL = 0.5
# Recorded times are scaled by how this machine compares. At first it's taken to have run this
# part of them at the same pace, so that one odd test moves little.
_ASSUMED_RUN = 0.1
_ROUNDING = 1e-6


@dataclass
class _TestKind:
    """The tests that look concurrent, or those that don't."""

    tests_left: float = 0.0
    weight_left: float = 0.0
    finished: int = 0
    used_it_all: int = 0
    seconds_of_the_rest: float = 0.0

    def demand(self, prior: float) -> tuple[float, float]:
        """Of those to come: the weight that will use all it gets, and the seconds of the others."""
        part = (self.used_it_all + prior) / (self.finished + 1)
        each = self.seconds_of_the_rest / max(1, self.finished - self.used_it_all)
        return part * max(0.0, self.weight_left), (1 - part) * max(0.0, self.tests_left) * each


@dataclass
class _FirstTrials:
    """The first trials that some tests are still to have."""

    recorded_seconds: float = 0.0
    unknown: float = 0.0  # how many have no recorded time

    def add(self, claim: Claim, count: float) -> None:
        self.recorded_seconds += count * (claim.seconds or 0.0)
        self.unknown += count * (claim.seconds is None)


class _Estimates:
    """What first trials will cost, by the records and by those that have run."""

    def __init__(self, claims: Iterable[Claim]) -> None:
        recorded = [claim.seconds for claim in claims if claim.seconds is not None]
        self._recorded = self._really = _ASSUMED_RUN * sum(recorded)
        self._usual = statistics.fmean(recorded or [0.0])
        self.measured_seconds, self.measured = 0.0, 0

    def add(self, claim: Claim, seconds: float) -> None:
        self.measured_seconds += seconds
        self.measured += 1
        self._usual = self.measured_seconds / self.measured
        if claim.seconds is not None:
            self._recorded += claim.seconds
            self._really += seconds

    def seconds(self, trials: _FirstTrials) -> float:
        scale = self._really / self._recorded if self._recorded else 1.0
        return max(0.0, trials.recorded_seconds) * scale + max(0.0, trials.unknown) * self._usual


def _too_slow(claims: Mapping[pytest.Item, Claim], seconds: float) -> set[pytest.Item]:
    """The tests whose recorded times show that their share will be too little to be of use.

    Known ahead, that share goes to all the others, and not only to those that run later.
    """
    rivals = {item: one for item, one in claims.items() if one.is_concurrent}
    spare = seconds - sum(one.seconds or 0.0 for one in claims.values())
    weight = sum(one.weight for one in rivals.values())
    found: set[pytest.Item] = set()
    if any(one.is_optional for one in claims.values()):
        return found  # those are left out altogether, by the order in which they were chosen
    for item in sorted(rivals, key=lambda item: -(rivals[item].seconds or 0) / rivals[item].weight):
        claim = rivals[item]
        useful = (FEWEST_USEFUL_TRIALS - 1) * (claim.seconds or 0.0)
        if claim.seconds and not claim.is_pressing and spare * claim.weight < useful * weight:
            found.add(item)
            weight -= claim.weight
    return found


class Budget:
    """Gives each test its part of the time that is left."""

    def __init__(
        self,
        seconds: float,
        claims: Mapping[pytest.Item, Claim],
        workers: int = 1,
        batch_of: Callable[[pytest.Item], Hashable] = id,
    ) -> None:
        """A worker isn't told ahead which items it will get. It expects an even part of them,
        and the whole of any batch that it has begun."""
        self.seconds, self._claims, self._batch_of = seconds, claims, batch_of
        self._kinds = {True: _TestKind(), False: _TestKind()}
        self._left_in_batch: Counter[Hashable] = Counter(map(batch_of, claims))
        self._required, self._optional = _FirstTrials(), _FirstTrials()
        self._estimates = _Estimates(claims.values())
        self._too_slow = _too_slow(claims, seconds * workers)
        self._untimed = {one.function for one in claims.values() if one.seconds is None}
        for item in claims:
            self._expect(item, 1 / workers)
        self._most_caution = _MOST_CAUTION * self._kinds[True].weight_left
        self._ends: float | None = None
        self._began = self._kept = 0.0

    def seconds_to_limit(self) -> float:
        """What is left beside the first trials of later tests. Below zero if they'll overrun."""
        return (self._ends or 0.0) - now() - self._set_aside

    def _expect(self, item: pytest.Item, count: float) -> None:
        """Add an item to those that are still to come, or take it from them."""
        claim = self._claims[item]
        (self._optional if claim.is_optional else self._required).add(claim, count)
        if item not in self._too_slow:
            self._kinds[claim.is_concurrent].tests_left += count
            self._kinds[claim.is_concurrent].weight_left += count * claim.weight

    @property
    def _set_aside(self) -> float:
        """For one trial of each test that is still to come, and must have one."""
        return self._estimates.seconds(self._required)

    @property
    def least_in_all(self) -> float:
        """The seconds of all the first trials that can't be left out, past and to come."""
        return self._estimates.measured_seconds + self._set_aside

    @property
    def measured(self) -> int:
        return self._estimates.measured

    @property
    def required(self) -> list[pytest.Item]:
        return [item for item, claim in self._claims.items() if not claim.is_optional]

    def take(self, item: pytest.Item) -> float | None:
        """Return the seconds for this item, or None if it's to be left out."""
        self._began = now()
        self._ends = self._ends or self._began + self.seconds
        claim = self._claims[item]
        self._expect(item, -1)
        self._left_in_batch[self._batch_of(item)] -= 1
        available, spare = self._available()
        own = claim.seconds or 0.0
        if claim.is_optional and available <= own:
            return None
        return own + self._share(item, max(0.0, spare - own))

    def allow(self, item: pytest.Item, first_trial: float) -> Allowance:
        """Settle the item's time, now that its first trial has run.

        One whose share is too little to be of use hands it on, unless it's among the first to
        be served: then it takes enough from the later ones.
        """
        claim, estimates = self._claims[item], self._estimates
        estimates.add(claim, first_trial)
        self._untimed.discard(claim.function)
        available, spare = self._available()
        share = self._share(item, spare)
        # The first trial may have paid for imports.
        useful = (FEWEST_USEFUL_TRIALS - 1) * min(first_trial, claim.seconds or first_trial)
        if share < useful:
            if claim.is_pressing or claim.is_optional:  # those come the likeliest first
                share = min(useful, available)
            elif share < spare - _ROUNDING:
                share = 0.0
        once_each = self.least_in_all + estimates.seconds(self._optional)
        rounds = self.seconds / max(_ROUNDING, once_each)
        return Allowance(now() - self._began + share if share else 0.0, rounds)

    def _available(self) -> tuple[float, float]:
        """The seconds that no later test must have, and those that no later test needs at all."""
        available = max(0.0, self.unclaimed - self._set_aside)
        optional = min(_MOST_FOR_OPTIONAL * available, self._estimates.seconds(self._optional))
        return available, available - optional

    def _share(self, item: pytest.Item, left: float) -> float:
        """The item's part of the seconds that are spare."""
        weight, is_concurrent, *_ = self._claims[item]
        concurrent, sequential = self._kinds[True], self._kinds[False]
        if self._estimates.measured and self._untimed and self._required.unknown > _ROUNDING:
            left = max(0.0, left - _FOR_SLOW_SURPRISES * self.seconds)
        expected = max(0.0, concurrent.tests_left) + max(0.0, sequential.tests_left)
        unexpected = max(0.0, self._left_in_batch[self._batch_of(item)] - expected)

        everyone = max(0.0, concurrent.weight_left) + max(0.0, sequential.weight_left)
        even = left * weight / (weight + everyone + unexpected)
        rivals, seconds = concurrent.demand(prior=1)
        # If this one looks sequential and needs the time, so may its like.
        hidden_rivals, more_seconds = sequential.demand(prior=0 if is_concurrent else 1)
        caution = min(_CAUTION * sequential.weight_left, self._most_caution)
        rivals += max(hidden_rivals, caution) + unexpected
        return max(even, (left - seconds - more_seconds) * weight / (weight + rivals))

    def keep(self, seconds: float) -> None:
        """Keep time from the tests that are still to come, or with a negative time give it back."""
        self._kept += seconds

    @property
    def unclaimed(self) -> float:
        """The seconds that are left, and aren't kept for anything."""
        return max(0.0, (self._ends or 0.0) - now() - self._kept)

    def settle(self, item: pytest.Item, *, used_it_all: bool) -> None:
        kind = self._kinds[self._claims[item].is_concurrent]
        kind.finished += 1
        kind.used_it_all += used_it_all
        kind.seconds_of_the_rest += 0 if used_it_all else now() - self._began
