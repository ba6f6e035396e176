"""A pause that only outlasts the test's own timer is no failure. A real race always is."""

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


PINNED = """
import concurrent.futures, queue, threading, time
import pytest
from limits import LIMIT
from pytest_raceprobe import Pause, jitter

pytestmark = pytest.mark.raceprobe(1, pauses=[Pause(actor="main/*", at="working", ms=400)])

def work(result):
    jitter("working")
    result()

@pytest.fixture
def start():
    threads = []
    def start(result):
        threads.append(threading.Thread(target=work, args=(result,)))
        threads[-1].start()
        return threads[-1]
    yield start
    threads[0].join()

def test_timer_measured_against_a_limit_elsewhere(start):
    began = time.monotonic()
    start(list).join()
    elapsed = time.monotonic() - began
    assert elapsed < LIMIT

def test_timer_of_a_join(start):
    thread = start(list)
    thread.join(LIMIT)
    stuck = thread.is_alive()
    assert not stuck

def test_timer_of_a_future():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(work, list).result(LIMIT)

def test_timer_in_native_code(start):
    replies = queue.SimpleQueue()
    start(lambda: replies.put(1))
    assert replies.get(timeout=LIMIT)

def test_timer_of_a_loop(start):
    done = []
    start(lambda: done.append(1))
    deadline = time.monotonic() + LIMIT
    while not done:
        if time.monotonic() > deadline:
            pytest.fail("too slow")
        time.sleep(0.01)

def wait_until(is_so, timeout):
    for _ in range(10):
        time.sleep(timeout / 10)
    return is_so()

def test_timer_of_a_helper(start):
    done = []
    start(lambda: done.append(1))
    assert wait_until(lambda: bool(done), LIMIT)

def test_bug_of_a_missing_key_after_a_sleep(start):
    table = {}
    start(lambda: table.update(key=1))
    time.sleep(LIMIT)
    assert table["key"]

def test_bug_of_a_wrong_value_after_a_timeout(start):
    done, values = threading.Event(), []
    start(lambda: (values.append(1), done.set()))
    count = done.wait(LIMIT) + len(values)
    assert count == 2

def test_bug_beside_a_constant(start):
    size, values = 0.4, []
    start(lambda: values.append(size))
    assert len(values) > size
"""


def test_a_failure_is_timing_only_if_it_is_the_timer_itself(project):
    project.write("LIMIT = 0.1", "limits.py")
    entries = project.run(PINNED).report["tests"]
    kinds = {one["nodeid"]: [finding["kind"] for finding in one["findings"]] for one in entries}
    assert len(kinds) == 9
    assert kinds == {name: ["timing" if "test_timer" in name else "error"] for name in kinds}
