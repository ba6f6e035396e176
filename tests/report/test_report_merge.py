from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from report_samples import MISSING_FILE, counts, entry, finding, report, seeded

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.report.model import STRIP_LIMIT, Counts, Entry, Recheck, Replay, Sites, Xfail
from pytest_raceprobe.report.runs.merge import merge_entries, merge_reports


@st.composite
def parts(draw):
    strip = draw(st.text(".,Ff", max_size=8))
    natural, provoked = strip.count("F"), strip.count("f")
    replay = draw(st.none() | st.builds(Replay, st.just("T"), st.just(20), st.integers(0, 20)))
    found = finding(draw(st.sampled_from("ab")), natural + provoked, natural=natural, replay=replay)
    names = st.lists(st.sampled_from("xyz"), unique=True).map(tuple)
    return Entry(
        nodeid="test_a",
        requested=draw(st.none() | st.just(len(strip))),
        missing=draw(st.sampled_from([0, 0, 3])),
        stopped_by=draw(st.sampled_from(["trials", "time", "failures", "interrupt"])),
        first_failure=strip.lower().find("f") + 1 or None,
        seconds=draw(st.integers(0, 9)),
        natural=Counts(strip.count(".") + natural, natural),
        provoked=Counts(strip.count(",") + provoked, provoked),
        findings=(found,) if found.count else (),
        skipped=draw(st.none() | st.sampled_from("pq")),
        unreached=draw(names),
        sites=Sites(10, draw(st.integers(0, 10))),
        notes=draw(names),
        strip=strip,
        times=draw(st.dictionaries(st.integers(-2, 2), st.integers(1, 5))),
    )


@seeded
@given(parts(), parts(), parts())
def test_merging_is_associative(a, b, c):
    at_once = merge_entries([a, b, c])
    assert merge_entries([merge_entries([a, b]), c]) == at_once
    assert merge_entries([a, merge_entries([b, c])]) == at_once


@seeded
@given(st.lists(parts(), min_size=1, max_size=4))
def test_merged_counts_agree_with_the_merged_strip(several):
    merged = merge_entries(several)
    failed = merged.strip.lower()
    assert merged.trials == len(failed) == sum(part.trials for part in several)
    assert merged.failures == failed.count("f") == sum(f.count for f in merged.findings)
    assert merged.first_failure == (failed.find("f") + 1 or None)


def test_the_verdict_comes_from_the_merged_counts():
    strict = {"xfail": Xfail(strict=True)}
    clean, failing = entry("0/9", **strict), entry("1/9", **strict)
    assert (clean.outcome, merge_entries([clean, failing]).outcome) == ("failed", "xfailed")

    share = entry("6/150", settings={"max_rate": 0.02})
    assert (share.outcome, merge_entries([share, share]).outcome) == ("passed", "failed")


def test_a_lost_share_fails_the_test_and_leaves_it_its_settings():
    merged = merge_entries([entry(missing=150, lost=True, settings={}), entry("0/150")])
    assert (merged.outcome, merged.missing, merged.settings) == ("failed", 150, {"jitter": "off"})


def test_a_finding_keeps_its_best_explained_sample():
    bare = replace(MISSING_FILE, pauses=(), replay=None, output="bare")
    lucky = replace(MISSING_FILE, replay=Replay("T", 2, 2, Counts(2, 0)), output="lucky")
    merged = merge_entries([entry("42/99", findings=(f,)) for f in (bare, lucky, MISSING_FILE)])
    assert merged.findings == (replace(MISSING_FILE, count=126, natural=3),)


def test_a_timing_finding_stays_apart_from_a_failure_with_its_id():
    timing, error = finding(kind="timing", count=5), finding()
    merged = merge_entries(
        [entry("0/1", "0/9", findings=(timing,)), entry("1/9", findings=(error,))]
    )
    assert merged.findings == (error, timing)


def test_a_thread_exception_that_another_part_tolerates_is_taken_back():
    noisy = entry("0/1", "2/3", findings=(finding("noise", 2),), strip=".f,f", first_failure=2)
    merged = merge_entries([noisy, entry("0/4", tolerated=("noise",))])
    assert (merged.outcome, merged.provoked, merged.findings) == ("passed", counts("0/3"), ())
    assert (merged.strip, merged.first_failure) == (".,,,", None)


def test_tolerating_one_finding_leaves_the_others_counted():
    found = (finding("noise", 2), finding("real", 1), finding("noise", 4, "timing"))
    merged = merge_entries(
        [entry("0/1", "3/9", findings=found), entry("0/1", tolerated=("noise",))]
    )
    assert (merged.outcome, merged.failures, merged.findings) == ("failed", 1, (found[1],))


def test_a_pause_is_unreached_only_if_no_part_that_ran_reached_it():
    merged = merge_entries(
        [entry("0/1", unreached=("a", "b")), entry(), entry("0/1", unreached=("b",))]
    )
    assert merged.unreached == ("b",)


def test_sites_strip_and_rechecks_are_bounded_and_joined():
    part = entry("0/1500", strip="." * 1500, sites=Sites(9, 6), rechecks=(Recheck("s", "T", 9, 1),))
    merged = merge_entries([part, replace(part, sites=Sites(10, 6))])
    assert (merged.sites, len(merged.strip)) == (Sites(10, 10), STRIP_LIMIT)
    assert merged.rechecks == (Recheck("s", "T", 18, 2, verdict="still_fails"),)


def shard(index, count=3, natural="0/100", *, requested=100, planned=300, **fields):
    test = entry(natural, requested=requested, planned=planned)
    return report(test, shard=(index, count), **fields)


def test_shards_merge_in_shard_order_whatever_order_they_come_in():
    third = report(entry("1/100", requested=100, first_failure=5), shard=(3, 3))
    merged = merge_reports([third, shard(1, day=2), shard(2, day=3)])
    (test,) = merged.tests
    assert (merged.shard, merged.started) == (None, "2026-01-01T02:00:00Z")
    assert (test.requested, test.trials, test.missing, test.first_failure) == (300, 300, 0, 205)


@pytest.mark.parametrize("second", [[], [report(shard=(2, 3))]], ids=["no file", "no entry"])
def test_an_absent_shard_is_missing_never_passed(second):
    (test,) = merge_reports([shard(1), *second, shard(3)]).tests
    assert (test.outcome, test.requested, test.trials, test.missing) == ("failed", 300, 200, 100)


def test_an_absent_shard_of_a_timed_run_fails_it_too():
    (test,) = merge_reports([shard(1, requested=None, planned=None)]).tests
    assert (test.outcome, test.lost, test.missing) == ("failed", True, 0)


def test_a_shard_that_had_no_trial_to_run_is_not_missed():
    (test,) = merge_reports([shard(1, natural="0/1", requested=1, planned=1)]).tests
    assert test.outcome == "passed"


def test_shards_on_other_machines_keep_what_differs():
    machines = [shard(i, 2, environment={"python": "3.11", "cpus": 2 * i}) for i in (1, 2)]
    assert merge_reports(machines).environment == {
        "python": "3.11",
        "cpus": 2,
        "shards": {"2": {"cpus": 4}},
    }


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (shard(1), "shard 1/3 is given twice, as a.json and as b.json"),
        (shard(2, seed=8), "a.json has seed 7 and b.json has seed 8"),
        (shard(2, 4), "a.json is one of 3 shards and b.json is one of 4"),
        (report(), "b.json is a whole run, not a shard"),
        (report(entry("0/1", "0/4"), shard=(2, 3)), "jitter is off and auto"),
    ],
)
def test_what_is_not_one_run_is_refused(other, message):
    with pytest.raises(UsageError, match=message):
        merge_reports([shard(1), other], ["a.json", "b.json"])
