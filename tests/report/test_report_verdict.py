import pytest
from report_samples import entry, finding

from pytest_raceprobe.report.model import Xfail
from pytest_raceprobe.report.verdict import reason

EXPECTED = finding("known", expected=True)
SURPRISE = finding("surprise")
SLOW = finding("slow", kind="timing")
XFAIL = {"xfail": Xfail("a known race")}
TWO_PERCENT = {"settings": {"max_rate": 0.02}}

CASES = {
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


def test_a_reason_is_one_printable_line():
    assert reason(entry(skipped="a\nb\x07\udc80")) == r"a b\x07\udc80"
