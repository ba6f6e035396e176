"""How every format tells of a test's target, and of runs that failed without pauses."""

from dataclasses import replace

import pytest
from report_samples import MISSING_FILE, entry, finding, report

from pytest_raceprobe.report import verdict
from pytest_raceprobe.report.formats import github, markdown
from pytest_raceprobe.report.model import Condition, Counts, Margin, Replay, Target
from pytest_raceprobe.report.runs.merge import merge_entries
from pytest_raceprobe.report.text import terminal

MISSED = Target("FileExistsError: 'out'", False, ("40 trials",), ("give it more time",))
HIT = Target(MISSED.text, True)
WANTED = finding("wanted", is_target=True)
TESTS = (
    entry("0/10", "0/30", "test_clean"),
    entry("0/10", "0/30", "test_missed", target=MISSED),
    entry("0/10", "2/30", "test_other", target=MISSED, findings=(finding("other", 2),)),
    entry("0/10", "3/30", "test_hit", target=HIT, findings=(WANTED, finding("other", 2))),
)
FIRST_LINES = [
    "test_missed: target not reproduced in 40 trials, which doesn't clear the test",
    "test_other: target not reproduced; 2 of 40 trials failed in other ways",
    "test_hit: target reproduced; 3 of 40 trials failed",
]


def test_the_first_line_says_whether_the_target_came():
    lines = terminal.result_lines(TESTS)
    assert lines[0].startswith("1 test passed")
    assert [line for line in lines if line.startswith("test_")] == FIRST_LINES
    assert lines[lines.index(FIRST_LINES[0]) + 1 :][:3] == [
        "  target    FileExistsError: 'out'",
        "  tried     40 trials",
        "  next      give it more time",
    ]
    assert "  summary of wanted, 1 trial, the target" in lines
    assert lines[-1] == "1 of 3 targets reproduced"
    assert verdict.reason(TESTS[3]).endswith("summary of wanted")
    assert verdict.standing(TESTS[1]) == "not reproduced"


def test_the_markdown_and_the_annotations_say_so_too():
    text = markdown.render([report(*TESTS)], None, 2**20)
    assert all(line in text for line in FIRST_LINES)
    assert "| `test_missed` | **target not reproduced**, passed |" in text
    commands = github.render([report(*TESTS)]).splitlines()
    [missed] = [one for one in commands if "title=test_missed" in one]
    assert missed.startswith("::warning")
    assert "give it more time" in missed
    assert sum("::target reproduced: summary of wanted" in one for one in commands) == 1


def test_one_shard_that_reproduces_it_is_enough():
    unmarked = replace(TESTS[2], findings=(finding("other", 9), finding("wanted")))
    merged = merge_entries([TESTS[1], unmarked, TESTS[3]])
    assert merged.target == HIT
    assert [(one.id, one.is_target) for one in merged.findings] == [
        ("wanted", True),
        ("other", False),
    ]
    assert merge_entries([entry(target=Target(MISSED.text)), TESTS[1]]).target == MISSED


def test_the_markdown_lists_the_tightest_margins():
    tests = [entry("0/9", "0/9", f"t{ms}", margin=Margin(ms, "main", "a.py", 3)) for ms in (90, 5)]
    rows = "| 5 ms | `t5` | `main at a.py:3` |\n| 90 ms | `t90` |"
    assert rows in markdown.render([report(*tests)], None, 2**20)


@pytest.mark.parametrize(
    ("fields", "standing"),
    [
        ({"replay": Replay("T", 20, 20, Counts(20, 1))}, "flaky by itself"),
        ({"conditions": (Condition("random_seed", 5),), "pauses": ()}, "flaky by itself"),
        ({"conditions": (Condition("random_seed", 5),)}, "fails when provoked"),
        ({"replay": Replay("T", 20, 20, Counts(20, 0))}, "fails when provoked"),
    ],
)
def test_runs_without_pauses_are_evidence_whoever_made_them(fields, standing):
    test = entry("0/8", "1/32", findings=(replace(MISSING_FILE, count=1, natural=0, **fields),))
    assert verdict.standing(test) == standing
    is_first = verdict.urgency(test) < verdict.urgency(entry("0/8", "30/32"))
    assert is_first == (standing == "flaky by itself")
