"""The badges of a test on the HTML page, and the filters that list the tests by them."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from pytest_raceprobe.report import verdict, words
from pytest_raceprobe.report.model import Finding
from pytest_raceprobe.report.runs.compare import Comparison
from pytest_raceprobe.report.runs.lineage import Followed
from pytest_raceprobe.report.runs.trend import Trend

VERDICTS: dict[str, str] = {
    "still_fails": "still fails",
    "still_warns": "still warns",
    "unknown": "unknown if fixed",
    "fixed": "fixed",
}

# The menu's entries, by their tags. A page offers those that some test has.
_FILTERS: dict[str, str] = {
    "findings": "with findings",
    "reproduced": "target reproduced",
    "unreproduced": "target not reproduced",
    **VERDICTS,
    "flake": "new flakes",
    "new": "new findings",
    "known": "known findings",
    "hang": "hangs",
    "margin": "with a margin",
    "after": "needs an earlier test",
    "worse": "worse rate",
    "better": "better rate",
    **{outcome: outcome for outcome in words.OUTCOMES},
    "absent": "not in the latest run",
}


class Badge(NamedTuple):
    """`tag` is what a filter goes by. A badge without a text is there for its filter alone."""

    tag: str
    text: str = ""


def badges(test: Trend, comparison: Comparison | None) -> list[Badge]:
    """List all that is true of the test today, so one that the latest run lacks has no result."""
    if not test.current:
        return [Badge("absent")]
    entry, findings = test.entry, test.entry.findings
    found = []
    if target := entry.target:
        is_said = verdict.standing(entry) == "not reproduced"
        state = "reproduced" if target.reproduced else "unreproduced"
        found.append(Badge(state, "" if is_said else words.target_state(target)))
    verdicts = Counter[str](_verdicts(test))
    for tag, text in VERDICTS.items():
        if verdicts[tag]:
            # "fixed" alone is for a test that has nothing else wrong with it.
            is_all = len(verdicts) == 1 and not (tag == "fixed" and entry.failures)
            found.append(Badge(tag, text if is_all else f"{verdicts[tag]} {text}"))
    is_obvious = entry.outcome in ("skipped", "failed" if entry.failures else "passed")
    found.append(Badge(entry.outcome, "" if is_obvious else entry.outcome))
    if findings:
        found.append(Badge("findings"))
    if test.new_flake:
        found.append(Badge("flake", "new flake"))
    for age in dict.fromkeys(one.history for one in findings if one.history):
        found.append(Badge(age, "" if age == "new" and test.new_flake else age))
    if any(map(is_hang, findings)):
        found.append(Badge("hang", "hang"))
    if entry.margin:
        found.append(Badge("margin"))
    if any(map(earlier_tests, findings)):
        found.append(Badge("after", _FILTERS["after"]))
    if comparison and comparison.rates != "undecided":
        found.append(Badge(comparison.rates, _FILTERS[comparison.rates]))
    if entry.missing or entry.lost:
        found.append(Badge("incomplete", "trials missing"))
    return found


def verdict_counts(tests: Sequence[Trend]) -> str:
    """Count the verdicts that the badges give, such as `1 still fails, 2 fixed`."""
    counts = Counter[str](one for test in tests if test.current for one in _verdicts(test))
    return ", ".join(f"{counts[tag]} {text}" for tag, text in VERDICTS.items() if counts[tag])


def still_warns(followed: Followed) -> bool:
    """Whether it's a timing finding that has come again, and fails nothing."""
    return followed.verdict == "still_fails" and followed.is_current and followed.only_warns


def tag_of(followed: Followed) -> str:
    return "still_warns" if still_warns(followed) else followed.verdict


def _verdicts(test: Trend) -> list[str]:
    """List the verdicts on its earlier findings. A fix stays news until the test fails again."""
    is_failing = any(one.is_current and not one.only_warns for one in test.lineage.findings)
    return [
        tag_of(one)
        for one in test.lineage.earlier
        if not (is_failing and one.fixed_on not in (None, test.last_run))
        if one.recheck or one.fixed_on or not one.only_warns
    ]


def filters(tests: Sequence[Sequence[Badge]]) -> dict[str, str]:
    """Give the menu's entries for these tests, each with the number of tests that it lists."""
    counts = Counter(badge.tag for badges in tests for badge in badges)
    return {tag: f"{text} ({counts[tag]})" for tag, text in _FILTERS.items() if counts[tag]}


def is_hang(finding: Finding) -> bool:
    """Whether an actor got stuck, even if the test then gave up on it with an error."""
    is_stuck = finding.kind != "timing" and any(span.is_stuck for span in finding.timeline)
    return is_stuck or finding.kind == "hang"


def earlier_tests(finding: Finding) -> tuple[str, ...]:
    values = (one.value for one in finding.conditions if one.kind == "earlier_test")
    return next((value for value in values if isinstance(value, tuple)), ())
