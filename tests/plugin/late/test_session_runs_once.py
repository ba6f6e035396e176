"""What other processes do for a test touches nothing of the session's: fixtures, hooks, outputs."""

import json
import textwrap

import plugin_support
import pytest
from plugin_support import junit, logged

# By a command, since what another process's tests write through Python is undone.
LOG = 'def log(name, line=""): os.system(f"echo {line} >> \'{name}\'")\n'


def module(source):
    return plugin_support.module(LOG + textwrap.dedent(source))


# It fails every time, so it's also tried in another process.
FAILS = """
    @pytest.mark.raceprobe(2)
    def test_fails(): assert not "broken"
"""


@pytest.mark.parametrize("how", ["check", "interpreters"])
def test_a_wide_fixture_is_up_in_one_process_at_a_time_and_shows_its_error(project, how):
    marker = {"check": "2", "interpreters": "2, interpreters=2, explain=0"}[how]
    source = f"""
        @pytest.fixture(scope="session", autouse=True)
        def rows(request):
            log("events", "up")
            rows = []
            def end():
                log("events", "down")
                assert not rows, "a row was left"
            request.addfinalizer(end)
            return rows

        def test_adds(rows): rows.append("ann")

        @pytest.mark.raceprobe({marker})
        def test_fails(): assert not "broken"

        def test_reads(rows):
            log("events", "reads")
            assert rows == ["ann"]
    """
    probed = project.run(module(source))
    probed.result.assert_outcomes(passed=2, failed=1, errors=1)
    assert "a row was left" in probed.out
    events = logged(project, "events")
    assert events[:5] == ["up", "reads", "down", "up", "down"]
    assert events[3:] == ["up", "down"] * (len(events[3:]) // 2)


HOOKS = """
    import os, shutil, subprocess

    def pytest_sessionstart():
        os.replace(".env", ".env.saved")
        open(".env", "w").write("test")
        os.mkdir("scratch")
        subprocess.run("echo start >> calls", shell=True)

    def pytest_sessionfinish():
        os.replace(".env.saved", ".env")
        shutil.rmtree("scratch")
        subprocess.run("echo finish >> calls", shell=True)
"""


@pytest.mark.parametrize("woken_by", ["option", "marker"])
def test_session_hooks_run_once(project, woken_by):
    project.write(HOOKS, "conftest.py")
    project.write("mine", ".env")
    project.write("def test_other(): ...", "test_other.py")
    project.write(module("def test_pid(): log('pids', os.getpid())"), "test_a.py")
    marker = "@pytest.mark.raceprobe(2, isolate=False)"
    project.write(module(f"{marker}\ndef test_it(): log('pids', os.getpid()); 1 / 0"))
    words = [one for one in project.command() if woken_by == "option" or "--race-" not in one]
    project.pytester.run(*words).assert_outcomes(passed=2, failed=1)
    assert len(set(logged(project, "pids"))) == 2
    assert logged(project, "calls") == ["start", "finish"]
    assert logged(project, ".env") == ["mine"]


def test_an_interpreter_that_must_start_a_session_keeps_its_files_and_never_finishes_it(project):
    project.write(HOOKS, "conftest.py")
    project.write("mine", ".env")
    source = "def test_it(): assert open('.env').read() == 'test'"
    project.run(source, "--race-trials=2", "--race-interpreters=2").result.assert_outcomes(passed=1)
    assert logged(project, "calls").count("finish") == 1
    assert logged(project, ".env") == ["mine"]


REPORTER = """
    import os

    def pytest_configure(config):
        config.mine = open("kept-open", "w", buffering=1)
        config.mine.write(f"{os.getpid()}\\n")
        open(f"started-{os.getpid()}", "w").close()

    def pytest_runtest_setup(item):
        item.config.mine.write(f"{os.getpid()}\\n")
        item.config.cache.set("last/pid", os.getpid())

    def pytest_runtest_makereport():
        print(os.getpid(), file=open("made", "a"))

    def pytest_runtest_logreport(report):
        print(report.head_line, report.when, file=open("logged", "a"))
"""


@pytest.mark.parametrize("process", ["fork", "interpreter"])
def test_no_output_of_the_run_is_written_by_another_process(project, process):
    project.write(REPORTER, "conftest.py")
    if process == "interpreter":
        project.write("def test_other(): ...", "test_other.py")
    source = """
        import logging

        def test_first(tmp_path):
            (tmp_path / "kept").touch()
            logging.warning("logged by %s", os.getpid())
            log("pids", os.getpid())

        @pytest.mark.raceprobe(2, isolate=False)
        def test_fails():
            logging.warning("logged by %s", os.getpid())
            log("pids", os.getpid())
            assert not "broken"
    """
    probed = project.run(module(source), "--log-file=run.log", "--debug=debug.log", "--junitxml=j")
    ours, *others = dict.fromkeys(logged(project, "pids"))
    assert others
    assert probed.result.parseoutcomes()["failed"] == 1
    for name in ("kept-open", "made", "run.log"):
        assert {line.split()[-1] for line in logged(project, name)} == {ours}, name
    assert logged(project, ".pytest_cache/v/last/pid") == [ours]
    assert [one.name for one in project.path.glob("started-*")] == [f"started-{ours}"]
    assert logged(project, "logged").count("test_fails call") == 1
    assert "\0" not in (debug := (project.path / "debug.log").read_text())
    assert debug.count("versions pytest-") == 1
    assert len(list(project.path.glob("basetemp/test_first0/kept"))) == 1


POLLUTED = """
    def test_sets(): os.environ["WORLD"] = "4"

    @pytest.mark.raceprobe(2, spread=False)
    def test_reads(): assert "WORLD" not in os.environ, "set"

    def test_next(): log("ran", "next")
    def test_also_fails(): assert False
    def test_last(): log("ran", "last")
"""


@pytest.mark.parametrize(
    ("option", "ran", "failed"), [("-x", [], 1), ("--maxfail=2", ["next"], 2), ("--sw", [], 1)]
)
def test_a_held_failure_stops_the_run_in_time_and_is_reported_whole(project, option, ran, failed):
    project.write("", "ran")
    probed = project.run(module(POLLUTED), option, "--junitxml=run.xml")
    probed.result.assert_outcomes(passed=1 + len(ran), failed=failed)
    assert logged(project, "ran") == ran
    assert "test_sets leaves the environment variable WORLD" in probed.finding["cause"]
    written = (project.path / "run.xml").read_text()
    assert written.count('name="test_reads"') == 1
    assert "test_sets leaves the environment variable WORLD" in written


def test_under_x_only_the_first_target_that_earlier_tests_bring_on_is_reported(project):
    source = """
        def test_sets(): os.environ["WORLD"] = "4"
        def test_one(): assert "WORLD" not in os.environ, "set"
        def test_two(): assert "WORLD" not in os.environ, "set"
    """
    for name in ("test_one", "test_two"):
        project.write(junit("test_sets", name, failed=name, message="AssertionError: set"), name)
    probed = project.run(module(source), "--race-from=test_one", "--race-from=test_two", "-x")
    probed.result.assert_outcomes(failed=1)
    assert (probed.result.ret, probed["test_one"]["target"]["reproduced"]) == (1, True)


@pytest.mark.parametrize(
    ("ending", "status"), [("raise KeyboardInterrupt", 2), ("os._exit(7)", 7)], ids=["^C", "crash"]
)
def test_a_run_that_ends_early_keeps_a_held_failure(project, ending, status):
    source = f"\n    def test_first(): ...\n{FAILS}\n    def test_ends(): {ending}"
    probed = project.run(module(source))
    assert (probed.result.ret, probed.entry["outcome"], probed.entry["failures"]) == (
        status,
        "failed",
        2,
    )
    assert ("1 failed" in probed.out) == (status == 2)


def test_the_report_on_disk_has_each_test_once_after_a_held_one_is_finished(project):
    conftest = """
        import shutil, pytest

        @pytest.hookimpl(wrapper=True)
        def pytest_runtestloop():
            result = yield
            shutil.copy("report.json", "partial.json")
            return result
    """
    project.write(conftest, "conftest.py")
    project.run(module(POLLUTED), "--race-trials=2", "-k", "not also")
    tests = json.loads((project.path / "partial.json").read_text())["tests"]
    names = [one["nodeid"].partition("::test_")[2] for one in tests]
    assert names == ["sets", "next", "last", "reads"]
    assert "test_sets leaves" in tests[-1]["findings"][0]["cause"]


def test_a_worker_waits_for_the_fixtures_of_the_others(project):
    source = """
        @pytest.fixture(scope="session", autouse=True)
        def server():
            log("events", "up")
            yield
            log("events", "down")
            log("torn down")

        @pytest.mark.xdist_group("a")
        def test_first(): ...

        @pytest.mark.xdist_group("a")
        @pytest.mark.raceprobe(2)
        def test_fails(): assert not "broken"

        @pytest.mark.xdist_group("b")
        def test_outlasts():
            wait_for("torn down")
            time.sleep(1)  # in which a worker that didn't wait would have begun
    """
    probed = project.run(module(source), "-n2", "--dist=loadgroup", plugins=["xdist"])
    probed.result.assert_outcomes(passed=2, failed=1)
    assert logged(project, "events")[3:] == ["down", "up", "down"]


def test_a_held_failure_outlives_its_worker(project):
    source = f"\n    def test_first(): ...\n{FAILS}\n    def test_crashes(): os._exit(1)"
    probed = project.run(module(source), "-n1", plugins=["xdist"])
    probed.result.assert_outcomes(passed=1, failed=2)
    assert (probed.entry["failures"], probed.entry["lost"]) == (2, False)


@pytest.mark.parametrize("limit", ["--race-explain", "--race-duration", "--race-budget"])
def test_when_the_time_is_up_no_more_tests_begin_and_the_teardown_runs_to_its_end(project, limit):
    source = """
        @pytest.fixture(scope="module")
        def slow():
            log("events", "up")
            yield
            time.sleep(2.5)
            log("events", "down")

        def test_outlasts_the_limit(slow): ...
    """
    project.write(module(source), "test_a.py")
    project.write(module("def test_second(): log('events', 'second')\ndef test_victim(): ..."))
    listed = junit("test_second", "test_victim", failed="test_victim", message="KeyError: 1")
    first = '<testsuite><testcase classname="test_a" name="test_outlasts_the_limit"/>'
    project.write(listed.replace("<testsuite>", first), "ci.xml")
    options = ("--race-from=ci.xml", "--race-trials=1", f"{limit}=2s")
    probed = project.run(None, *options)
    probed.result.assert_outcomes(passed=1)
    assert logged(project, "events") == ["up", "down"]
    assert "until the time ran out in test_a.py" in probed.entry["target"]["tried"][-1]


@pytest.mark.parametrize(
    ("body", "events", "errors"),
    [("pass", ["up", "down"], 0), ("signal.signal(signal.SIGTERM, signal.SIG_IGN)", ["up"], 1)],
    ids=["interrupted", "killed"],
)
def test_an_earlier_test_that_hangs_is_torn_down_or_else_that_is_an_error(
    project, body, events, errors
):
    impatient = """
        from pytest_raceprobe.plugin.worker import supervising
        supervising._BODY_SECONDS, supervising._EXIT_SECONDS = 0.0, 2.0
    """
    project.write(impatient, "conftest.py")
    source = f"""
        import signal

        @pytest.fixture(scope="module")
        def server():
            log("events", "up")
            yield
            log("events", "down")

        def test_hangs(server): {body}; time.sleep(600)
        def test_victim(): ...
    """
    project.write(
        junit("test_hangs", "test_victim", failed="test_victim", message="KeyError: 1"), "ci"
    )
    probed = project.run(module(source), "--race-from=ci", "--race-trials=1", "--race-explain=2s")
    probed.result.assert_outcomes(passed=1, errors=errors)
    assert logged(project, "events") == events
    assert ("killed before it had torn its fixtures down" in probed.out) == bool(errors)
