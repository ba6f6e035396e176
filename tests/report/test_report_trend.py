"""When a test became flaky, and when it was fixed."""

import pytest
from report_samples import entry, report

from pytest_raceprobe.report.model import Recheck
from pytest_raceprobe.report.runs.trend import histories

NIGHTS = {
    ".": entry("0/60", "0/240"),
    "f": entry("0/60", "40/240"),
    "r": entry("1/60", "0/240"),
    "n": entry("0/1", settings={"jitter": "auto"}),
    "s": entry("0/1", "0/4", rechecks=(Recheck("s", "T", 20, 20),)),
    "g": entry("0/1", "0/4", rechecks=(Recheck("s", "T", 20, 0),)),
}


@pytest.mark.parametrize(
    ("nights", "said"),
    [
        ("..ff", "flaky since 03"),
        ("ff", "flaky since its first run, on 01"),
        (".r..r", "flaky since 02"),
        (".f.f", "flaky since 02"),
        (".f...ff", "flaky since 06"),
        (".ff..", "flaky since 02; fixed on 04"),
        (".fsg", "flaky since 02; fixed on 04"),
        (".f.", "flaky since 02; no failures, which may be luck, since 03"),
        (".r...", "flaky since 02; no failures, which may be luck, since 03"),
        (".fnnn", "flaky since 02"),
    ],
)
def test_a_spell_begins_with_a_failure_and_ends_only_with_evidence(nights, said):
    [history] = histories([report(NIGHTS[code], day=day) for day, code in enumerate(nights, 1)])
    assert str(history.spell).replace("2026-01-", "") == said
