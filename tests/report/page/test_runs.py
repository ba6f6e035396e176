"""Several runs on one page: trends, fixes and a baseline."""

from dataclasses import replace

import pytest
from report_samples import (
    entry,
    finding,
    nights,
    report,
    with_ranks,
)

from page.reader import RESUME
from pytest_raceprobe.report.model import (
    Recheck,
    Replay,
)

pytestmark = pytest.mark.browser


def test_the_trend_has_both_rates_and_says_when_a_test_broke_and_was_fixed(show):
    page = show(*nights())
    for name, failing, said in (
        (RESUME, "...xxxxx", f"flaky since 2026-01-04 (commit {'4' * 12})"),
        (
            "test_ckpt.py::test_mended",
            ".xx.....",
            f"flaky since 2026-01-02 (commit {'2' * 12}); fixed on 2026-01-04 (commit {'4' * 12})",
        ),
    ):
        test = f"[data-name='{name}']"
        marks = "[...e.children].map(i => i.matches('.failing') ? 'x' : '.').join('')"
        assert page.each(f"{test} .trend", marks) == ["." * 8, failing]
        assert page.each(f"{test} .spell") == [said]


def test_trends_new_flakes_and_the_baseline(show):
    runs = [
        report(entry(old, nodeid="old"), entry(new, nodeid="new"), day=day)
        for day, (old, new) in enumerate(
            [("90/300", "0/300"), ("40/300", "0/300"), ("0/300", "2/300")], 1
        )
    ]
    page = show(*runs, baseline=runs[0])
    assert page.each(".trend", "e.querySelectorAll('.failing').length") == [1, 2]
    page.choose("#show", "flake")
    assert page.listed() == ["new"]
    page.choose("#show", "better")
    assert page.listed() == ["old"]


def test_a_fix_keeps_its_badge_and_a_deleted_test_counts_for_nothing(show):
    bug = {"findings": (finding(),), "settings": with_ranks()}
    fixed = Recheck("summary of bug", "T", 20, 0, verdict="fixed")
    first = [
        entry("0/9", "9/30", name, **bug) for name in ("mended", "quiet", "deleted", "failing")
    ]
    quiet = entry("0/90", "0/300", "quiet", rechecks=(replace(fixed, verdict="unknown"),))
    page = show(
        report(*first),
        report(entry("0/9", "0/30", "mended", rechecks=(fixed,)), quiet, first[3], day=2),
        report(entry("0/9", "0/30", "mended"), quiet, first[3], day=3),
    )
    assert page.badges() == {
        "failing": "fails when provoked",
        "mended": "clean, fixed",
        "quiet": "clean, unknown if fixed",
        "deleted": "not in the latest run",
    }
    assert page.by_filter() == {
        "with findings (1)": ["failing"],
        "fixed (1)": ["mended"],
        "unknown if fixed (1)": ["quiet"],
        "failed (1)": ["failing"],
        "passed (2)": ["mended", "quiet"],
        "not in the latest run (1)": ["deleted"],
    }
    assert "3 tests: 1 failed, 2 passed" in page.each("header")[0]
    assert [("fixed on" in text) for text in page.each(".spell")] == [False, True, False, False]
    page.choose("#sort", "failures")
    assert page.listed()[-1] == "deleted"
    page.click("#grid button")
    assert page.listed() == ["failing"]


def test_a_comparison_leads_with_the_verdict_on_each_finding(show):
    def bug(name):
        return finding(name, 9, replay=Replay(name, 20, 20))

    def after(name, verdict, *findings, **fields):
        recheck = Recheck(f"summary of {name}", name, 20, 0, verdict=verdict, **fields)
        return entry("0/9", f"{len(findings)}/30", name, rechecks=(recheck,), findings=findings)

    names = ("limit", "sleep", "same", "unsure", "unchecked", "not run")
    before = report(*(entry("0/9", "9/30", name, findings=(bug(name),)) for name in names))
    later = report(
        after("limit", "fixed", margin_before_ms=300, margin_ms=5000),
        after("sleep", "still_fails", found="FOUND"),
        after("same", "still_fails", bug("same")),
        after("unsure", "unknown", reason="too few runs"),
        entry("0/9", "0/30", "unchecked"),
        day=2,
    )
    page = show(later, baseline=before)
    assert page.each("#news b") == [
        "Against the baseline: 5 earlier findings: 2 still fails, 2 unknown, 1 fixed."
    ]
    assert page.badges() == {
        "same": "fails when provoked, still fails",
        "sleep": "fails when provoked, still fails, failed",
        "limit": "clean, fixed",
        "unsure": "clean, unknown if fixed",
        "unchecked": "clean, unknown if fixed",
    }
    cards = dict(page.each("article", "[e.closest('.test').dataset.name, e.textContent]"))
    assert len(cards) == len(page.each(".body > article:first-child")) == len(page.each("article"))
    assert "was 300 ms, and is now 5 s" in cards["limit"]
    assert "pytest sleep --race-replay=FOUND" in cards["sleep"]
    assert "too few runs" in cards["unsure"]
    assert "undecided" not in page.each("body")[0]


def test_a_trend_names_its_runs_labels_its_axis_and_draws_no_rate_for_a_gap(show):
    tests = [entry("25/100", findings=(finding(),)), entry("0/9", nodeid="other"), entry("0/100")]
    runs = [
        replace(report(test, environment={"commit": "abc"}), started=f"2026-01-01T{hour}:00:00Z")
        for hour, test in enumerate(tests, 10)
    ]
    page = show(*runs)
    page.open_everything()
    assert page.each(".runs td")[:4] == [
        *("2026-01-01 12:00 (commit abc)", "0/100 (0%)"),
        *("2026-01-01 11:00 (commit abc)", "left out: not run"),
    ]
    middle = "(r => r.top + r.height / 2)(e.getBoundingClientRect())"
    ticks = dict(zip(page.each(".tick"), page.each(".tick", middle), strict=True))
    assert list(ticks) == ["0%", "1%", "10%", "25%", "50%"]
    dot = """(s => s.display != 'none' && e.getBoundingClientRect().top + parseFloat(s.top) + 4)(
        getComputedStyle(e, '::after'))"""
    assert page.each(".trend i", dot) == pytest.approx([ticks["25%"], False, ticks["0%"]], abs=1)
    legend = page.each(".chart ~ .legend span")
    assert legend[1:] == ["with failures", "95% interval", "flaky since", "left out"]
    assert page.each(".spell")[1] == "since then it has failed 25/200 (12.5%) without pauses"


def test_against_a_baseline_a_new_failure_is_new_and_a_warning_is_no_failure(show):
    warning = replace(finding("slow", 2), kind="timing")
    slow = entry("0/9", "0/30", "slow", findings=(warning,))
    before = report(entry("0/9", "0/30", "broke"), slow)
    later = report(entry("0/9", "3/30", "broke", findings=(finding("bug", 3),)), slow, day=2)
    page = show(later, baseline=before)
    assert page.badges() == {
        "broke": "fails when provoked, new flake",
        "slow": "timing, still warns",
    }
    assert "still fails" not in page.each("#news")[0]
