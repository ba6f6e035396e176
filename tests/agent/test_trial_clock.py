"""The trial clock skips idle time, stands still for us, and is never the reason for a result."""

import socket
import threading

import pytest

pytestmark = pytest.mark.gil("time stays real")

# A wait lasts a minute on the trial clock, which these runs couldn't afford in real time.
PRELUDE = """
import asyncio, datetime, multiprocessing, pickle, queue, select, socket, subprocess, sys
import threading, time
from time import monotonic, sleep
import pytest
from pytest_raceprobe import Pause, jitter
from pytest_raceprobe.agent.session import state

def long():
    return 60 if state.probe.provoker and not state.probe.provoker.schedule.real_time else 0.002
"""
WAITS = """
def expect(error, wait):
    with pytest.raises(error):
        wait()

def on_a_socket(seconds):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.settimeout(seconds)
        expect(TimeoutError, lambda: ours.recv(1))

def in_a_thread(seconds):
    thread = threading.Thread(target=sleep, args=(seconds,))
    thread.start()
    thread.join()

def in_a_child(seconds):
    child = multiprocessing.get_context("fork").Process(target=sleep, args=(seconds,))
    child.start()
    child.join()

def in_a_command(seconds):
    subprocess.run([sys.executable, "-c", f"import time; time.sleep({seconds})"])

def polling(seconds):
    deadline = monotonic() + seconds
    while monotonic() < deadline:
        sleep(seconds / 20)

def under_trio(seconds):
    trio = pytest.importorskip("trio")
    trio.run(trio.sleep, seconds)

WAITS = {
    "sleep": sleep,
    "event": lambda seconds: threading.Event().wait(seconds),
    "queue": lambda seconds: expect(queue.Empty, lambda: queue.SimpleQueue().get(True, seconds)),
    "semaphore": lambda seconds: multiprocessing.Semaphore(0).acquire(timeout=seconds),
    "select": lambda seconds: select.select([], [], [], seconds),
    "asyncio": lambda seconds: asyncio.run(asyncio.sleep(seconds)),
    **{one.__name__: one for one in (on_a_socket, in_a_thread, in_a_child, in_a_command)},
    **{one.__name__: one for one in (polling, under_trio)},
}

@pytest.mark.raceprobe(2, explain=0, max_pause=0)
@pytest.mark.parametrize("name", WAITS)
def test_it(name, read=time.perf_counter):
    clocks = (read, time.time, lambda: datetime.datetime.now().timestamp())
    seconds, before = long(), [clock() for clock in clocks]
    WAITS[name](seconds)
    assert all(clock() - then >= seconds for clock, then in zip(clocks, before))
    assert pickle.loads(pickle.dumps(sleep)) is time.sleep
"""


def test_every_kind_of_wait_is_skipped_and_every_clock_agrees(project):
    probed = project.run(PRELUDE + WAITS, "--race-seed=1", timeout=50)
    assert probed.result.ret == 0, probed.out
    assert [one["real_time"] for one in probed.report["tests"]] == [None] * 12


def test_a_skipped_sleep_never_ends_early_by_the_clock(project):
    source = """
def test_it():
    if timers := state.probe.timers():
        monotonic()
        timers.clock.discount(10**6)  # as much tracing does. The clock then stands for a time
    seconds, began = long(), monotonic()
    sleep(seconds)
    assert monotonic() - began >= seconds
"""
    probed = project.run(PRELUDE + source, "--race-trials=2", "--race-max-pause=0", "--race-seed=1")
    assert (probed.result.ret, probed.entry["real_time"]) == (0, None), probed.out


def test_a_monotonic_clock_never_goes_back_while_it_stands_still(project):
    source = """
import operator

@pytest.mark.raceprobe(4, explain=0, max_pause=0)
@pytest.mark.parametrize("read", [monotonic, time.perf_counter_ns])
def test_it(read):
    timers = state.probe.timers()
    stop = timers.clock.stop if timers else float  # as another thread's recording would
    readings = list(map(operator.call, [stop, read] * 300))[1::2]
    assert readings == sorted(readings)
"""
    probed = project.run(PRELUDE + source, "--race-seed=1")
    assert [(one["failures"], one["real_time"]) for one in probed.report["tests"]] == [
        (0, None)
    ] * 2


def test_recording_uses_up_no_timer(project):
    source = """
from pytest_raceprobe.agent.accesses.recording import Recorder
from pytest_raceprobe.system import unpatched

record = Recorder.begin_statement

def record_slowly(self, strand, call, frame):
    if call.function.name == "work":
        unpatched.time.sleep(0.4)
    record(self, strand, call, frame)

Recorder.begin_statement = record_slowly

def work():
    done = []
    done.append(1)
    return done

def test_it():
    began, real = monotonic(), unpatched.time.monotonic()
    work()
    if state.probe.provoker:
        assert monotonic() - began < 1.2 <= unpatched.time.monotonic() - real
"""
    probed = project.run(PRELUDE + source, "--race-trials=2", "--race-max-pause=0", "--race-seed=1")
    assert (probed.entry["real_time"], probed.entry["provoked"]["trials"]) == (None, 1)
    assert probed.result.ret == 0, probed.out


SLEEPER = """
def store(box):
    box.append(1)

def test_it():
    box = []
    thread = threading.Thread(target=store, args=(box,))
    thread.start()
    sleep({seconds})
    try:
        assert box
    finally:
        thread.join()
"""


def test_a_lost_sleep_is_named_with_its_margin_and_its_fix(project):
    probed = project.run(PRELUDE + SLEEPER.format(seconds=0.3), "--race-trials=6", "-x")
    finding = probed.finding
    assert finding["kind"] == "error"
    assert (finding["timer"]["text"], finding["timer"]["seconds"]) == ("sleep(0.3)", 0.3)
    assert 200 < finding["shortest_ms"] < 400
    assert "main sleeps 300 ms and counts on main/store having got past" in finding["cause"]
    assert "fix     wait for main/store, with an event or a join" in probed.out


def test_beyond_max_pause_lateness_is_a_figure_and_the_tightest_are_listed(project):
    project.write(PRELUDE + SLEEPER.format(seconds=0.2), "test_roomy.py")
    project.write(PRELUDE + SLEEPER.format(seconds=0.1), "test_tight.py")
    probed = project.run(None, "--race-trials=2", "--race-max-pause=10ms", "--race-html=page.html")
    probed.result.assert_outcomes(passed=2)
    roomy, tight = (one["margin"] for one in probed.report["tests"])
    assert 50 < tight["ms"] < 140 < roomy["ms"] < 280
    assert (tight["actor"], tight["text"]) == ("main/store", "box.append(1)")
    probed.result.stdout.fnmatch_lines(["Tightest margins*", "*test_tight.py*", "*test_roomy.py*"])
    assert "Margins, the tightest first" in (project.path / "page.html").read_text()


ORDER = """Pause(
    actor="main/store", at="test_it::store::box.append(1)", until="test_it::test_it::assert box"
)"""


def test_a_longer_sleep_is_no_fix_and_a_polling_loop_is_one(project):
    marker = f"\npytestmark = pytest.mark.raceprobe(2, pauses=[{ORDER}])\n"
    longer = project.run(PRELUDE + marker + SLEEPER.format(seconds=2.1)).entry
    assert (longer["failures"], longer["ruled_out"]) == (2, [])
    polls = SLEEPER.replace("sleep({seconds})", "while not box: sleep(0.01)")
    polling = project.run(PRELUDE + marker + polls).entry
    assert (polling["failures"], len(polling["ruled_out"])) == (0, 1)


def test_a_sleep_proves_no_order(project):
    source = PRELUDE + SLEEPER.format(seconds=0.3)
    entry = project.run(source, "--race-trials=6", "--race-max-pause=50ms").entry
    assert (entry["pairs"]["seen"], entry["pairs"]["ordered"]) == (1, 0)


OTHER_CLOCKS = """
import os
from unittest import mock

pytestmark = pytest.mark.raceprobe(4, max_pause=0)

def test_compares_with_a_files_time(tmp_path):
    began = time.time()
    sleep(0.1)
    (tmp_path / "file").touch()
    assert os.path.getmtime(tmp_path / "file") > began + 0.05

def test_mocks_the_clock():
    with mock.patch("time.time", return_value=1.0):
        sleep(0.01)
        assert time.time() == 1.0

def test_freezes_it():
    with pytest.importorskip("freezegun").freeze_time("2020-01-01"):
        assert datetime.datetime.now().year == 2020

def test_travels():
    with pytest.importorskip("time_machine").travel(0, tick=False):
        assert time.time() == 0

@pytest.mark.raceprobe(4, real_time=True, max_pause=0)
def test_asks():
    sleep(long())
"""


def test_a_test_that_cannot_bear_the_clock_or_has_its_own_runs_on_real_time(project):
    probed = project.run(PRELUDE + OTHER_CLOCKS, "-v")
    assert probed.result.ret == 0, probed.out
    reasons = [one["real_time"] for one in probed.report["tests"] if one["trials"]]
    assert all(reasons), reasons
    assert "came on the trial clock only" in reasons[0]
    assert probed.out.count("it ran on real time") == len(reasons)
    assert [one["trials"] for one in probed.report["tests"]][:2] == [4, 4]


def test_no_limit_is_skipped_while_an_answer_may_come_from_outside(project):
    def serve():
        for _ in range(3):
            with server.accept()[0] as client:
                threading.Event().wait(0.1)
                client.send(b"x")

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        source = f"""
def test_server():
    with socket.create_connection({server.getsockname()}, timeout=30) as client:
        assert client.recv(1) == b"x"

def test_command():
    subprocess.run(["sleep", "0.1"], timeout=30)
"""
        probed = project.run(PRELUDE + source, "--race-trials=3", "--race-debug=debug.jsonl")
    probed.result.assert_outcomes(passed=2)
    assert '"failed"' not in (project.path / "debug.jsonl").read_text()


def test_time_never_goes_back_for_what_outlives_a_trial(project):
    source = """
seen, threads = [], []

def watch():
    while True:
        before = monotonic()
        sleep(0.002)
        seen.append(monotonic() >= before)

@pytest.mark.raceprobe(6, max_pause=0)
def test_thread():
    threading.Thread(target=watch, daemon=True).start()
    sleep(0.05)

def test_it_never_saw_that():
    assert seen and all(seen)

last = [0.0]

@pytest.mark.raceprobe(10, max_pause=0)
def test_kept_reading():
    assert monotonic() >= last[0]
    sleep(0.2)
    last[0] = monotonic()
"""
    probed = project.run(PRELUDE + source)
    assert probed.result.ret == 0, probed.out


DATES = """
def test_same_day():
    first = datetime.date.today()
    assert datetime.datetime.now().date() == first

def test_same_minute():
    stamps = [time.strftime("%H:%M") for _ in range(3)]
    assert stamps[0] == stamps[2]

def test_a_files_age(tmp_path):
    began = time.time()
    (tmp_path / "file").touch()
    assert time.time() >= began > (tmp_path / "file").stat().st_mtime - 3
    assert began < (tmp_path / "file").stat().st_mtime + 3
"""


def test_the_fault_clock_turns_the_smallest_unit_that_matters(project):
    options = ("--race-trials=12", "--race-faults=clock", "--race-stop-after=1")
    probed = project.run(PRELUDE + DATES, *options)
    probed.result.assert_outcomes(passed=1, failed=2)
    for name, unit in (("test_same_day", "day"), ("test_same_minute", "minute")):
        [finding] = probed[name]["findings"]
        assert finding["conditions"] == [{"kind": "wall_clock", "value": unit}]
        assert finding["replay"]["failures"] == finding["replay"]["trials"]


def test_a_worker_that_takes_a_job_in_each_round_is_not_slowed_as_a_spinner(project):
    source = """
def serve(jobs):
    while True:
        job = jobs.recv() if jobs.poll(20) else None
        if job is None:
            return
        del job

def test_it():
    ours, theirs = multiprocessing.Pipe()
    for job in [*["job"] * 100, None]:
        ours.send(job)
    serve(theirs)
    if state.probe.provoker:
        watched = state.probe.provoker.scheduler.watchlist.watched[id(serve.__code__)]
        assert not watched.spins
"""
    probed = project.run(PRELUDE + source, "--race-trials=2", "--race-max-pause=0", "--race-seed=1")
    assert (probed.result.ret, probed.entry["provoked"]["trials"]) == (0, 1), probed.out
