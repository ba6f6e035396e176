"""The benchmark of the promise sees each kind of harm, and excuses only what is unsteady."""

import importlib
from dataclasses import replace
from pathlib import Path

import pytest


@pytest.fixture
def no_harm(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    return importlib.import_module("no_harm")


OUTCOMES = {"probed": "passed", "steady": "passed", "flaky": "passed"}
FILES = {".env": (0o600, "a"), "run.log": (0o644, "b")}


@pytest.mark.parametrize(
    ("change", "seen"),
    [
        ({}, []),
        ({"outcomes": OUTCOMES | {"flaky": "failed"}, "status": 1}, []),
        ({"files": FILES | {"run.log": (0o644, "d")}}, []),
        ({"outcomes": OUTCOMES | {"steady": "skipped"}}, ["tests differ"]),
        ({"outcomes": OUTCOMES | {"flaky": "skipped"}}, ["tests differ"]),
        ({"outcomes": {"probed": "passed", "flaky": "passed"}}, ["tests differ"]),
        ({"files": {"run.log": (0o644, "b")}}, ["files differ"]),
        ({"files": FILES | {"new": (0o644, "e")}}, ["files differ"]),
        ({"outcomes": OUTCOMES | {"probed": "failed"}, "status": 1}, ["exit status differs"]),
        ({"status": 3}, ["exit status differs"]),
        ({"processes_left": ["daemon"]}, ["more processes left"]),
    ],
)
def test_only_what_two_plain_runs_differ_in_is_excused(no_harm, change, seen):
    plain = no_harm.Session(OUTCOMES, FILES, 0, [])
    again = no_harm.Session(
        OUTCOMES | {"flaky": "failed"}, FILES | {"run.log": (0o644, "c")}, 1, []
    )
    unsteady, differences = no_harm.compare(plain, again, replace(plain, **change), ["probed"], [])
    assert unsteady == ["flaky", "run.log"]
    assert [title for title, found in differences.items() if found] == seen


@pytest.mark.parametrize(("status", "seen"), [(1, []), (0, ["0, not 1"])])
def test_a_real_race_must_fail_the_run(no_harm, status, seen):
    plain = no_harm.Session(OUTCOMES, FILES, 0, [])
    probed = replace(plain, outcomes=OUTCOMES | {"probed": "failed"}, status=status)
    _, differences = no_harm.compare(plain, plain, probed, ["probed"], ["probed"])
    assert differences["exit status differs"] == seen
