"""Living with flakes: --race-fail=new, --race-off, raceprobe(False), and reruns."""

import shutil

import pytest

FLAKY = """
    import itertools, os

    calls = itertools.count()

    def test_it():
        call = next(calls)
        assert call % 4 != 1
        if os.environ.get("NEW_BUG") and call % 4 == 3:
            raise KeyError("new")

    def test_later(): ...
"""
NIGHT = ("--race-trials=8", "--race-jitter=off", "--race-isolate=false", "--race-history=history")


@pytest.mark.parametrize("workers", [(), ("-n1",)])
def test_only_a_failure_that_the_history_lacks_fails_the_run(project, monkeypatch, workers):
    plugins = [pytest.importorskip("xdist").__name__] if workers else []

    def night(*more):
        return project.run(FLAKY, *NIGHT, "--race-fail=new", *workers, *more, plugins=plugins)

    assert night().result.ret == 1
    (project.path / "history").mkdir(exist_ok=True)
    shutil.copy(project.report_path, project.path / "history" / "1.json")

    known = night("-x")
    assert known.result.ret == 0, known.out
    assert (known["test_it"]["outcome"], known["test_it"]["failures"]) == ("xfailed", 2)
    assert known["test_later"]["outcome"] == "passed"
    assert "AssertionError" in known.out
    assert workers or project.run(None, *NIGHT).result.ret == 1

    monkeypatch.setenv("NEW_BUG", "1")
    both = night()
    assert both.result.ret == 1
    assert "not all in a known way: KeyError" in both.out


def test_fail_new_needs_a_history(project):
    run = project.run(FLAKY, "--race-fail=new")
    assert run.result.ret == pytest.ExitCode.USAGE_ERROR
    assert "--race-fail=new needs --race-history" in run.out


COUNTED = """
    import pytest

    pytestmark = pytest.mark.raceprobe(3, jitter="off")

    def ran(name):
        with open("runs.txt", "a") as file:
            file.write(name)

    def test_marked(): ran("m")

    @pytest.mark.raceprobe(False)
    def test_off(): ran("o")

    @pytest.mark.raceprobe(False)
    class TestOff:
        @pytest.mark.raceprobe(2)
        def test_on_again(self): ran("a")

    @pytest.mark.raceprobe(False)
    @pytest.mark.ranks(2, start_method="fork")
    def test_ranks(): ran("r")
"""


@pytest.mark.parametrize(
    ("options", "runs"),
    [
        ((), "mmmoaarr"),
        (("--race-trials=4",), "mmmmoaaaarr"),
        (("--race-off",), "moarr"),
        (("--race-off", "--race-trials=4"), "moarr"),
    ],
)
def test_a_test_that_is_turned_off_runs_once(project, options, runs):
    project.run(COUNTED, *options).result.assert_outcomes(passed=4)
    assert (project.path / "runs.txt").read_text() == runs


def test_race_off_is_refused_beside_an_option_that_would_then_prove_nothing(project):
    run = project.run(COUNTED, "--race-off", "--race-baseline=old.json")
    assert run.result.ret == pytest.ExitCode.USAGE_ERROR
    assert "--race-off would leave --race-baseline undone" in run.out


@pytest.mark.parametrize(("options", "is_said"), [(("--reruns=2",), True), ((), False)])
def test_it_says_when_reruns_are_ignored(project, options, is_said):
    pytest.importorskip("pytest_rerunfailures")
    run = project.run(FLAKY, *NIGHT[:3], *options, plugins=("rerunfailures",))
    assert run["test_it"]["outcome"] == "failed"
    assert ("its reruns were ignored" in run.out) == is_said
