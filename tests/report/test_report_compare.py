import pytest
from report_samples import counts, entry, report

from pytest_raceprobe.report.runs.compare import compare
from pytest_raceprobe.report.runs.trend import histories, whole_runs

RANDOM = {"jitter": "random", "focus": ["a", "b"], "max_pause": 1.0}


def compared(before, after):
    (comparison,) = compare(report(before), report(after))
    return comparison.verdict, "\n".join(comparison.details)


@pytest.mark.parametrize(
    ("before", "after", "verdict", "detail"),
    [
        ("30/300", "0/300", "better", "natural 30/300 (10%) -> 0/300 (0%), p < 0.0001"),
        ("0/300", "7/300", "worse", "p = 0.015"),
        ("2/300", "1/300", "undecided", "more trials of this kind in each run would decide"),
        ("3/300", "1/100", "undecided", "would show a halving"),
        ("0/300", "0/300", "undecided", "no failures in either run"),
        ("0/300", "0/0", "undecided", "no trials in the later run"),
    ],
)
def test_natural_rates(before, after, verdict, detail):
    found, details = compared(entry(before), entry(after))
    assert found == verdict
    assert detail in details


def test_natural_trials_compare_whatever_the_jitter():
    assert compared(entry("30/60", "9/240"), entry("0/300"))[0] == "better"


def test_a_search_gives_no_rate_to_compare():
    verdict, details = compared(entry("0/60", "0/240"), entry("0/60", "200/240"))
    assert verdict == "undecided"
    assert "provoked 0/240 -> 200/240 not compared" in details


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        (RANDOM, RANDOM, "better"),
        (RANDOM, {**RANDOM, "focus": ("b", "a")}, "better"),
        (RANDOM, {**RANDOM, "focus": ["a"]}, "undecided"),
        (RANDOM, {**RANDOM, "max_pause": 0.1}, "undecided"),
        (RANDOM, {**RANDOM, "jitter": "auto"}, "undecided"),
        ({"jitter": "pinned", "pauses": ["x"]}, {"jitter": "pinned", "pauses": ["x"]}, "better"),
        ({"jitter": "pinned", "pauses": ["x"]}, {"jitter": "pinned", "pauses": ["y"]}, "undecided"),
    ],
)
def test_provoked_rates_compare_only_like_for_like(old, new, verdict):
    before, after = entry("0/60", "40/240", settings=old), entry("0/60", "0/240", settings=new)
    assert compared(before, after)[0] == verdict


def test_a_pause_that_is_no_longer_reached_proves_no_fix():
    pinned = {"jitter": "pinned"}
    after = entry(provoked="0/20", settings=pinned, unreached=("save",))
    assert compared(entry(provoked="20/20", settings=pinned), after)[0] == "undecided"


def test_another_world_size_is_another_rate():
    before = entry("30/300", settings={"world_size": 8})
    after = entry("0/300", settings={"world_size": 2})
    assert compared(before, after) == (
        "undecided",
        "natural rates not compared: world_size was 8, now 2",
    )


def test_worse_on_one_basis_outweighs_better_on_another():
    before = entry("30/60", "0/240", settings=RANDOM)
    assert compared(before, entry("0/60", "40/240", settings=RANDOM))[0] == "worse"


def test_a_run_stopped_by_failures_is_left_out():
    verdict, details = compared(entry("0/300"), entry("5/5", stopped_by="failures"))
    assert verdict == "undecided"
    assert "the later run stopped at failures" in details


def test_many_tests_raise_the_bar():
    others = [entry("0/300", nodeid=f"test_{i}") for i in range(50)]
    first = compare(report(*others, entry("0/300")), report(*others, entry("7/300")))[0]
    assert (first.nodeid, first.verdict) == ("test_a.py::test_a", "undecided")


def test_added_and_removed_tests_are_listed():
    comparisons = compare(report(entry("9/9", nodeid="gone")), report(entry("9/9", nodeid="new")))
    assert {c.nodeid: c.details for c in comparisons} == {
        "new": ["not compared: only in the later run"],
        "gone": ["not compared: only in the earlier run"],
    }


def nights(*tests):
    return [report(*filter(None, [test]), day=day) for day, test in enumerate(tests, 1)]


@pytest.mark.parametrize(
    ("tests", "new"),
    [
        ([entry("0/9"), entry("0/9"), entry("1/9")], True),
        ([entry("0/9"), entry("0/9", "1/9")], True),
        ([None, entry("1/9")], True),
        ([entry("1/9"), entry("0/9"), entry("1/9")], False),
        ([entry("1/1", stopped_by="failures"), entry("1/9")], False),
        ([entry("0/9"), entry("1/9"), None], False),
        ([entry("1/9")], False),
    ],
)
def test_a_new_flake_fails_in_the_latest_run_and_no_earlier_one(tests, new):
    (history,) = histories(nights(*tests)[::-1])
    assert history.new_flake is new


def test_a_trend_leaves_out_what_does_not_compare():
    two, eight = {"settings": {"world_size": 2}}, {"settings": {"world_size": 8}}
    runs = nights(
        entry("5/9", **eight), None, entry("1/1", stopped_by="failures"), entry("2/9", **two)
    )
    (history,) = histories(runs)
    assert [point.counts or point.left_out for point in history.rates["natural"]] == [
        "world_size was 8, now 2",
        "not run",
        "stopped at failures, which inflates a rate",
        counts("2/9"),
    ]


def test_tests_rank_by_natural_and_then_provoked_rate():
    tests = {"clean": ("0/9", "0/9"), "provoked": ("0/9", "8/9"), "natural": ("1/9", "0/9")}
    run = report(*(entry(*rates, nodeid=name) for name, rates in tests.items()))
    assert [history.entry.nodeid for history in histories([run])] == list(tests)[::-1]


def test_shards_become_runs_even_when_every_night_has_one_seed():
    shards = [
        report(entry(f"{day}/50"), day=day, shard=(index, 2)) for index in (1, 2) for day in (1, 2)
    ]
    merged_already = report(entry("2/100"), day=1)
    runs = whole_runs([("name", run) for run in (*shards, shards[0], merged_already)])
    assert [run.tests[0].natural for run in runs] == [counts("2/100"), counts("4/100")]
