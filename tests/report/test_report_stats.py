import pytest
from hypothesis import given
from hypothesis import strategies as st
from report_samples import counts, seeded
from scipy import stats as scipy_stats

from pytest_raceprobe.report import stats
from pytest_raceprobe.report.model import Counts


def tallies(most):
    return st.integers(1, most).flatmap(lambda n: st.builds(Counts, st.just(n), st.integers(0, n)))


def assert_interval_matches_scipy(failures, trials):
    passes = trials - failures
    low = scipy_stats.beta.ppf(0.025, failures, passes + 1) if failures else 0
    high = scipy_stats.beta.ppf(0.975, failures + 1, passes) if passes else 1
    assert stats.interval(failures, trials) == pytest.approx((low, high), rel=1e-7, abs=0)


def test_no_trials_have_no_interval():
    assert stats.interval(0, 0) is None


@pytest.mark.parametrize("trials", [1, 2, 3, 7, 60, 300])
def test_every_interval_of_a_small_run_matches_scipy(trials):
    for failures in range(trials + 1):
        assert_interval_matches_scipy(failures, trials)


@pytest.mark.parametrize("failures", [0, 1, 2, 1000, 5 * 10**6, 10**7 - 2, 10**7])
def test_intervals_of_ten_million_trials_match_scipy(failures):
    assert_interval_matches_scipy(failures, 10**7)


@seeded
@given(tallies(10**6))
def test_any_interval_matches_scipy(tally):
    assert_interval_matches_scipy(tally.failures, tally.trials)


@seeded
@given(tallies(2000), tallies(2000))
def test_fisher_is_twice_scipys_smaller_tail(first, second):
    table = [[c.failures, c.trials - c.failures] for c in (first, second)]
    tail = min(scipy_stats.fisher_exact(table, side).pvalue for side in ("less", "greater"))
    assert stats.fisher_p(first, second) == pytest.approx(min(1, 2 * tail), rel=1e-6, abs=1e-250)


def test_holm_scales_by_rank_and_never_decreases():
    assert stats.holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


def test_the_advised_trials_decide_and_far_fewer_do_not():
    more = stats.trials_to_decide(counts("2/300"), counts("1/300"), 0.05)

    def p_after(extra):
        trials = 300 + extra
        return stats.fisher_p(*(Counts(trials, round(trials * k / 300)) for k in (2, 1)))

    assert p_after(more) <= 0.05 < p_after(more // 2)


def test_rates_too_close_to_tell_apart_get_no_advice():
    assert stats.trials_to_decide(counts("500000/1000000"), counts("500001/1000000"), 0.05) is None
