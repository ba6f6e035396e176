"""What a comparison and the Markdown say of earlier findings."""

from dataclasses import replace

import pytest
from markdown_it import MarkdownIt
from report_samples import HOSTILE, READS_EARLY, entry, finding, report

from pytest_raceprobe.report.formats import markdown
from pytest_raceprobe.report.model import Recheck, Symptom
from pytest_raceprobe.report.runs.compare import compare, headline
from pytest_raceprobe.report.text import terminal

EARLIER = replace(READS_EARLY, symptom=Symptom("FileNotFoundError", "load(path)"))
BEFORE = entry("0/6", "14/24", findings=(EARLIER,))
FIXED = Recheck(EARLIER.summary, "TOKEN", 20, 0, verdict="fixed", symptom=EARLIER.symptom)
MOVED = replace(finding("moved"), symptom=EARLIER.symptom)
NATURAL = entry("10/100", findings=(finding(count=10, natural=10),))


@pytest.mark.parametrize(
    ("before", "after", "title"),
    [
        (BEFORE, entry("0/6", "0/24", rechecks=(FIXED,)), "fixed"),
        (BEFORE, entry("0/6", "1/24", rechecks=(FIXED,), findings=(MOVED,)), "still fails"),
        (BEFORE, entry("0/6", "1/24", rechecks=(FIXED,), findings=(finding("other"),)), "fixed"),
        (BEFORE, entry("0/6", "1/24", findings=(MOVED,)), "still fails"),
        (BEFORE, entry("6/6", "1/24", findings=(MOVED,)), "still fails; its rate is worse"),
        (BEFORE, entry("0/600", "0/2400"), "unknown"),
        (NATURAL, entry("0/20"), "unknown"),
        (NATURAL, entry("0/300"), "fixed; its rate is better"),
    ],
)
def test_the_verdict_on_a_finding_comes_before_any_rate(before, after, title):
    lines = terminal.comparison_lines(report(before), report(after))
    assert lines[0] == f"test_a.py::test_a: {title}"
    assert lines[-1].startswith(f"1 earlier finding: 1 {title.partition(';')[0]}")
    assert "undecided" not in "\n".join(lines)


def test_a_deleted_test_is_no_fix():
    assert headline(compare(report(BEFORE), report())) == "1 earlier finding: 1 unknown"


def test_a_test_that_is_skipped_or_left_out_is_named_as_unknown():
    skipped = entry("0/0", skipped="flaky", outcome="skipped")
    earlier = report(BEFORE, replace(BEFORE, nodeid="test_a.py::test_b"))
    said = "\n".join(terminal.comparison_lines(earlier, report(skipped), verbose=False))
    assert "its test was skipped: flaky" in said
    assert "test_a.py::test_b: unknown, since not probed in this run" in said
    assert said.endswith("2 earlier findings: 2 unknown")


def test_the_block_for_a_pull_request_has_the_cause_and_both_commits():
    then = replace(BEFORE, findings=(replace(EARLIER, cause=EARLIER.cause + HOSTILE),))
    before = report(then, environment={"commit": "a" * 40, "uncommitted": False})
    now = entry("0/6", "0/24", rechecks=(FIXED,))
    after = report(now, environment={"commit": "b" * 40, "uncommitted": True})
    tokens = MarkdownIt().parse(markdown.render([after], before, 2**20))
    [block] = [token.content for token in tokens if token.info == "markdown"]
    assert "- Cause: " in block
    assert "- Before, at `aaaaaaaaaaaa`: its replay fails 20/20" in block
    assert "- After, at `bbbbbbbbbbbb` **with uncommitted edits**: " in block
    assert "<script>" not in MarkdownIt().render(block)
