"""What a run with --race-budget tells one test, and what its tests learn from each other."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from pytest_raceprobe.search.siblings import Siblings


class Allowance(NamedTuple):
    """What a test is given, once its first trials have shown what it costs."""

    seconds: float  # since it began
    owes_trial: bool = False  # it's to have another, even if those seconds are over
    must_search: bool = False  # it's to be provoked, even if natural trials would be more


@dataclass
class SearchCost:
    """How many times a natural trial the first provoked one takes, over the run's tests."""

    natural: float = 0.0
    provoked: float = 0.0

    @property
    def ratio(self) -> float:
        return self.provoked / self.natural if self.natural else 1.0


@dataclass(frozen=True)
class Plan:
    """One test's part in the budget."""

    allow: Callable[[int, float], Allowance]  # is given its trials, and the quickest one's seconds
    siblings: Siblings
    search_cost: SearchCost
    seconds_to_limit: Callable[[], float]  # that the run can spare, if a test overruns its share
