"""A pause that only outlasts the test's own timer is no failure. A real race always is."""

from pytest_raceprobe.agent.source import OWN
from pytest_raceprobe.diagnose.evidence import Dwell, Evidence, Function, Paused
from pytest_raceprobe.diagnose.stacks import Locator
from pytest_raceprobe.diagnose.timers import outlasted_timer
from pytest_raceprobe.plan import Place, Site

IMPATIENT = """
import threading

def work(done):
    done.set()

def test_it():
    done = threading.Event()
    thread = threading.Thread(target=work, args=(done,))
    thread.start()
    try:
        assert done.wait(0.25)
    finally:
        thread.join()
"""
OPTIONS = ("--race-trials=300", "--race-seed=1", "--race-explain=0")


def test_an_outlasted_timeout_warns_or_fails_as_asked(project):
    warned = project.run(IMPATIENT, *OPTIONS, "--race-focus=test_it", "--race-trials=40", "-x")
    assert warned.finding["kind"] == "timing"
    assert "test_it.py:11  assert done.wait(0.25)" in warned.finding["explanation"]
    assert (warned.entry["outcome"], warned.entry["failures"]) == ("passed", 0)
    assert (warned.entry["trials"], warned.entry["first_failure"]) == (40, None)

    failed = project.run(None, *OPTIONS, "--race-timing=fail", "-x")
    assert (failed.finding["kind"], failed.entry["outcome"]) == ("timing", "failed")


def test_a_lost_wake_up_is_real_though_it_ends_in_a_timeout(project):
    probed = project.run(
        """
        import threading

        def serve(wake, started, finished):
            started.set()
            wake.clear()
            if wake.wait(0.3):
                finished.append(True)

        def test_it():
            wake, started, finished = threading.Event(), threading.Event(), []
            thread = threading.Thread(target=serve, args=(wake, started, finished))
            thread.start()
            started.wait()
            wake.set()
            thread.join()
            assert finished
        """,
        *OPTIONS,
        "-x",
    )
    assert (probed.finding["kind"], probed.entry["outcome"]) == ("error", "failed")


def timer_for(tmp_path, lines, dwells):
    """`worker` was paused from 0 to 0.5 s, where 0.2 s is the least that fails."""
    path = tmp_path / "test_it.py"
    path.write_text("\n".join(lines))
    evidence = Evidence(
        functions={("m", "f"): Function(str(path), OWN, range(1, len(lines) + 1))},
        pauses=[Paused(Site("worker", Place("m", "f", 1), 1), 0.0, 0.5, 0, "host")],
        dwells=[Dwell(actor, Place("m", "f", line), *times) for actor, line, *times in dwells],
    )
    return outlasted_timer(evidence, 0.2, Locator([str(path)], str(tmp_path)), [str(path)])


def test_a_sleep_that_ends_during_the_pause_is_the_timer(tmp_path):
    timer = timer_for(tmp_path, ["time.sleep(NAP)"], [("main", 1, 0, 0.2, 0, 0)])
    assert timer == "the wait of main at test_it.py:1  time.sleep(NAP)"


def test_a_timeout_that_ends_after_the_pause_is_not(tmp_path):
    assert timer_for(tmp_path, ["done.wait(3)"], [("main", 1, 0, 3, 0, 0)]) is None


def test_a_limit_that_nobody_waits_on_is_found_by_its_value(tmp_path):
    assert "assert elapsed < 0.2" in timer_for(tmp_path, ["assert elapsed < 0.2"], [])


def test_other_numbers_are_no_limit(tmp_path):
    assert timer_for(tmp_path, ["assert elapsed < 20", "size = 0.2"], []) is None


def test_a_pause_that_outlasts_real_work_is_a_race_whatever_sleeps_nearby(tmp_path):
    dwells = [("main", 1, 0, 0.2, 0, 0.2), ("heartbeat", 2, 0, 0.2, 0, 0)]
    assert timer_for(tmp_path, ["evaluate()", "time.sleep(0.2)"], dwells) is None
