"""Hangs become findings, and the trials go on."""

import shutil
import signal
import subprocess
import sys

import pytest


def lines_of(finding, actor):
    return [
        frame["text"]
        for stack in finding["stacks"]
        if actor in stack["actors"]
        for frame in stack["frames"]
    ]


@pytest.fixture
def without_py_spy(project):
    """It takes seconds for each new hang."""
    project.write(
        "from pytest_raceprobe.execution import native_frames\n"
        "native_frames._PROGRAM = 'no-py-spy'",
        "conftest.py",
    )


@pytest.mark.usefixtures("without_py_spy")
@pytest.mark.slow
def test_every_stuck_thread_of_every_process_is_shown_and_folded(project):
    run = project.run("""
        import collections, ctypes, multiprocessing, os, signal, subprocess, sys, threading, time
        import pytest

        pytestmark = pytest.mark.raceprobe(4, jitter="off", timeout=1)
        calls = collections.Counter()

        @pytest.fixture
        def hangs(request):
            calls[request.node.name] += 1
            return calls[request.node.name] == 2

        def hold_the_gil():
            libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
            libc.pthread_mutex_lock(mutex)
            libc.pthread_mutex_lock(mutex)  # again

        def _listener():
            threading.Event().wait()

        def work(rank, hangs):
            print("said before the hang")
            if hangs and rank == 0:
                threading.Thread(target=_listener).start()
                hold_the_gil()
            time.sleep(600 * hangs)

        @pytest.mark.ranks(4)
        def test_ranks(ranks, hangs):
            ranks.spawn(work, args=(hangs,), check=False)

        @pytest.mark.ranks(2)
        def test_stopped(ranks, hangs):
            ranks.spawn(lambda rank: hangs and rank and os.kill(os.getpid(), signal.SIGSTOP))

        def test_own_child(hangs):
            child = multiprocessing.get_context("fork").Process(target=work, args=(1, hangs))
            child.start()
            child.join()

        def test_command(hangs):
            if hangs:
                subprocess.run([sys.executable, "sleeper.py"], check=True)

        def test_threads(hangs):
            one, two, met = threading.Lock(), threading.Lock(), threading.Barrier(2)

            def cross(first, second):
                with first:
                    met.wait()
                    second.acquire(hangs)

            pairs = [(one, two), (two, one)]
            threads = [threading.Thread(target=cross, args=pair) for pair in pairs]
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]

        def test_spin(hangs):
            while hangs:
                try:
                    pass
                except Exception:
                    pass

        def test_swallows(hangs):
            while hangs:
                try:
                    time.sleep(600)
                except BaseException:
                    pass

        def test_regex(hangs):
            import re
            re.match("(a+)+$", "a" * 60 * hangs + "b")

        open("sleeper.py", "w").write("import time\\ntime.sleep(600)")
    """)
    assert run.result.ret == 1  # which also shows that deadlocked threads didn't hold up the exit
    for entry in run.report["tests"]:
        kinds = [(finding["kind"], finding["count"]) for finding in entry["findings"]]
        assert (entry["trials"], kinds) == (4, [("hang", 1)]), entry["nodeid"]
    found = {
        entry["nodeid"].partition("::")[2]: entry["findings"][0] for entry in run.report["tests"]
    }
    assert lines_of(found["test_ranks"], "rank0")[-1].endswith("# again")
    assert "threading.Event().wait()" in lines_of(found["test_ranks"], "rank0/_listener")
    assert ["rank1", "rank2", "rank3"] in [one["actors"] for one in found["test_ranks"]["stacks"]]
    assert "said before the hang" in found["test_ranks"]["output"]
    assert "rank1 was stopped (SIGSTOP)" in found["test_stopped"]["notes"]
    assert lines_of(found["test_own_child"], "rank1")[-1] == "time.sleep(600 * hangs)"
    assert lines_of(found["test_command"], "main/sleeper") == ["time.sleep(600)"]
    assert lines_of(found["test_threads"], "main/cross#2")[-1] == "second.acquire(hangs)"
    assert "threads left running" in " ".join(run["test_threads"]["notes"])
    assert "os.kill" in lines_of(found["test_stopped"], "rank1")[-1]
    assert "re.match" in " ".join(lines_of(found["test_regex"], "main"))


@pytest.mark.usefixtures("without_py_spy")
def test_a_timeout_is_learned_and_slow_work_is_no_hang(project):
    run = project.run("""
        import itertools, threading, time
        import pytest
        from pytest_raceprobe.execution import time_limit

        time_limit._LEAST_LEARNED = 0.3
        calls = itertools.count(1)

        @pytest.mark.raceprobe(5, jitter="off")
        def test_it():
            call, began = next(calls), time.monotonic()
            if call == 2:
                threading.Event().wait()
            while call == 3 and time.monotonic() < began + 1:
                pass

        @pytest.mark.raceprobe(2, jitter="off")
        def test_sleeps():
            if next(calls) == 7:
                time.sleep(1.5)
    """)
    assert [(one["kind"], one["count"]) for one in run["test_it"]["findings"]] == [("hang", 1)]
    assert run["test_it"]["strip"] == ".F..."
    assert run["test_it"]["seconds"] < 60
    assert run["test_sleeps"]["outcome"] == "passed"


@pytest.mark.usefixtures("without_py_spy")
def test_a_trial_that_ends_while_it_is_examined_is_no_hang(project):
    run = project.run("""
        import sys, threading, time
        import pytest
        from pytest_raceprobe import Pause, jitter
        from pytest_raceprobe.execution import watchdog

        is_examined, main = threading.Event(), threading.get_ident()

        def idle_once_it_has_ended(*args):
            is_examined.set()
            while sys._current_frames()[main].f_code is not watchdog.Watchdog.release.__code__:
                time.sleep(0.001)
            return watchdog.Life(False, False, 0.0)

        watchdog.signs_of_life = idle_once_it_has_ended

        @pytest.mark.raceprobe(1, timeout=1, pauses=[Pause(actor="main", at="traced", ms=1)])
        def test_it():
            jitter("traced")
            is_examined.wait()
    """)
    assert (run["test_it"]["trials"], run["test_it"]["findings"]) == (1, [])


@pytest.mark.usefixtures("without_py_spy")
def test_a_wedged_fixture_stops_the_trials(project):
    run = project.run("""
        import itertools, queue, threading
        import pytest

        calls = itertools.count(1)

        @pytest.fixture(scope="module")
        def server():
            requests = queue.Queue()
            serve = lambda: [job() for job in iter(requests.get, None)]
            threading.Thread(target=serve, daemon=True).start()
            return requests

        @pytest.mark.raceprobe(300, jitter="off", timeout=0.3)
        def test_it(server):
            answered = threading.Event()
            server.put(threading.Event().wait if next(calls) == 50 else answered.set)
            answered.wait()
    """)
    assert (run.entry["trials"], run.entry["failures"]) == (50, 1)
    assert "wedged a wider fixture" in " ".join(run.entry["notes"])


@pytest.mark.usefixtures("without_py_spy")
@pytest.mark.parametrize("library", ["CDLL", "PyDLL"], ids=["without the GIL", "with the GIL"])
def test_a_body_that_cannot_be_unstuck_ends_with_stacks_and_advice(project, library):
    run = project.run(f"""
        import ctypes, itertools
        import pytest
        from pytest_raceprobe.execution import watchdog

        watchdog._SECONDS_BETWEEN_INTERRUPTS = 0.2
        calls = itertools.count(1)

        @pytest.mark.raceprobe(10, jitter="off", timeout=0.3)
        def test_it():
            libc, mutex = ctypes.{library}(None), ctypes.create_string_buffer(64)
            for _ in range(1 + (next(calls) == 3)):
                libc.pthread_mutex_lock(mutex)
    """)
    assert run.result.ret != 0
    assert "isolate=True" in run.out
    assert "pluggy" not in run.out.partition("collected")[2]
    assert "libc.pthread_mutex_lock(mutex)" in run.out
    assert (run.entry["trials"], run.finding["kind"]) == (3, "hang")


@pytest.mark.usefixtures("without_py_spy")
@pytest.mark.gil("nothing can hold it")
@pytest.mark.slow
def test_another_thread_that_keeps_the_gil_still_leaves_a_report(project):
    run = project.run("""
        import ctypes, threading
        import pytest

        def hold_the_gil():
            libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
            while True:
                libc.pthread_mutex_lock(mutex)

        @pytest.mark.raceprobe(1, jitter="off", timeout=0.3)
        def test_it():
            threading.Thread(target=hold_the_gil).start()
            threading.Event().wait()
    """)
    assert run.result.ret == -signal.SIGKILL
    assert "isolate=True" in run.out
    assert (run.entry["outcome"], run.finding["kind"]) == ("failed", "hang")
    assert "libc.pthread_mutex_lock(mutex)" in str(run.finding)


def test_py_spy_adds_native_frames(project):
    program = shutil.which("py-spy", path=f"{sys.prefix}/bin")
    sleeper = [sys.executable, "-c", "print(flush=True); input()"]
    with subprocess.Popen(sleeper, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        dump = [program, "dump", "--native", "--pid", str(child.pid)]
        can_attach = program and subprocess.run(dump, capture_output=True).returncode == 0
        child.kill()
    if not can_attach:
        pytest.skip("needs py-spy, and leave to attach to a process")
    run = project.run("""
        import ctypes
        import pytest

        @pytest.mark.raceprobe(1, timeout=0.5, explain=0)
        @pytest.mark.ranks(2)
        def test_it():
            libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
            while True:
                libc.pthread_mutex_lock(mutex)
    """)
    [stack] = [one for one in run.finding["stacks"] if one["actors"] == ["rank0", "rank1"]]
    assert "pthread_mutex_lock" in " ".join(stack["native"])
