"""When a test became flaky, and when it was fixed."""

from dataclasses import replace

import pytest
from report_samples import entry, finding, report

from pytest_raceprobe.report.model import Recheck
from pytest_raceprobe.report.runs.trend import histories, run_names
from pytest_raceprobe.report.text import terminal

BUG, OTHER = finding("bug"), finding("other", kind="hang")
PASSES = Recheck(BUG.summary, "T", 20, 0)
NIGHTS = {
    ".": entry("0/60", "0/240"),
    "f": entry("0/60", "40/240", findings=(BUG,)),
    "2": entry("0/60", "40/240", findings=(BUG, OTHER)),
    "r": entry("1/60", "0/240", findings=(BUG,)),
    "n": entry("0/1", settings={"jitter": "auto"}),
    "s": entry("0/1", "0/4", rechecks=(replace(PASSES, failures=20),)),
    "a": entry("0/1", "0/4", rechecks=(replace(PASSES, verdict="still_fails", found="T2"),)),
    "t": entry("0/1", "0/4", rechecks=(replace(PASSES, verdict="still_fails"),)),  # only timing
    "u": entry("0/1", "0/4", rechecks=(PASSES,)),
    "v": entry("0/1", "0/4", rechecks=(replace(PASSES, verdict="fixed"),)),
    "g": entry("0/1", "0/4", gone=(OTHER.summary,)),
}
LUCK = "no failures, which may be luck, since"


@pytest.mark.parametrize(
    ("nights", "said"),
    [
        ("..ff", "flaky since 03"),
        ("ff", "flaky since its first run, on 01"),
        (".r..r", "flaky since 02"),
        (".f...ff", "flaky since 02"),
        (".fv..ff", "flaky since 06"),
        (".fa", "flaky since 02"),
        (".tf", "flaky since 03"),
        (".fnnn", "flaky since 02"),
        (".fsv..", "flaky since 02; fixed on 04"),
        (".f.uv", "flaky since 02; fixed on 05"),
        (".2vg", "flaky since 02; fixed on 04"),
        (".2v", f"flaky since 02; {LUCK} 03"),
        (".ff....", f"flaky since 02; {LUCK} 04"),
        (".fuu", f"flaky since 02; {LUCK} 03"),
    ],
)
def test_a_spell_begins_with_a_failure_and_ends_only_with_a_proved_fix(nights, said):
    [history] = histories([report(NIGHTS[code], day=day) for day, code in enumerate(nights, 1)])
    assert str(history.spell).replace("2026-01-", "") == said


def test_text_still_says_when_a_test_was_fixed_some_nights_later():
    quiet = replace(NIGHTS["."], nodeid="test_a.py::test_quiet")
    runs = [report(NIGHTS[code], quiet, day=day) for day, code in enumerate("fv..", 1)]
    text = "\n".join(terminal.summary_lines(runs))
    assert "fixed on 2026-01-02" in text
    assert "test_quiet" not in text


def test_no_two_runs_have_one_name():
    names = {
        "01": "01T02:00:00",
        "02 02:00": "02T02:00:00",
        "02 14:30": "02T14:30:09",
        "03 02:00:00": "03T02:00:00",
        "03 02:00:07 #1": "03T02:00:07",
        "03 02:00:07 #2": "03T02:00:07",
    }
    runs = [replace(report(), started=f"2026-01-{start}Z") for start in names.values()]
    assert run_names(runs) == [f"2026-01-{name}" for name in names]
    edited = report(environment={"commit": "abc", "uncommitted": True})
    assert run_names([edited]) == ["2026-01-01 (commit abc with uncommitted edits)"]
