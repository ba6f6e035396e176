"""Runs --race-budget for one process: gives each test its plan, and says what won't fit."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

import pytest

from pytest_raceprobe.engine.plan import Allowance, Plan, SearchCost
from pytest_raceprobe.plugin.output.result import ProbeResult
from pytest_raceprobe.plugin.select.budget import Budget
from pytest_raceprobe.plugin.select.claims import function_of
from pytest_raceprobe.report import words
from pytest_raceprobe.report.model import FEWEST_TRIALS_TO_SEARCH, Entry
from pytest_raceprobe.report.text import remarks
from pytest_raceprobe.report.words import option_time
from pytest_raceprobe.search.siblings import Siblings

# With no recorded times, so many first trials are needed to say anything of the rest.
_FEWEST_MEASURED = 3
# An overrun is told if it's more than this part of the budget, and more than this time.
_TOLERANCE, _LEAST_OVERRUN_SECONDS = 0.1, 1.0
_LEAST_RAISE = 1.5  # of a budget that was too small


class Budgeting:
    """Stands between the run and its `Budget`."""

    def __init__(
        self, budget: Budget, tests: Mapping[pytest.Item, pytest.Item], say: Callable[[str], None]
    ) -> None:
        """`tests` has the test of each item, which under xdist may be one of its shares."""
        self._budget, self._tests, self._say = budget, tests, say
        self._function: Hashable = None
        self._siblings, self._search_cost = Siblings(), SearchCost()
        self._cost: float | None = None  # of one trial of the test that is running
        self._required = set(budget.required)
        self._has_warned = False

    def take(self, item: pytest.Item) -> tuple[float, Plan] | tuple[None, None]:
        """Return the item's seconds and its plan, or neither if it's to be left out."""
        if item in self._required:
            self._warn_if_short()
        if (seconds := self._budget.take(item)) is None:
            return None, None
        if (function := function_of(self._tests[item])) != self._function:
            self._function, self._siblings = function, Siblings()
        self._cost = None

        def allow(trials: int, cost: float) -> Allowance:
            self._cost = cost
            return self._budget.allow(item, trials, cost)

        return seconds, Plan(
            allow, self._siblings, self._search_cost, self._budget.seconds_to_limit
        )

    def settle(self, item: pytest.Item, entry: Entry) -> None:
        self._budget.settle(item, self._cost, used_it_all=entry.stopped_by == "time")

    def keep(self, seconds: float) -> None:
        """Keep time for what a test has left to do at the end of the session."""
        self._budget.keep(seconds)

    def take_kept(self, seconds: float) -> float:
        """Return the time for which that much was kept, with any that others have left unused."""
        self._budget.keep(-seconds)
        return self._budget.unclaimed

    def _warn_if_short(self) -> None:
        budget = self._budget
        least, measured = sum(budget.costs) + budget.later_round(), len(budget.costs)
        if self._has_warned or 0 < measured < _FEWEST_MEASURED or least <= budget.seconds:
            return
        self._has_warned = True
        tests = len({self._tests[item] for item in self._required})
        useful = FEWEST_TRIALS_TO_SEARCH * least
        fitting = max(1, int(tests * budget.seconds / useful))
        source = "the first trials so far" if measured else "their recorded times"
        self._say(
            f"one trial each of {words.count(tests, 'test')} can't fit in "
            f"--race-budget={option_time(budget.seconds)}: it takes about {option_time(least)}, "
            f"by {source}. Each still gets that one, so the run will overrun. To probe them, give "
            f"--race-budget={option_time(useful)}, or select about {fitting}"
        )


def left_out(blank: ProbeResult) -> ProbeResult:
    """The result of a test that had no time. With no trial, it's reported as skipped."""
    return replace(blank, entry=replace(blank.entry, stopped_by="time"), phase="setup")


def overrun_lines(budget: float, seconds: float, entries: Sequence[Entry]) -> list[str]:
    if seconds <= budget + max(_LEAST_OVERRUN_SECONDS, _TOLERANCE * budget):
        return []
    firsts = sum(entry.first_trial_seconds or 0.0 for entry in entries)
    return [
        f"--race-budget: the run took {option_time(seconds)}, which is "
        f"{option_time(seconds - budget)} over. The first trials alone took {option_time(firsts)}"
    ]


def shortage_lines(budget: float, workers: int, entries: Sequence[Entry]) -> list[str]:
    """Say which budget would do, if some tests got too little of this one."""
    if not (short := sum(remarks.seconds_needed(entry) > 0 for entry in entries)):
        return []
    needed = sum(
        entry.seconds / entry.trials * remarks.trials_worth(entry)
        for entry in entries
        if entry.trials
    )
    enough = max(_LEAST_RAISE * budget, needed / workers)
    return [
        f"--race-budget: {words.count(short, 'test')} got too little time to be of use. "
        f"About --race-budget={option_time(enough)} would do"
    ]
