"""The statistics behind every verdict. Their error rates are worked out exactly, not sampled."""

import itertools
from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_raceprobe.experiment import shrink
from pytest_raceprobe.experiment.budget import Budget, OutOfTime
from pytest_raceprobe.experiment.compare import (
    MOST_PAIRS,
    Answer,
    Arm,
    compare,
    look_for,
    next_arm,
    passes_to_beat,
    runs_to_rule_out,
    weigh,
)
from pytest_raceprobe.report.model import Counts

ENDLESS = Budget(lambda: 0.0)
quick = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def chance_of_more(rate_a, rate_b):
    """Follow every way that a comparison can go."""
    a, b, more, undecided = Arm(bool), Arm(bool), 0.0, {(0, 0): 1.0}
    while (arm := next_arm(a, b)).trials < MOST_PAIRS:
        arm.trials += 1
        rate, later = rate_a if arm is a else rate_b, defaultdict(float)
        for (of_a, of_b), chance in undecided.items():
            later[of_a, of_b] += chance * (1 - rate)
            later[of_a + (arm is a), of_b + (arm is b)] += chance * rate
        undecided = {}
        for (of_a, of_b), chance in later.items():
            if chance > 1e-7:
                answer = weigh(Counts(a.trials, of_a), Counts(b.trials, of_b))
                more += chance * (answer is Answer.MORE)
                undecided |= {(of_a, of_b): chance} if answer is Answer.UNDECIDED else {}
    return more


@pytest.mark.parametrize("rate", [0.05, 0.3, 0.5, 0.9])
def test_equal_rates_are_told_apart_at_most_once_in_a_hundred(rate):
    assert chance_of_more(rate, rate) <= 0.01


@pytest.mark.parametrize(("a", "b"), [(1, 0), (1, 1 / 3), (0.9, 1 / 3), (1, 0.6), (0.5, 0)])
def test_a_clear_difference_is_shown(a, b):
    assert chance_of_more(a, b) >= 0.95


def test_four_pairs_are_enough_and_one_failed_control_refutes_nothing():
    assert weigh(Counts(3, 3), Counts(3, 0)) is Answer.UNDECIDED
    assert weigh(Counts(4, 4), Counts(4, 0)) is Answer.MORE
    assert weigh(Counts(5, 5), Counts(1, 1)) is Answer.UNDECIDED
    assert weigh(Counts(30, 30), Counts(30, 30)) is Answer.NO_MORE


@pytest.mark.parametrize("period", range(2, 9))
def test_a_test_that_fails_every_nth_run_favours_neither_arm(period):
    for first in range(period):
        runs = itertools.count(first)
        a, b = (Arm(lambda runs=runs: next(runs) % period == 0) for _ in range(2))
        assert compare(a, b, ENDLESS) is not Answer.MORE


def test_without_time_nothing_is_decided_and_it_can_be_taken_up_again():
    a, b = Arm(lambda: True), Arm(lambda: False)
    short = Budget(lambda: 0.0, lambda: 5 - a.trials - b.trials)
    assert compare(a, b, short) is Answer.UNDECIDED
    assert look_for(Arm(lambda: False), 3, short) is None
    assert (compare(a, b, ENDLESS), a.trials, b.trials) == (Answer.MORE, 4, 4)


def test_passes_are_needed_until_luck_is_under_one_in_twenty():
    # One failure in 21 runs falls on the first 1/21 of the time, and one in 20 on it 1/20.
    assert passes_to_beat(Counts(1, 1)) == 20
    assert passes_to_beat(Counts(100, 10)) == 34


@quick
@given(st.floats(0.001, 0.999))
def test_a_rate_is_ruled_out_in_the_fewest_runs(rate):
    runs = runs_to_rule_out(rate)
    assert (1 - rate) ** runs <= 0.01 + 1e-12 < (1 - rate) ** (runs - 1) + 2e-12


def test_a_part_of_a_budget_ends_with_the_whole():
    time, ends = [0.0], [10.0]
    whole = Budget(lambda: time[0], lambda: ends[0] - time[0])
    half, floored = whole.part(0.5), whole.part(0.1, least=4)
    time[0], ends[0] = 1.0, 3.0
    assert (half.seconds_left, floored.seconds_left) == (2, 3)
    with pytest.raises(OutOfTime):
        half.require(2)


@quick
@given(st.floats(0.01, 20), st.floats(0.5, 2))
def test_the_least_lateness_is_found_from_a_rough_guess(least, error):
    found = shrink.least(lambda seconds: seconds >= least, error * least, 60)
    assert found == pytest.approx(least, rel=2 * shrink.PRECISION, abs=shrink.FINEST_SECONDS)
