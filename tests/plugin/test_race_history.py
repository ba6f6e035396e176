import importlib.util
from dataclasses import replace

import pytest
from plugin_support import module

from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.report import files
from pytest_raceprobe.report.history import History
from pytest_raceprobe.report.model import Counts, Entry, Finding, Recheck, Replay, Report, Step

SOURCE = """
    def test_fixed():
        assert FIXED or call() % 2

    def test_stays():
        assert call() % 2

    def test_breaks():
        assert not FIXED

    def test_replayed():
        began = time.monotonic()
        jitter("window")
        log("runs", time.monotonic() - began >= 0.005)
"""


def test_findings_are_new_known_or_gone_though_their_lines_have_moved(project):
    options = ("--race-trials=20", "--race-jitter=off", "--race-history=history")
    first = project.run(module(f"{SOURCE}\n    FIXED = False"), *options)
    assert "no earlier report in" in first.out
    assert first["test_stays"]["findings"][0]["history"] == "new"
    report = files.read_report(project.report_path)
    token = Token(
        "test_it.py::test_replayed", Schedule((Pause(actor="main", at="window", ms=6),))
    ).encode()
    provoked = Finding("1", "error", 1, "it broke", replay=Replay(token, 20, 20))
    tests = (*report.tests[:3], replace(report.tests[3], findings=(provoked,)))
    files.write_json(replace(report, tests=tests), project.path / "history" / "1.json")
    project.write('{"format": 1, "tests": [', "history/cut.json")
    (project.path / "runs").unlink()

    workers = ["-n1"] if importlib.util.find_spec("xdist") else []
    second = project.run(
        module(f"\n    FIXED = True{SOURCE}"), *options, *workers, plugins=["xdist"]
    )
    assert (project.path / "runs").read_text().split()[:20] == ["True"] * 20
    [known], [new] = second["test_stays"]["findings"], second["test_breaks"]["findings"]
    assert known["id"] == first["test_stays"]["findings"][0]["id"]
    assert (known["history"], new["history"]) == ("known", "new")
    assert second["test_fixed"]["gone"] == [first["test_fixed"]["findings"][0]["summary"]]
    assert second["test_replayed"]["gone"] == ["it broke"]
    assert "1 new, 1 known, 2 gone" in second.out
    assert "cut.json" in second.out


def finding(line, *steps, token=None, **more):
    order = tuple(Step("main", "test_it.py", line, "f", text) for text in steps)
    summary = f"KeyError in main at test_it.py:{line}"
    replay = token and Replay(token, 20, 20)
    return Finding(f"id{line}", "error", 10, summary, order=order, replay=replay, **more)


def entry(*findings, trials=100, **more):
    counts = {"natural": Counts(trials), "provoked": Counts(trials, 10 * len(findings))}
    return Entry("test", settings={"jitter": "auto"}, findings=findings, **counts, **more)


@pytest.fixture
def history(tmp_path):
    def history(*entries):
        for day, one in enumerate(entries, 1):
            report = Report(1, f"2026-01-0{day}T00:00:00Z", tests=(one,))
            files.write_json(report, tmp_path / f"{9 - day}.json")
        return History(tmp_path)

    return history


def marks(entry):
    return [finding.history for finding in entry.findings], list(entry.gone)


def test_like_errors_are_told_apart_by_their_causes_and_replays(history):
    a, b = finding(10, "a", token="A"), finding(20, "b", token="B")
    earlier = history(entry(a, b))
    rechecks = (Recheck(a.summary, "A", 20, 0, verdict="fixed"), Recheck(b.summary, "B", 20, 20))
    now = entry(finding(31, "c"), finding(21, "b"), rechecks=rechecks)
    assert marks(earlier.mark(now)) == (["new", "known"], [a.summary])
    # Not found by the search, but its replay still fails.
    missed = earlier.mark(entry(rechecks=rechecks))
    assert marks(missed) == (["known"], [a.summary])
    assert (missed.findings[0].order, missed.findings[0].count) == (b.order, 0)
    assert earlier.mark(entry(trials=1000)).gone == ()  # a shard that ran no replay
    # Its line was reworded, so its replay proves nothing.
    reworded = (Recheck(a.summary, "A", 20, 0, reached=False), rechecks[1])
    now = entry(finding(11, "a2"), finding(21, "b"), rechecks=reworded)
    assert marks(earlier.mark(now)) == (["known", "known"], [])
    assert earlier.mark(now).rechecks[0].verdict == "still_fails"
    assert marks(earlier.mark(entry(trials=1000, rechecks=reworded)))[1] == []
    unproven = (Recheck(a.summary, "A", 20, 0), rechecks[1])
    assert marks(earlier.mark(entry(trials=1000, rechecks=unproven)))[1] == []


def test_a_finding_with_no_replay_is_gone_only_after_enough_trials(history):
    earlier = history(entry(finding(10)))
    # Fisher's one-sided p for 10/100 against 0/33 is 0.051, and against 0/34 it is 0.047.
    assert earlier.mark(entry(trials=33)).gone == ()
    assert earlier.mark(entry(trials=34)).gone == (finding(10).summary,)
    assert history(entry(finding(10)), entry(trials=33)).mark(entry(trials=1)).gone


def test_a_replay_is_carried_until_its_finding_is_gone(history):
    def tokens(earlier):
        return [one.replay.token for one in earlier.replays({}).get("test", [])]

    nights = [entry(finding(10, token="A")), entry(trials=1), entry(finding(12, schedule="S"))]
    assert tokens(history(*nights[2:])) == ["S"]
    assert tokens(history(*nights)) == ["A"]
    fixed = history(*nights, entry(gone=(finding(12).summary,)))
    assert tokens(fixed) == []
    assert marks(fixed.mark(entry())) == ([], [])
    assert marks(fixed.mark(entry(finding(12)))) == (["new"], [])
