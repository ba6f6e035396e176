"""--race-on-failure: the plain run stands, and each of its failures then gets an answer."""

import os
import shlex
import signal
import subprocess
import time
from xml.etree import ElementTree

import psutil
import pytest

# Its first attempt loses the race, and its second wins it. Later ones are left to chance.
RACE = """
    import hashlib, os, pathlib, threading

    ATTEMPTS = pathlib.Path(os.environ["OUTSIDE"], "attempts")
    EARLIER = iter(range(len(list(ATTEMPTS.parent.glob("attempts*"))), 2))

    def test_before(): ...

    def test_race():
        attempt, results = next(EARLIER, None), {}
        attempt is None or ATTEMPTS.with_suffix(f".{attempt}").touch()

        def write():
            results["answer"] = 42

        thread = threading.Thread(target=write)
        attempt == 0 or thread.start()
        attempt == 1 and thread.join()
        hashlib.pbkdf2_hmac("sha256", b"", b"", 50_000)
        assert results["answer"] == 42
        thread.join()

    def test_after(): ...
"""
OPTION = "--race-on-failure=60s"


@pytest.fixture(autouse=True)
def outside(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTSIDE", str(tmp_path))
    return tmp_path


def properties(path, name):
    """Those of the test's last entry."""
    *_, case = (one for one in ElementTree.parse(path).iter("testcase") if one.get("name") == name)
    return {one.get("name"): one.get("value") for one in case.iter("property")}


def test_a_flake_that_a_rerun_hid_under_xdist_has_its_cause_and_replay_in_junit(
    project, monkeypatch
):
    pytest.importorskip("pytest_rerunfailures")
    pytest.importorskip("xdist")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary := project.path / "summary.md"))
    options = ("-n2", "--reruns=1", "--junitxml=junit.xml", "--race-html=races.html")
    run = project.run(RACE, OPTION, *options, plugins=("xdist", "rerunfailures"))
    assert run.result.ret == 0, run.out
    assert run.result.parseoutcomes() == {"passed": 3, "rerun": 1}
    suite = ElementTree.parse(project.path / "junit.xml").find("testsuite")
    assert (suite.get("failures"), suite.find("*/failure")) == ("0", None)

    told = properties(project.path / "junit.xml", "test_race")
    assert told["raceprobe_target"] == "KeyError: 'answer', at test_it.py:19"
    assert "main reads results before main/write writes it" in told["raceprobe_cause"]
    assert properties(project.path / "junit.xml", "test_before") == {}
    assert (run.entry["plain_run"], run.entry["target"]["reproduced"]) == (
        "passed on a rerun",
        True,
    )
    for text in (run.out, summary.read_text()):
        assert told["raceprobe_cause"] in text
    assert "test_race" in (project.path / "races.html").read_text()

    _, *arguments = shlex.split(told["raceprobe_replay"])
    replayed = project.run(None, *arguments, "--race-trials=3")
    assert (replayed.result.ret, replayed.entry["failures"]) == (1, 3), replayed.out


def test_a_green_run_loads_next_to_nothing_and_prints_nothing(project):
    project.write("""
        import sys

        def test_modules():
            ours = {name.partition(".")[2] for name in sys.modules if "raceprobe" in name}
            assert ours <= {
                *("", "plugin", "config", "config.options", "errors", "values"),
                *("plugin.on_failure", "plugin.on_failure.recording"),
            }
    """)
    command = [word for word in project.command("-q") if not word.startswith("--race-")]
    watched, plain = (project.pytester.run(*command, *option) for option in ([OPTION], []))
    watched.assert_outcomes(passed=1)
    assert watched.outlines[:-1] == plain.outlines[:-1]


def test_each_kind_of_failure_gets_its_answer_and_the_result_stands(project, outside):
    project.write(
        """
        import os, pathlib

        def pytest_sessionstart():
            pathlib.Path("session.log").write_text(str(os.getpid()))

        def pytest_sessionfinish():
            with open("session.log", "a") as log:
                log.write(" finished")
        """,
        "conftest.py",
    )
    source = """
        import os, pathlib, pytest

        def test_broken():
            pathlib.Path("written.txt").write_text(str(os.getpid()))
            assert 1 + 1 == 3

        def test_polluter():
            os.environ["MODE"] = "strict"

        def test_victim():
            assert "MODE" not in os.environ

        def test_only_once():
            marker = pathlib.Path(os.environ["OUTSIDE"], "once")
            existed = marker.exists()
            marker.touch()
            assert existed

        @pytest.mark.raceprobe(False)
        def test_never_again():
            raise ValueError("no")
    """
    (project.path / "tox.ini").write_text("[pytest]\nrace_on_failure = 90s\nrace_trials = 10")
    run = project.run(source, "--junitxml=junit.xml")
    assert run.result.ret == 1
    run.result.assert_outcomes(failed=4, passed=1)
    pid = (project.path / "written.txt").read_text()
    assert (project.path / "session.log").read_text() == f"{pid} finished"

    def told(name):
        return properties(project.path / "junit.xml", name)

    assert "it fails every time, so it's no flake" in told("test_broken")["raceprobe_explanation"]
    assert "raceprobe_not_probed" not in told("test_broken")
    assert "test_polluter" in told("test_victim")["raceprobe_cause"]
    assert told("test_only_once")["raceprobe_target_reproduced"] == "false"
    assert "trial" in " ".join(run["test_only_once"]["target"]["tried"])
    assert (run["test_never_again"]["trials"], run["test_never_again"]["skipped"]) == (
        0,
        "its marker is raceprobe(False)",
    )
    assert run.result.outlines[-1] == (
        "raceprobe: 4 tests failed in the run above: 1 failing every time, 1 with a cause and a "
        "replay, 1 not reproduced, 1 not probed. That run's result stands"
    )


def test_of_many_failures_the_one_that_a_rerun_passed_comes_first_and_twins_are_folded(
    project, outside
):
    pytest.importorskip("pytest_rerunfailures")
    many = """
    import pytest

    @pytest.mark.parametrize("number", range(200))
    def test_broken(number):
        assert number < 0
    """
    project.write(many, "test_a.py")
    options = ("--reruns=1", "--tb=line", f"--race-debug={outside / 'runs.jsonl'}")
    run = project.run(RACE, OPTION, *options, plugins=("rerunfailures",))
    assert len(run.report["tests"]) == 201
    assert all(one["target"] for one in run.report["tests"])
    assert run["test_race"]["findings"][0]["replay"]
    assert "test_race" in (outside / "runs.jsonl").read_text().partition("\n")[0]
    assert sum(one["trials"] > 0 for one in run.report["tests"]) == 4
    assert "in the same way as test_a.py::test_broken[0], which fails every time" in str(
        run["test_broken[199]"]["target"]["tried"]
    )
    assert run.out.count("it fails every time") == 1


STUCK = """
    import os, pathlib, time

    def test_it():
        marker = pathlib.Path(os.environ["OUTSIDE"], "pid")
        if marker.exists():
            marker.write_text(str(os.getpid()))
            time.sleep(600)
        marker.touch()
        assert False
"""


def test_it_ends_when_its_time_is_up_and_leaves_no_process(project, outside):
    run = project.run(STUCK, "--race-on-failure=6s", timeout=90)
    assert (run.result.ret, run.entry["target"]["reproduced"]) == (1, False)
    assert not (pid := (outside / "pid").read_text()) or not psutil.pid_exists(int(pid))


def test_a_signal_during_the_probing_leaves_the_status_and_the_files(project, outside):
    project.write(STUCK)
    command = project.command("--race-on-failure=10m", "--junitxml=junit.xml")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while not ((outside / "pid").exists() and (pid := (outside / "pid").read_text())):
            assert process.poll() is None
            time.sleep(0.05)
        os.kill(process.pid, signal.SIGTERM)
        assert "the probing was interrupted" in process.communicate(timeout=90)[0]
    assert process.returncode == 1
    assert ElementTree.parse(project.path / "junit.xml").find("*/*/failure") is not None
    assert not psutil.pid_exists(int(pid))


def test_if_the_probing_crashes_the_runs_own_results_are_safe(project):
    crashes_when_collected_again = """
        import os, pathlib

        marker = pathlib.Path(os.environ["OUTSIDE"], "collected")
        marker.exists() and os.abort()
        marker.touch()

        def test_it(): assert False
    """
    run = project.run(crashes_when_collected_again, OPTION, "--junitxml=junit.xml")
    assert run.result.ret == 1
    run.result.assert_outcomes(failed=1)
    assert "the process that probes ended with status -6" in run.out
    assert (
        "status -6" in properties(project.path / "junit.xml", "test_it")["raceprobe_target_tried"]
    )


def test_an_attempt_that_a_plugin_never_reports_is_seen(project):
    project.write(
        """
        from _pytest.runner import runtestprotocol

        def pytest_runtest_protocol(item, nextitem):
            reports = runtestprotocol(item, log=False, nextitem=nextitem)
            if any(report.failed for report in reports):
                item.ihook.pytest_runtest_logreport(report=reports[-1])
                item._initrequest()
                reports = runtestprotocol(item, log=False, nextitem=nextitem)
            for report in reports:
                item.ihook.pytest_runtest_logreport(report=report)
            return True
        """,
        "conftest.py",
    )
    run = project.run(RACE, OPTION, "--race-explain=0")
    assert (run.result.ret, run.entry["plain_run"]) == (0, "passed on a rerun")


def test_a_test_that_was_probed_in_the_run_is_reported_once(project):
    source = """
        import pytest

        @pytest.mark.raceprobe(2, jitter="off")
        def test_marked(): assert False

        def test_plain(): assert False
    """
    run = project.run(source, OPTION)
    assert [(one["nodeid"], one["plain_run"]) for one in run.report["tests"]] == [
        ("test_it.py::test_marked", None),
        ("test_it.py::test_plain", "failed"),
    ]


def test_a_bad_time_is_refused_before_any_test(project):
    run = project.run("def test_it(): ...", "--race-on-failure=soon")
    assert run.result.ret == pytest.ExitCode.USAGE_ERROR
    assert "--race-on-failure must be" in run.out
