"""A pause that only outlasts the test's own timer is no failure. A real race always is."""

import pytest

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
    timer = warned.finding["timer"]
    assert (timer["actor"], timer["line"], timer["seconds"]) == ("main", 11, 0.25)
    assert 150 < warned.finding["shortest_ms"] == warned.entry["margin"]["ms"] < 300
    assert (warned.entry["outcome"], warned.entry["failures"]) == ("passed", 0)
    assert (warned.entry["trials"], warned.entry["first_failure"]) == (40, None)

    failed = project.run(None, *OPTIONS, "--race-timing=fail", "-x")
    assert (failed.finding["kind"], failed.entry["outcome"]) == ("timing", "failed")


@pytest.mark.parametrize(("timing", "outcome"), [("50ms", "passed"), ("0.5s", "failed")])
def test_with_a_time_only_a_tight_limit_fails(project, timing, outcome):
    probed = project.run(IMPATIENT, *OPTIONS, "--race-trials=8", f"--race-timing={timing}")
    assert (probed.finding["kind"], probed.entry["outcome"]) == ("timing", outcome)
    assert probed.result.ret == (outcome == "failed")


def test_a_timing_that_is_no_word_or_time_shows_the_forms(project):
    probed = project.run(IMPATIENT, "--race-trials=1", "--race-timing=soon")
    assert probed.result.ret == pytest.ExitCode.USAGE_ERROR
    assert "'warn', 'fail' or a time above zero, such as '250ms'" in probed.out


def test_a_timing_finding_has_a_cause_and_a_replay_that_fails(project):
    finding = project.run(IMPATIENT, "--race-trials=6", "--race-seed=1").finding
    assert finding["cause"].startswith("main waits up to 250 ms and counts on main/work having")
    replayed = project.run(None, f"--race-replay={finding['replay']['token']}", "--race-trials=3")
    assert (replayed.result.ret, replayed.entry["failures"]) == (1, 3)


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
import concurrent.futures, datetime, multiprocessing, queue, signal, socket, threading, time
import pytest
from limits import LIMIT
from pytest_raceprobe import Pause, jitter

pytestmark = pytest.mark.raceprobe(1, pauses=[Pause(actor="main/*", at="working", ms=250)])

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

def eventually(is_so):
    for _ in range(10):
        if is_so():
            return True
        time.sleep(LIMIT / 10)
    return False

def test_timer_of_a_helper_that_counts(start):
    done = []
    start(lambda: done.append(1))
    assert eventually(lambda: done)

def test_timer_and_a_raise(start):
    done = threading.Event()
    start(done.set)
    if not done.wait(LIMIT):
        raise RuntimeError("not yet")

def test_timer_and_a_value(start):
    out = []
    start(lambda: out.append(1)).join(LIMIT)
    assert out == [1]

def test_timer_and_then_clean_up(start):
    done = threading.Event()
    thread = start(done.set)
    was_in_time = done.wait(LIMIT)
    thread.join()
    assert was_in_time

def test_timer_of_a_socket(start):
    ours, theirs = socket.socketpair()
    with ours:
        ours.settimeout(LIMIT)
        start(theirs.close)
        assert ours.recv(1) == b""

def test_timer_of_a_lock(start):
    lock = threading.Lock()
    lock.acquire()
    start(lock.release)
    assert lock.acquire(timeout=LIMIT)

def test_timer_of_a_barrier(start):
    barrier = threading.Barrier(2)
    start(lambda: barrier.broken or barrier.wait())
    barrier.wait(LIMIT)

def test_timer_of_a_pipe(start):
    ours, theirs = multiprocessing.Pipe()
    start(lambda: theirs.send(1))
    assert [ours.recv()] if ours.poll(LIMIT) else []

def test_timer_by_datetime(start):
    began = datetime.datetime.now()
    start(list).join()
    assert (datetime.datetime.now() - began).total_seconds() // LIMIT == 0

def test_timer_that_spins(start):
    done, deadline = [], time.perf_counter() + LIMIT
    start(lambda: done.append(1))
    while not done and time.perf_counter() < deadline:
        pass
    assert done

def test_timer_that_a_watcher_reports(start):
    done, problems = threading.Event(), []
    def watch():
        if not done.wait(LIMIT):
            problems.append("too slow")
    watcher = threading.Thread(target=watch)
    watcher.start()
    start(done.set)
    watcher.join()
    assert problems == []

def test_timer_of_an_alarm(start):
    before = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("too slow"))
    signal.setitimer(signal.ITIMER_REAL, LIMIT)
    try:
        start(list).join()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)

def test_timer_of_a_token_that_a_pool_checks():
    def verify(expiry):
        jitter("working")
        if time.time() > expiry:
            raise PermissionError
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(verify, time.time() + LIMIT).result()

def test_bug_of_going_on_without_the_lock():
    lock, has_read, account = threading.Lock(), threading.Event(), {"balance": 0}
    def deposit():
        is_held = lock.acquire(timeout=LIMIT)
        balance = account["balance"]
        has_read.set()
        jitter("working")
        account["balance"] = balance + 1
        if is_held:
            lock.release()
    thread = threading.Thread(target=deposit)
    thread.start()
    has_read.wait()
    deposit()
    thread.join()
    assert account["balance"] == 2

def test_bug_of_a_missing_key_after_a_sleep(start):
    table = {}
    start(lambda: table.update(key=1))
    time.sleep(LIMIT)
    assert table["key"]

def test_bug_of_a_sleep_in_pieces(start):
    done = []
    start(lambda: done.append(1))
    for _ in range(10):
        time.sleep(LIMIT / 10)
    assert done

def test_bug_of_a_sleep_that_is_spelled_as_a_wait(start):
    done = []
    start(lambda: done.append(1))
    threading.Event().wait(LIMIT)
    assert done

def test_bug_of_a_sleep_and_a_timeouts_exception(start):
    replies = queue.Queue()
    start(lambda: replies.put(1))
    time.sleep(LIMIT)
    if replies.empty():
        raise TimeoutError

def test_bug_of_sending_again(start):
    requests, done, served = queue.Queue(), threading.Event(), []
    def serve():
        for request in iter(requests.get, None):
            served.append(request)
            done.set()
    thread = start(serve)
    while True:
        requests.put("pay")
        if done.wait(LIMIT):
            break
    requests.put(None)
    thread.join()
    assert served == ["pay"]

def test_bug_of_sending_again_on_a_socket(start):
    (ours, theirs), served = socket.socketpair(), []
    def serve():
        while theirs.recv(1):
            served.append(theirs.send(b"."))
    thread = start(serve)
    with ours, theirs:
        ours.settimeout(LIMIT)
        while True:
            ours.sendall(b"!")
            try:
                ours.recv(1)
                break
            except TimeoutError:
                continue
        ours.shutdown(socket.SHUT_WR)
        thread.join()
    assert len(served) == 1

def test_bug_of_a_deadlock_with_a_thread_that_ticks():
    lock, done = threading.Lock(), threading.Event()
    def tick():
        while not done.wait(LIMIT):
            with lock:
                pass
    def stop():
        ticker = threading.Thread(target=tick, daemon=True)
        ticker.start()
        with lock:
            work(done.set)
            ticker.join()
    job = threading.Thread(target=stop, daemon=True)
    job.start()
    job.join(5 * LIMIT)
    assert not job.is_alive()

def test_bug_of_deleting_after_giving_up(start, tmp_path):
    (path := tmp_path / "input").touch()
    found = []
    thread = start(lambda: found.append(path.exists()))
    thread.join(LIMIT)
    if thread.is_alive():
        path.unlink()
    thread.join()
    assert found == [True]

def test_bug_beside_a_constant(start):
    size, values = 0.4, []
    start(lambda: values.append(size))
    assert len(values) > size
"""


@pytest.mark.gil("time stays real, and a busy machine outlasts these limits")
def test_the_kind_of_a_failure_does_not_depend_on_its_spelling(project):
    project.write("LIMIT = 0.1", "limits.py")
    entries = project.run(PINNED).report["tests"]
    kinds = {one["nodeid"]: [finding["kind"] for finding in one["findings"]] for one in entries}
    assert len(kinds) == 28
    assert kinds == {name: ["timing" if "test_timer" in name else "error"] for name in kinds}


def test_a_pause_is_no_slow_callback_but_the_tests_own_slowness_is(project):
    source = """
        import asyncio, time
        import pytest
        from pytest_raceprobe import Pause, jitter

        @pytest.mark.raceprobe(1, pauses=[Pause(actor="*", at="step", ms=700)], explain=0)
        @pytest.mark.parametrize("own", [0, 0.6])
        def test_it(caplog, own):
            async def main():
                loop = asyncio.get_running_loop()
                loop.slow_callback_duration = 0.5
                jitter("step")
                time.sleep(own)
                await asyncio.sleep(0)
                assert type(loop.slow_callback_duration) is float

            asyncio.run(main(), debug=True)
            assert len(caplog.records) == bool(own)
    """
    project.run(source).result.assert_outcomes(passed=2)


def test_a_clock_that_is_given_more_time_never_goes_back(project):
    """If it did, a pool's wait of 0 s would outlast the pause, and a race would pass for timing."""
    run = project.run("""
        import pathlib, threading, time
        import pytest
        from pytest_raceprobe import Pause
        from pytest_raceprobe.agent.session import state

        def store(box):
            box.append(1)

        at, until = "test_it::store::box.append(1)", "test_it::test_it::seen = list(box)"

        @pytest.mark.raceprobe(2, pauses=[Pause(actor="main/store", at=at, until=until)])
        def test_it():
            box, readings = [], [time.monotonic()]
            thread = threading.Thread(target=store, args=(box,))
            thread.start()
            time.sleep(0.01)
            for _ in range(50):
                sum(range(20_000))
                readings.append(time.monotonic())
            seen = list(box)
            thread.join()
            if state.probe.provoker and state.probe.provoker.schedule.eased:
                pathlib.Path(f"in order: {readings == sorted(readings)}").touch()
            assert seen
    """)
    assert (run.entry["failures"], run.finding["kind"]) == (2, "error")
    assert [path.name for path in project.path.glob("in order*")] == ["in order: True"]
