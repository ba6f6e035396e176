"""Findings as annotations for GitHub Actions."""

from dataclasses import replace
from urllib.parse import unquote

import pytest
from report_samples import CROSSED, MISSING_FILE, READS_EARLY, entry, hostile_report, report

from pytest_raceprobe.report import words
from pytest_raceprobe.report.formats import github
from pytest_raceprobe.report.model import Xfail


def parse(command):
    """As the runner does."""
    _, head, message = command.split("::", 2)
    level, _, listed = head.partition(" ")
    pairs = (pair.split("=", 1) for pair in listed.split(","))
    return level, {key: unquote(value) for key, value in pairs}, unquote(message)


@pytest.fixture
def annotate(tmp_path, monkeypatch):
    root = tmp_path / "sub"
    root.mkdir()
    for name in ("test_ckpt.py", "test_save.py", "test_a.py"):
        (root / name).touch()
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    return lambda run: [parse(line) for line in github.render([run], root=root).splitlines()]


def test_each_finding_is_on_its_blamed_line_in_the_checkout(annotate):
    in_library = replace(CROSSED, summary="hang at threading.py:3")
    known = entry("1/9", findings=(replace(CROSSED, expected=True),), xfail=Xfail())
    failed = entry("9/9", findings=(READS_EARLY, MISSING_FILE, CROSSED, in_library))
    shown = annotate(report(known, entry("0/9"), failed, entry("0/1", missing=8)))
    assert [(level, where["file"], where.get("line")) for level, where, _ in shown] == [
        ("error", "sub/test_ckpt.py", "21"),
        ("error", "sub/test_ckpt.py", "5"),
        ("error", "sub/test_save.py", "21"),
        ("error", "sub/test_a.py", None),
        ("error", "sub/test_a.py", None),
        ("notice", "sub/test_save.py", "21"),
    ]
    assert "8 trials missing" in shown[4][2]
    assert f"\n  cause   {READS_EARLY.cause}\n" in shown[0][2]


def test_a_tests_text_starts_no_command(annotate):
    nodeid = "t.py::t[a,file=b::c%0A\n::stop-commands::x]"
    tricky = entry("1/1", nodeid=nodeid, findings=(replace(CROSSED, message="a\n::error::%25\r"),))
    [(_, where, message)] = annotate(report(tricky))
    assert where["title"] == words.one_line(nodeid)
    assert "::error::%25" in message
    assert len(annotate(hostile_report())) == 5


def test_pytest_prints_them_only_under_github_actions(project, monkeypatch):
    project.write('def test_it():\n    raise ValueError("one\\n::warning::two")')
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    monkeypatch.setenv("GITHUB_ACTIONS", "")
    assert "::error" not in project.run(None, "--race-trials=1").out
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    lines = project.run(None, "--race-trials=1").result.outlines
    [(_, where, _)] = [parse(line) for line in lines if line.lstrip().startswith("::")]
    assert (where["file"], where["line"]) == ("test_it.py", "2")


def test_the_replay_comes_before_githubs_cut(annotate):
    long = replace(READS_EARLY, notes=("a long note " * 100,) * 10)
    [(_, _, text)] = annotate(report(entry("0/1", "1/1", findings=(long,))))
    assert len(text) <= 4096
    assert READS_EARLY.replay.token in text
