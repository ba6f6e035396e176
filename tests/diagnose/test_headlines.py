"""A finding's title is the first cause, and says who was stuck on what."""

import sys

SOURCE = """
    import asyncio, multiprocessing, os, pickle, queue, subprocess, sys, threading, time
    import pytest
    from pytest_raceprobe.execution import native_frames

    native_frames._PROGRAM = "no-py-spy"
    pytestmark = pytest.mark.raceprobe(1, jitter="off", timeout=20)
    fork = multiprocessing.get_context("fork")

    def check(total):
        assert total == 42, f"the total is {total}"

    def test_bare_fork():
        if not (pid := os.fork()):
            try:
                check(41)
            finally:
                os._exit(1)
        assert os.waitpid(pid, 0)[1] == 0

    def test_fork_that_returns_to_pytest():
        if not (pid := os.fork()):
            check(41)
        assert os.waitpid(pid, 0)[1] == 0

    def in_turn(first, second, *args):
        for target in (first, second):
            child = fork.Process(target=target, args=args)
            child.start()
            child.join()
        assert child.exitcode == 0

    def loads(*_): pickle.loads(b"")
    def receives(pipe): pipe.recv()
    def looks_up(*_): raise LookupError

    def test_own_eoferror():
        in_turn(loads, looks_up)

    def test_eoferror_of_a_channel():
        in_turn(receives, looks_up, fork.Pipe()[0])

    def takes(lock, started):
        started.set()
        with lock:
            pass

    def start(kind, lock, started):
        lock.acquire()
        worker = kind(target=takes, args=(lock, started), daemon=True)
        worker.start()
        started.wait()
        return worker

    def test_gives_up_on_a_thread():
        thread = start(threading.Thread, threading.Lock(), threading.Event())
        thread.join(timeout=0.3)
        assert not thread.is_alive()

    def test_gives_up_on_an_event():
        start(threading.Thread, threading.Lock(), threading.Event())
        time.sleep(0.1)
        done = threading.Event()
        assert done.wait(0.2)

    def test_gives_up_on_a_queue():
        start(threading.Thread, threading.Lock(), threading.Event())
        queue.Queue().get(timeout=0.3)

    def test_gives_up_on_a_child_and_kills_it():
        child = start(fork.Process, fork.Lock(), fork.Event())
        child.join(0.5)
        child.kill()
        child.join()
        assert child.exitcode == 0

    def test_wrong_value_beside_an_idle_thread():
        start(threading.Thread, threading.Lock(), threading.Event())
        threading.Event().wait(0.2)
        time.sleep(0)
        check(41)

    async def consumes():
        await asyncio.Queue().get()

    @pytest.mark.raceprobe(1, jitter="off", timeout=0.5)
    def test_task_hangs():
        asyncio.run(consumes())

    @pytest.mark.raceprobe(1, jitter="off", timeout=0.5)
    def test_program_hangs():
        subprocess.run(["sleep", "600"])
"""
STUCK = "main/takes stuck at test_it.py:44 on `with lock`, so main gave up with"


def test_titles(project):
    run = project.run(SOURCE)
    titles = {
        entry["nodeid"].partition("::test_")[2]: [one["summary"] for one in entry["findings"]]
        for entry in run.report["tests"]
    }
    assert titles == {
        "bare_fork": ["AssertionError in main/fork at test_it.py:10"],
        "fork_that_returns_to_pytest": ["AssertionError in main/fork at test_it.py:10"],
        "own_eoferror": ["EOFError in main/loads at test_it.py:32"],
        "eoferror_of_a_channel": ["LookupError in main/looks_up at test_it.py:34"],
        "gives_up_on_a_thread": [f"{STUCK} AssertionError at test_it.py:57"],
        "gives_up_on_an_event": [f"{STUCK} AssertionError at test_it.py:63"],
        "gives_up_on_a_queue": [f"{STUCK} Empty at test_it.py:67"],
        "gives_up_on_a_child_and_kills_it": [f"{STUCK} AssertionError at test_it.py:74"],
        "wrong_value_beside_an_idle_thread": ["AssertionError in main at test_it.py:10"],
        "task_hangs": ["hang in main/consumes at test_it.py:83 on `await asyncio.Queue().get()`"],
        "program_hangs": [
            'hang in main at test_it.py:91 on `subprocess.run(["sleep", "600"])`, '
            "with main/sleep still running"
        ],
    }
    assert run["test_bare_fork"]["findings"][0]["message"].startswith("the total is 41")


def test_a_command_that_is_not_python(project):
    def title(*words):
        options = ("--race-trials=1", "--race-timeout=0.5", f"--race-json={project.report_path}")
        command = (sys.executable, "-m", "pytest_raceprobe", "run", *options, "--", *words)
        assert project.pytester.run(*command).ret == 1
        return project.read_report()["tests"][0]["findings"][0]["summary"]

    assert title("false") == "exit status 1 in main"
    assert title("sleep", "600") == "hang in main, with no Python stack to show"
