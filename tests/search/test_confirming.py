"""Confirming a cause, against simulated runs."""

import itertools

import pytest

from pytest_raceprobe.plan import Hold, Place, Plan
from pytest_raceprobe.report.model import Finding
from pytest_raceprobe.search.confirm import confirm, with_reserve
from pytest_raceprobe.search.lab import total_ms

FAILED = Finding("id", "error", 1, "it failed")
PLAN = Plan(holds=(Hold("rank1", Place("app", "run", 3), 1, 40),))


def confirmed(short, long, has_time=True):
    """Each pattern has an F for a paused run that fails, and repeats."""
    patterns = {40: itertools.cycle(short), 100: itertools.cycle(long)}

    def run_pair(plan):
        return (FAILED if next(patterns[total_ms(plan)]) == "F" else None), None

    record = confirm(with_reserve(PLAN, 1000), run_pair, 20, lambda: has_time)
    return total_ms(record.plan), record.failures, record.pairs


@pytest.mark.parametrize(
    ("short", "long", "expected"),
    [
        ("F", "F", (40, 20, 20)),
        ("." + "F" * 19, "F", (40, 19, 20)),
        ("F..", "F", (100, 20, 20)),
        ("FFF.", ".", (40, 15, 20)),
        (".", ".", (40, 0, 20)),
    ],
)
def test_a_longer_plan_stands_in_only_for_one_that_keeps_passing(short, long, expected):
    assert confirmed(short, long) == expected


def test_three_pairs_are_run_however_late_it_is():
    assert confirmed("F", "F", has_time=False) == (40, 3, 3)


def test_the_reserve_keeps_within_max_pause():
    assert [total_ms(plan) for plan in with_reserve(PLAN, 60)] == [40, 60]
    assert with_reserve(PLAN, 40) == [PLAN]
    assert with_reserve(Plan(one_cpu=True), 1000) == [Plan(one_cpu=True)]
