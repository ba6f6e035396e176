"""A test that passes under plain pytest passes here: it meets nothing of ours."""

import pytest

NO_PY_SPY = (
    "from pytest_raceprobe.execution import native_frames\nnative_frames._PROGRAM = 'no-py-spy'\n"
)


def test_threads_signals_mocks_and_warnings(project):
    source = """
        import _thread, ctypes, itertools, os, signal, subprocess, sys, threading, warnings, weakref
        from unittest import mock
        import psutil, pytest

        AT_FIRST = psutil.Process().num_threads(), list(map(signal.getsignal, range(1, 65)))

        def test_no_thread_child_or_handler():
            threads, handlers = AT_FIRST
            assert (_thread._count(), psutil.Process().num_threads()) == (0, threads)
            assert list(map(signal.getsignal, range(1, 65))) == handlers
            assert not psutil.Process().children()

        def test_a_blocked_signal_stays_pending():
            earlier = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            os.kill(os.getpid(), signal.SIGUSR1)
            assert signal.sigwait({signal.SIGUSR1}) == signal.SIGUSR1
            blocked = signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
            assert signal.valid_signals() - blocked == {signal.SIGKILL, signal.SIGSTOP}
            assert signal.pthread_sigmask(signal.SIG_BLOCK, []) == earlier == set()

        def test_no_reference_is_kept():
            event = threading.Event()
            gone = weakref.ref(event)
            thread = threading.Thread(target=event.set)
            thread.start()
            thread.join()
            del event
            assert gone() is None

        def test_a_child_dies_of_sigint():
            code = "raise KeyboardInterrupt"
            assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGINT

        def test_a_chained_handler():
            got = []
            previous = signal.signal(signal.SIGTERM, lambda *args: got.append(callable(previous)))
            signal.raise_signal(signal.SIGTERM)
            signal.signal(signal.SIGTERM, previous)
            assert got == [False]

        @pytest.mark.raceprobe(isolate=True)
        def test_a_warning_that_cannot_be_pickled():
            class Local(ResourceWarning):
                lock = threading.Lock()
            warnings.warn(Local("it holds a lock", threading.Lock()))

        class TestUnderWideMocks:
            @pytest.fixture(scope="class")
            def mocks(self):
                names = ("os.listdir", "os.statvfs", "time.sleep", "psutil.pids", "psutil.Process")
                patches = [mock.patch(name, side_effect=AssertionError(name)) for name in names]
                yield [patch.start() for patch in patches]
                mock.patch.stopall()

            def test_with_a_child(self, mocks):
                subprocess.run(["true"], check=True)
                assert not any(one.called for one in mocks)
    """
    run = project.run(source, "--race-trials=3", "-Walways")
    run.result.assert_outcomes(passed=7)
    assert "ResourceWarning: ('it holds a lock'" in run.out


def test_a_hang_is_caught_whatever_the_test_did_to_signals(project):
    source = """
import signal, threading
import pytest

pytestmark = pytest.mark.raceprobe(1, jitter="off", timeout=0.3)

def test_blocks_all():
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        threading.Event().wait()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)

def test_resets_all():
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    threading.Event().wait()
    """
    run = project.run(NO_PY_SPY + source)
    assert [one["findings"][0]["kind"] for one in run.report["tests"]] == ["hang", "hang"]


def test_a_timed_wait_is_no_hang(project):
    source = """
import asyncio, collections, concurrent.futures, ctypes, subprocess, threading, time
import pytest
from pytest_raceprobe.execution import time_limit

time_limit._LEAST_LEARNED, time_limit._LEAST_PATIENCE, time_limit._TIMES_SLOWEST = 0.2, 0.9, 1
calls = collections.Counter()

def in_a_thread(seconds):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(threading.Event().wait, seconds).result()

WAYS = {
    "asyncio": lambda seconds: asyncio.run(asyncio.sleep(seconds)),
    "thread": in_a_thread,
    "child": lambda seconds: subprocess.run(["sleep", str(seconds)]),
}

@pytest.mark.raceprobe(2, jitter="off")
@pytest.mark.parametrize("way", WAYS)
def test_it(way):
    calls[way] += 1
    WAYS[way](1.5 * (calls[way] - 1))
    """
    project.run(NO_PY_SPY + source).result.assert_outcomes(passed=3)


def test_a_librarys_server_outlives_the_trial_but_not_the_run(project):
    run = project.run("""
        import functools, os
        import pytest

        @functools.cache
        def server():
            reads, writes = os.pipe()
            actions = [(os.POSIX_SPAWN_DUP2, reads, 0)]
            pid = os.posix_spawnp("cat", ["cat"], os.environ, file_actions=actions)
            os.close(reads)
            return writes

        @pytest.mark.raceprobe(3, jitter="off")
        def test_it():
            os.write(server(), b"still there?")
    """)
    run.result.assert_outcomes(passed=1)


def test_pyfakefs(project):
    pytest.importorskip("pyfakefs")
    source = """
import os, pathlib, threading
import pytest

def test_not_probed(fs_module):
    pass

@pytest.mark.raceprobe(6)
def test_writes(fs_module):
    thread = threading.Thread(target=pathlib.Path("/notes").write_text, args=("one",))
    thread.start()
    thread.join()
    assert os.path.getsize("/notes") == 3

@pytest.mark.raceprobe(2, jitter="off", timeout=0.3)
def test_hangs(fs_module):
    threading.Event().wait()
    """
    run = project.run(source, plugins=["fakefs"])
    run.result.assert_outcomes(passed=2, failed=1)
    assert run["test_hangs"]["findings"][0]["summary"].startswith("hang in main at test_it.py:16")


def test_gevent(project):
    pytest.importorskip("gevent")
    project.write(f"from gevent import monkey\nmonkey.patch_all()\n{NO_PY_SPY}", "conftest.py")
    run = project.run("""
        import subprocess, threading, time
        import pytest

        @pytest.mark.raceprobe(6)
        def test_greenlets_take_turns():
            counts = [0]

            def count():
                before = counts[0]
                counts[0] = before + 1

            threads = [threading.Thread(target=count) for _ in range(3)]
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]
            assert subprocess.check_output(["echo", str(counts[0])]) == b"3\\n"

        @pytest.mark.raceprobe(2, jitter="off", timeout=0.3)
        def test_hangs():
            time.sleep(600)
    """)
    run.result.assert_outcomes(passed=1, failed=1)
    [hang] = run["test_hangs"]["findings"]
    assert hang["summary"] == "hang in main at test_it.py:19 on `time.sleep(600)`"
    assert "Traceback" not in hang["output"]


def test_no_process_of_ours_takes_the_events_of_gevents_loop(project):
    pytest.importorskip("gevent")
    source = """
        import os, pathlib
        import gevent, pytest

        gevent.sleep(0.001)  # so that the loop is older than our forks

        def watched_by_the_loop():
            epoll = pathlib.Path(f"/proc/self/fdinfo/{gevent.get_hub().loop.fileno()}")
            rows = map(str.split, epoll.read_text().splitlines())
            return [int(row[1]) for row in rows if row[:1] == ["tfd:"]]

        def test_earlier():
            gevent.sleep(0.3)

        @pytest.mark.raceprobe(3)
        def test_it():
            gevent.sleep(0.001)
            targets = [os.readlink(f"/proc/self/fd/{fd}") for fd in watched_by_the_loop()]
            assert targets == ["anon_inode:[eventfd]"]
    """
    project.write("from gevent import monkey\nmonkey.patch_all()", "conftest.py")
    project.run(source).result.assert_outcomes(passed=2)


def test_time_that_tracing_took_is_no_hang(project):
    run = project.run("""
        import sys
        import pytest
        from pytest_raceprobe import Pause

        def is_traced():
            if sys.version_info < (3, 12):
                return sys.gettrace() is not None
            return any(map(sys.monitoring.get_tool, range(6)))

        PAUSE = Pause(actor="main", at="test_it::test_it::while is_traced():", visit=1, ms=1)

        @pytest.mark.raceprobe(1, timeout=1, pauses=[PAUSE])
        def test_it():
            rounds = 0
            while is_traced():
                rounds += 1
            assert rounds
    """)
    assert (run.entry["outcome"], run.entry["trials"]) == ("passed", 1)
