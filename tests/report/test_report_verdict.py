import pytest
from report_samples import entry, finding

from pytest_raceprobe.report.model import Recheck, Xfail
from pytest_raceprobe.report.verdict import reason, standing

EXPECTED = finding("known", expected=True)
SURPRISE = finding("surprise")
SLOW = finding("slow", kind="timing")
XFAIL = {"xfail": Xfail("a known race")}
TWO_PERCENT = {"settings": {"max_rate": 0.02}}
STILL_FAILS = {"rechecks": (Recheck("a hang", "T", 20, 20),)}
UNEXPECTED = {"rechecks": (Recheck("a hang", "T", 20, 20, expected=False),)}

CASES = {
    "a replay still fails": (entry("0/5", **STILL_FAILS), "failed", "still fails (20/20): a hang"),
    "a replay fails once": (entry("0/5", rechecks=(Recheck("s", "T", 20, 1),)), "failed", "1/20"),
    "a replay passes": (entry("0/5", rechecks=(Recheck("s", "T", 20, 0),)), "passed", "no fail"),
    "a replay, and no time for trials": (entry(stopped_by="time", **STILL_FAILS), "failed", "hang"),
    "a replay under xfail": (entry("0/5", **STILL_FAILS, **XFAIL), "xfailed", "a known race"),
    "a replay that xfail doesn't cover": (entry("0/5", **UNEXPECTED, **XFAIL), "failed", "a hang"),
    "a replay under max_rate": (entry("0/300", **STILL_FAILS, **TWO_PERCENT), "passed", "max_rate"),
    "clean": (entry("0/300"), "passed", "no failures in 300 trials"),
    "natural failure": (entry("1/300", findings=(SURPRISE,)), "failed", "summary of surprise"),
    "provoked failure": (entry("0/60", "1/240"), "failed", "1 of 300 trials failed"),
    "timing only warns": (entry("0/1", "0/4", findings=(SLOW,)), "passed", "no failures"),
    "no trials": (entry(), "skipped", "no trials ran"),
    "no time": (entry(stopped_by="time"), "skipped", "time ran out"),
    "no trials under xfail": (entry(xfail=Xfail(strict=True)), "skipped", "no trials"),
    "skip": (entry("0/3", skipped="no GPU"), "skipped", "no GPU"),
    "skip without a reason": (entry("0/3", skipped=""), "skipped", "pytest.skip"),
    "skip after a failure": (entry("1/3", skipped="no GPU"), "failed", "1 of 3"),
    "pytest.xfail": (entry(gave_up="later"), "xfailed", "later"),
    "pytest.xfail after a failure": (entry("1/3", gave_up="later"), "failed", "1 of 3"),
    "interrupt": (entry("0/3", stopped_by="interrupt"), "interrupted", "interrupted"),
    "interrupt after a failure": (entry("1/3", stopped_by="interrupt"), "failed", "1 of 3"),
    "xfailed": (entry("1/3", findings=(EXPECTED,), **XFAIL), "xfailed", "a known race"),
    "xfailed beside a warning": (
        entry("1/3", findings=(EXPECTED, SLOW), **XFAIL),
        "xfailed",
        "1 of 3",
    ),
    "xfail doesn't cover timing='fail'": (
        entry("1/3", "1/3", findings=(EXPECTED, SLOW), settings={"timing": "fail"}, **XFAIL),
        "failed",
        "summary of slow",
    ),
    "xfail doesn't cover another error": (
        entry("2/3", findings=(EXPECTED, SURPRISE), **XFAIL),
        "failed",
        "not all as xfail expects: summary of surprise",
    ),
    "xpassed": (entry("0/3", **XFAIL), "xpassed", "a known race"),
    "strict xpass": (entry("0/3", xfail=Xfail(strict=True)), "failed", "[XPASS(strict)]"),
    "above max_rate by chance": (entry("10/300", **TWO_PERCENT), "passed", "doesn't lie above"),
    "above max_rate": (entry("12/300", **TWO_PERCENT), "failed", "lies above max_rate 2%"),
    "max_rate ignores provoked": (entry("0/60", "99/240", **TWO_PERCENT), "passed", "max_rate"),
    "max_rate of zero": (entry("1/300", settings={"max_rate": 0}), "failed", "max_rate 0%"),
    "no pass under max_rate": (entry("1/1", settings={"max_rate": 0.05}), "failed", "never passes"),
}


@pytest.mark.parametrize(("judged", "outcome", "why"), CASES.values(), ids=CASES)
def test_outcome_and_reason(judged, outcome, why):
    assert judged.outcome == outcome
    assert why in reason(judged)


@pytest.mark.parametrize(
    ("defect", "why"),
    [
        ({"error": "a fixture is wedged\nby a hang"}, "a fixture is wedged"),
        ({"unreached": ("save",)}, "no trial reached the pinned pause save"),
        ({"missing": 150}, "150 trials missing, lost with a worker or shard"),
        ({"lost": True}, "trials are missing: a worker or shard never reported"),
    ],
)
def test_an_untrustworthy_tally_fails_despite_xfail_and_skip(defect, why):
    judged = entry("1/3", findings=(EXPECTED,), skipped="no GPU", **XFAIL, **defect)
    assert (judged.outcome, reason(judged)) == ("failed", why)


@pytest.mark.parametrize(
    ("judged", "expected"),
    [
        (entry("60/60", "230/240"), "fails always"),
        (entry("1/1", "2/4"), "flaky by itself"),
        (entry("1/60", "0/240", **XFAIL), "flaky by itself"),
        (entry("0/60", "1/240"), "fails when provoked"),
        (entry("0/5", **STILL_FAILS), "fails when provoked"),
        (entry("0/5", missing=5), "incomplete"),
        (entry("0/1", "0/4", findings=(SLOW,)), "timing"),
        (entry("0/1", settings={"jitter": "auto"}), "not probed"),
        (entry(stopped_by="time"), "not probed"),
        (entry("0/1", "0/4", unprobed=("pool",)), "partly probed"),
        (entry("0/1", "0/4"), "clean"),
        (entry(skipped="no GPU", settings={"jitter": "auto"}), "skipped"),
    ],
)
def test_what_the_trials_showed(judged, expected):
    assert standing(judged) == expected


def test_a_reason_is_one_printable_line():
    assert reason(entry(skipped="a\nb\x07\udc80")) == r"a b\x07\udc80"
