"""Runs plans for the explanation of one finding, and remembers how each did."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from pytest_raceprobe.plan import Plan

# Safely under the 100 ms from which a pause may be outlasting a timer of the test's.
SHORT_MS = 80.0
SHORTEST_MS = 0.5
_MOST_RUNS = 2500


class Run(NamedTuple):
    is_hit: bool  # it failed as the finding does
    failed: bool  # in any way
    seconds: float
    paused_ms: float
    paused_actors: frozenset[str] = frozenset()

    @property
    def fails_when_short(self) -> bool:
        return self.is_hit and self.paused_ms <= SHORT_MS + 1


class OutOfTime(Exception):
    pass


def total_ms(plan: Plan) -> float:
    return sum(hold.ms for hold in plan.holds)


def rounded(ms: float) -> float:
    return float(f"{ms:.2g}")


def scaled(plan: Plan, total: float) -> Plan:
    factor = total / total_ms(plan)
    holds = (replace(hold, ms=rounded(hold.ms * factor)) for hold in plan.holds)
    return replace(plan, holds=tuple(holds))


class Lab:
    def __init__(self, run: Callable[[Plan], Run], time_left: Callable[[], float]) -> None:
        self._run, self._time_left = run, time_left
        self._budget = time_left()
        self._records: dict[Plan, list[Run]] = {}
        self._failure_seconds = 0.0
        self.runs = 0
        self.fails_when_short = False

    @property
    def share_left(self) -> float:
        return self._time_left() / self._budget

    def _try(self, plan: Plan) -> Run:
        if self._time_left() <= 0 or self.runs >= _MOST_RUNS:
            raise OutOfTime
        self.runs += 1
        run = self._run(plan)
        self._records.setdefault(plan, []).append(run)
        if run.is_hit:
            self._failure_seconds = run.seconds
        self.fails_when_short |= run.fails_when_short
        return run

    def hits(self, plan: Plan) -> int:
        return sum(run.is_hit for run in self._records.get(plan, ()))

    def rate(self, plan: Plan) -> float:
        """Pulled towards a quarter, so that one lucky run ranks below nine in ten."""
        return (self.hits(plan) + 0.5) / (len(self._records.get(plan, ())) + 2)

    def paused_actors(self, plan: Plan) -> set[str]:
        return {actor for run in self._records.get(plan, ()) for actor in run.paused_actors}

    def promising(self) -> list[Plan]:
        return [plan for plan in self._records if self.hits(plan)]

    def fails_within(self, plan: Plan, tries: int) -> bool:
        return any(self._try(plan).is_hit for _ in range(tries))

    def is_reliable(self, plan: Plan, share: float = 1.0, at_least: int = 1) -> bool:
        """Stops at the first pass, so a plan that does nothing costs one run. How many failures
        it asks for depends on their price: one that waits out a timeout costs a thousand passes."""
        runs = self._records.setdefault(plan, [])
        while True:
            affordable = self._budget / 9 / max(self._failure_seconds, 0.001)
            needed = max(at_least, round(max(2, min(16, affordable)) * share))
            misses = sum(not run.failed for run in runs)
            if runs and (not self.hits(plan) or misses > (len(runs) >= 6) + len(runs) // 20):
                return False
            if len(runs) - misses >= needed + 4 * misses:
                return True
            self._try(plan)
