"""Counts how often a cause fails on fresh pairs of runs, with and without its pauses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from pytest_raceprobe.plan import Plan
from pytest_raceprobe.report.model import Finding
from pytest_raceprobe.search.lab import scaled, total_ms

_LEAST_PAIRS = 3
_MISSES_PER_TURN = 2
_STRETCH = 2.5


@dataclass
class Record:
    plan: Plan
    pairs: int = 0
    symptoms: list[Finding] = field(default_factory=list)  # of the paused runs that failed
    control: int = 0  # failures without the pauses

    @property
    def failures(self) -> int:
        return len(self.symptoms)


def with_reserve(plan: Plan, max_ms: float) -> list[Plan]:
    """A plan shortened on a few runs may lie on the edge of its window. So a longer one too."""
    longer = min(max_ms, _STRETCH * total_ms(plan))
    return [plan, scaled(plan, longer)] if longer > total_ms(plan) else [plan]


def confirm(
    plans: Sequence[Plan],
    run_pair: Callable[[Plan], tuple[Finding | None, Finding | None]],
    wanted: int,
    has_time: Callable[[], bool],
) -> Record:
    """The first plan to complete its pairs. One that keeps passing gives way to the next."""
    records = [Record(plan) for plan in plans]
    while True:
        record = min(records, key=lambda one: (one.pairs - one.failures) // _MISSES_PER_TURN)
        paused, plain = run_pair(record.plan)
        record.pairs += 1
        record.symptoms += [paused] if paused else []
        record.control += plain is not None
        if record.pairs >= wanted or (record.pairs >= _LEAST_PAIRS and not has_time()):
            return record
