"""Processes that outlive a trial are paused in later ones, and replaced when they're broken."""

import psutil
import pytest

PRELUDE = """
import concurrent.futures, itertools, multiprocessing, os, signal, subprocess, sys, time
import pytest
from pytest_raceprobe import Pause, jitter

fork, spawn = multiprocessing.get_context("fork"), multiprocessing.get_context("spawn")

def work(*_):
    began = time.monotonic()
    return time.monotonic() - began

def reach(actor):
    at = "test_it::work::return time.monotonic() - began"
    return pytest.mark.raceprobe(3, pauses=[Pause(actor=actor, at=at, visit=1, ms=40)])

def note(text):
    with open("notes", "a") as file:
        print(text, file=file)
"""

SERVER = """
import sys, time
for line in sys.stdin:
    began = time.monotonic()
    print(time.monotonic() - began, flush=True)
"""


def notes(project):
    return (project.path / "notes").read_text().split()


def test_every_trial_pauses_them(project):
    project.write(SERVER, "server.py")
    probed = project.run(
        PRELUDE
        + """
import unittest

@pytest.fixture(scope="session")
def pool():
    with spawn.Pool(1) as pool:
        yield pool

@reach("pool/pool")
def test_session_pool(pool): assert pool.apply(work) >= 0.04

@pytest.fixture(scope="module")
def lazy():
    with concurrent.futures.ProcessPoolExecutor(1, fork) as executor:
        yield executor

@reach("main/_process_worker")
def test_started_on_first_use(lazy): assert lazy.submit(work).result() >= 0.04

@pytest.fixture(scope="module")
def renewed():
    with fork.Pool(1, maxtasksperchild=1) as pool:
        yield pool

@reach("renewed/pool")
def test_replaced_workers(renewed): assert renewed.apply(work) >= 0.04

@pytest.fixture(scope="module")
def server():
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with subprocess.Popen([sys.executable, "server.py"], **pipes) as process:
        yield process

LINE = "server::<module>::print(time.monotonic() - began, flush=True)"

@pytest.mark.raceprobe(3, pauses=[Pause(actor="server/server", at=LINE, ms=40)])
def test_command(server):
    print(file=server.stdin, flush=True)
    assert float(server.stdout.readline()) >= 0.04

def serve(rank, line):
    while line.recv():
        line.send(work())

class TestClass(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.line, theirs = fork.Pipe()
        fork.Process(target=serve, args=(1, theirs)).start()

    @classmethod
    def tearDownClass(cls): cls.line.send(False)

    @reach("rank1")
    def test_set_up_class(self):
        self.line.send(True)
        assert self.line.recv() >= 0.04

@pytest.fixture(scope="module")
def sleeper():
    process = fork.Process(target=signal.pause)
    process.start()
    while not open(f"/proc/{process.pid}/wchan").read().endswith("sys_pause"):
        time.sleep(0.01)
    yield process
    process.kill()

@pytest.mark.raceprobe(5)
def test_a_paused_process_sleeps_on(sleeper):
    sleeper.join(0.02)
    assert sleeper.is_alive()

def traces(): return sys.gettrace(), len(sys._current_frames()), "RACEPROBE_TRIAL" in os.environ

def test_dormant_again(pool): assert pool.apply(traces) == (None, 1, False)
"""
    )
    probed.result.assert_outcomes(passed=7)
    for entry in probed.report["tests"]:
        assert [name for name in entry["unprobed"] if "thread" not in name.lower()] == []


def test_a_worker_started_during_a_trial_is_paused_from_its_first_task(project):
    probed = project.run(
        PRELUDE
        + """
# The new worker takes its task before the thread that forked it goes on.
os.register_at_fork(after_in_parent=lambda: time.sleep(0.2))

@pytest.fixture(scope="module")
def renewed():
    with fork.Pool(1, maxtasksperchild=1) as pool:
        yield pool

@reach("renewed/pool")
def test_it(renewed):
    assert renewed.apply(work) >= 0.04
    assert renewed.apply(work) >= 0.04
"""
    )
    probed.result.assert_outcomes(passed=1)


def test_a_failure_that_breaks_them_has_their_fixture_set_up_anew(project):
    probed = project.run(
        PRELUDE
        + """
@pytest.fixture(scope="session")
def costly(): note("costly")

@pytest.fixture(scope="module")
def pool(costly):
    pool = fork.Pool(2)
    for worker in pool._pool:
        note(worker.pid)
    yield pool
    pool.close()
    pool.join()

calls = {name: itertools.count(1) for name in ("hang", "spoil", "harmless")}

@pytest.mark.raceprobe(5, jitter="off", timeout=1)
def test_hang(pool): pool.apply(time.sleep, [600 * (next(calls["hang"]) == 2)])

@pytest.fixture(scope="module")
def executor():
    with concurrent.futures.ProcessPoolExecutor(1, fork) as executor:
        yield executor

spoiled = []

def use(spoil):
    spoiled.extend([True] * spoil)
    assert not spoiled

@pytest.mark.raceprobe(6, jitter="off")
def test_spoil(executor): executor.submit(use, next(calls["spoil"]) == 2).result()

@pytest.mark.raceprobe(5, jitter="off")
def test_harmless(pool): assert pool.apply(abs, [next(calls["harmless"])]) != 2
"""
    )
    assert probed["test_hang"]["strip"] == ".F..."
    assert probed["test_spoil"]["strip"] == ".F...."
    assert probed["test_harmless"]["strip"] == ".F..."
    rebuilt = [
        name
        for name in ("hang", "spoil", "harmless")
        if "anew once" in str(probed[f"test_{name}"]["notes"])
    ]
    assert rebuilt == ["hang", "spoil"]
    costly, *workers = notes(project)
    assert (costly, len(workers)) == ("costly", 4)
    assert not any(psutil.pid_exists(int(pid)) for pid in workers)


def test_what_no_fixture_owns_is_reached_but_stops_the_test_once_broken(project):
    project.write(
        "import multiprocessing, pytest\n"
        "def pytest_sessionfinish(): pytest.pool.close(); pytest.pool.join()\n"
        "def pytest_sessionstart(): pytest.pool = multiprocessing.get_context('fork').Pool(1)",
        "conftest.py",
    )
    probed = project.run(
        PRELUDE
        + """
@reach("pytest/pool")
def test_reached(): assert pytest.pool.apply(work) >= 0.04

calls, others = itertools.count(1), itertools.count(1)

@pytest.mark.raceprobe(3, jitter="off", timeout=1)
def test_hangs_elsewhere():
    worker = pytest.pool.apply(os.getpid)
    note(worker)
    time.sleep(600 * (next(others) == 2))

@pytest.mark.raceprobe(9, jitter="off", timeout=1)
def test_broken(): pytest.pool.apply(time.sleep, [600 * (next(calls) == 2)])
"""
    )
    assert probed["test_reached"]["outcome"] == "passed"
    assert (probed["test_hangs_elsewhere"]["strip"], len(set(notes(project)))) == (".F.", 1)
    assert (probed["test_broken"]["strip"], probed["test_broken"]["outcome"]) == (".F", "failed")
    assert "a failure left pytest/pool broken, and no fixture owns" in probed.out


def test_what_works_out_of_reach_is_named(project):
    probed = project.run(
        PRELUDE
        + """
@pytest.fixture(scope="module")
def cat():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process

def test_uses_it(cat):
    cat.stdin.write(b"\\n")
    cat.stdin.flush()
    cat.stdout.readline()

def test_leaves_it_idle(): work()

def test_isolated_interpreter(): subprocess.run([sys.executable, "-I", "-c", "pass"])
""",
        "--race-trials=2",
    )
    unprobed = [entry["unprobed"] for entry in probed.report["tests"]]
    assert unprobed == [["process cat"], [], ["main/python"]]
    assert "couldn't be paused: process cat" in probed.out


@pytest.mark.parametrize("actor", ["rank1", "main/serve#2"], ids=["by rank", "as released"])
def test_a_process_that_is_given_a_rank_can_be_pinned(project, actor):
    probed = project.run(
        PRELUDE
        + f"""
def serve(results, rank): results.put((rank, work()))

@reach({actor!r})
def test_it():
    results = fork.SimpleQueue()
    for rank in range(2):
        process = fork.Process(target=serve, args=(results, rank))
        process.start()
        process.join()
    assert dict([results.get(), results.get()])[1] >= 0.04
"""
    )
    assert probed.entry["outcome"] == "passed"
