"""Shares --race-budget among the tests that this process will probe.

Every test is owed a few trials, as far as there is time for all to have as many. What is left is
shared evenly, by the tests' weights. Tests run one after another, so the cost of later ones is
taken from their records, or else from the tests that have run.
"""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

import pytest

from pytest_raceprobe.engine.plan import Allowance
from pytest_raceprobe.plugin.select.claims import Claim
from pytest_raceprobe.report.model import FEWEST_TRIALS, FEWEST_TRIALS_TO_SEARCH
from pytest_raceprobe.system.clock import now

# In case tests that look sequential aren't, this part of them is expected to use its time, but
# never more than half as many as look concurrent.
_CAUTION, _MOST_CAUTION = 0.1, 0.5


@dataclass
class _Kind:
    """The tests that look concurrent, or those that don't, and so may stop early."""

    weight_to_come: float = 0.0
    finished: int = 0
    used_it_all: int = 0

    def rivals(self, prior: float) -> float:
        """Return the weight of those to come that will use all the time that they get."""
        return max(0.0, self.weight_to_come) * (self.used_it_all + prior) / (self.finished + 1)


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
        self._kinds = {True: _Kind(), False: _Kind()}
        self._left_in_batch: Counter[Hashable] = Counter(map(batch_of, claims))
        self._to_come = 0.0
        # Of those to come that must run: the recorded seconds, and how many have no record.
        self._recorded = self._unrecorded = 0.0
        for item in claims:
            self._expect(item, 1 / workers)
        self._most_caution = _MOST_CAUTION * self._kinds[True].weight_to_come
        self.costs: list[float] = []  # of one trial of each test that has run
        recorded = [claim.seconds for claim in claims.values() if claim.seconds is not None]
        self._usual, self._spread = statistics.fmean(recorded or [0.0]), 0.0  # of those
        self._ends: float | None = None
        self._began = self._kept = 0.0

    def _expect(self, item: pytest.Item, count: float) -> None:
        """Add an item to those that are still to come, or take it from them."""
        claim = self._claims[item]
        self._to_come += count
        self._kinds[claim.is_concurrent].weight_to_come += count * claim.weight
        if not claim.is_optional:
            self._recorded += count * (claim.seconds or 0.0)
            self._unrecorded += count * (claim.seconds is None)

    @property
    def required(self) -> list[pytest.Item]:
        return [item for item, claim in self._claims.items() if not claim.is_optional]

    @property
    def unclaimed(self) -> float:
        """The seconds that are left, and aren't kept for anything."""
        return max(0.0, (self._ends or 0.0) - now() - self._kept)

    def later_round(self, guess: float = 0.0) -> float:
        """Return the seconds for one trial of each later test that must have one.

        Where costs differ, it allows for one standard deviation more than they are likely to be.
        """
        unrecorded = max(0.0, self._unrecorded)
        usual = self._usual or guess
        return max(0.0, self._recorded) + unrecorded * usual + math.sqrt(unrecorded) * self._spread

    def seconds_to_limit(self) -> float:
        """What is left beside the first trials of later tests. Below zero if they'll overrun."""
        return (self._ends or 0.0) - now() - self.later_round()

    def take(self, item: pytest.Item) -> float | None:
        """Return the seconds for this item, or None if it's to be left out."""
        self._began = now()
        self._ends = self._ends or self._began + self.seconds
        self._expect(item, -1)
        self._left_in_batch[self._batch_of(item)] -= 1
        claim, available = self._claims[item], self.unclaimed - self.later_round()
        own = claim.seconds or 0.0
        if claim.is_optional and available <= own:
            return None
        return own + self._part(item) * max(0.0, available - own)

    def allow(self, item: pytest.Item, trials: int, cost: float) -> Allowance:
        """Settle an item's time after one of its first trials, of which the quickest took `cost`.

        One trial says little, since it may have paid for imports. So a second is granted on the
        hope that it will take what other tests' do.
        """
        claim, spent = self._claims[item], now() - self._began
        hoped = cost if trials > 1 else min(cost, claim.seconds or self._usual)
        # The tests that were chosen for an edit come the likeliest first, so each is searched well.
        is_first = claim.is_pressing or claim.is_optional
        fewest = FEWEST_TRIALS_TO_SEARCH if is_first else FEWEST_TRIALS
        later, left = self.later_round(hoped), self.unclaimed
        if is_first:
            is_fair = hoped + later < left
        else:  # all can have about as many, or they take no more than its even part of the time
            is_fair = (trials + 0.5) * later + hoped / 2 < left
            is_fair |= (trials + 1) * hoped < self._part(item) * left and later < left
        is_owed = trials < fewest and is_fair
        own = max(spent, FEWEST_TRIALS * cost) if trials < FEWEST_TRIALS else spent
        # Costs have a long tail, so time for one more like the slowest waits to the end.
        slowest = max(self.costs, default=0.0) - self._usual if self._unrecorded > 0.5 else 0.0
        spare = left + spent - own - FEWEST_TRIALS * (self.later_round(cost) + slowest)
        seconds = own + self._part(item) * spare if spare > 0 else 0.0
        return Allowance(seconds, owes_trial=is_owed, must_search=is_first)

    def _part(self, item: pytest.Item) -> float:
        """Return the item's part of the time that is spare."""
        claim, concurrent, sequential = self._claims[item], self._kinds[True], self._kinds[False]
        caution = min(_CAUTION * sequential.weight_to_come, self._most_caution)
        # If this one looks sequential and needs the time, so may its like.
        hidden = sequential.rivals(prior=0 if claim.is_concurrent else 1)
        unexpected = max(0.0, self._left_in_batch[self._batch_of(item)] - max(0.0, self._to_come))
        rivals = concurrent.rivals(prior=1) + max(hidden, caution) + unexpected
        return claim.weight / (claim.weight + rivals)

    def keep(self, seconds: float) -> None:
        """Keep time from the tests that are still to come, or with a negative time give it back."""
        self._kept += seconds

    def settle(self, item: pytest.Item, cost: float | None, *, used_it_all: bool) -> None:
        kind = self._kinds[self._claims[item].is_concurrent]
        kind.finished += 1
        kind.used_it_all += used_it_all
        if cost is not None:
            self.costs.append(cost)
            self._usual = statistics.fmean(self.costs)
            squares = statistics.fmean([one * one for one in self.costs])
            self._spread = math.sqrt(max(0.0, squares - self._usual**2))
