"""ranks.spawn in an ordinary test, under each start method."""

import ctypes
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time

import psutil
import pytest

from pytest_raceprobe import RankFailure
from pytest_raceprobe.errors import UsageError

every_method = pytest.mark.ranks(2, start_method=["fork", "spawn", "forkserver"])
STATE = {"set by": "import"}


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def origin(rank):
    return STATE["set by"], os.getppid(), " ".join(sys.orig_argv)


@every_method
def test_each_start_method_is_the_real_thing(ranks, monkeypatch):
    monkeypatch.setitem(STATE, "set by", "parent")
    for result in ranks.spawn(origin):
        state, parent, command = result.value
        assert (state == "parent") == (ranks.start_method == "fork")
        assert (parent == os.getpid()) == (ranks.start_method != "forkserver")
        assert ("spawn_main" in command) == (ranks.start_method == "spawn")


@every_method
def test_closures_and_shared_objects_reach_the_ranks(ranks):
    barrier, total = ranks.context.Barrier(2), ranks.context.Value("i", 0)
    queue = ranks.context.Queue()

    def work(rank, step, *, scale):
        with total.get_lock():
            total.value += step
        barrier.wait()
        queue.put(rank)
        print(f"python {rank}")
        ctypes.CDLL(None).printf(b"buffered by C")
        ctypes.CDLL(None).write(2, b"native\n", 7)
        return total.value * scale, ranks.world_size

    results = ranks.spawn(work, args=(3,), kwargs={"scale": 10})
    assert [(r.rank, r.value, r.exception, r.exitcode, r.stdout, r.stderr) for r in results] == [
        (rank, (60, 2), None, 0, f"python {rank}\nbuffered by C", "native\n") for rank in (0, 1)
    ]
    assert {queue.get(timeout=30), queue.get(timeout=30)} == {0, 1}


@every_method
def test_the_environment_is_torchruns_and_is_never_stale(ranks, monkeypatch, tmp_path):
    monkeypatch.setenv("SET_LATE", "yes")
    monkeypatch.chdir(tmp_path)
    results = ranks.spawn(lambda rank: (dict(os.environ), os.getcwd()), world_size=3, env={"X": 1})
    for rank, (env, folder) in enumerate(result.value for result in results):
        expected = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "3", "X": "1"}
        expected |= {"LOCAL_WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
        expected |= {"MASTER_PORT": results[0].value[0]["MASTER_PORT"], "SET_LATE": "yes"}
        assert expected.items() <= env.items()
        assert folder == str(tmp_path)
    assert "X" not in os.environ


@every_method
def test_a_failure_ends_the_others_and_shows_asserts_and_output(ranks):
    barrier = ranks.context.Barrier(2)

    def work(rank):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print(f"pid {os.getpid()}")
        barrier.wait()
        assert [rank, 2] == [0, 2]
        time.sleep(600)

    with pytest.raises(RankFailure) as caught:
        ranks.spawn(work)
    message, results = str(caught.value), caught.value.results
    assert message.startswith("rank1 raised AssertionError: assert [1, 2] == [0, 2]")
    assert f'File "{__file__}"' in message
    assert "    assert [rank, 2] == [0, 2]" in message
    assert "--- rank0 stdout ---" in message
    assert isinstance(results[1].exception, AssertionError)
    assert [result.exitcode for result in results] == [-signal.SIGKILL, 1]
    assert not psutil.pid_exists(int(results[0].stdout.split()[1]))


@every_method
def test_a_crash_after_the_function_returned_fails(ranks):
    def crash_late():
        threading.main_thread().join()
        segfault()

    def work(rank):
        if rank == 1:
            threading.Thread(target=crash_late).start()

    with pytest.raises(RankFailure, match="rank1 died of SIGSEGV, after its function") as caught:
        ranks.spawn(work)
    assert "ctypes.string_at(0)" in str(caught.value)


@pytest.mark.ranks(2, start_method=["fork", "forkserver"])
@pytest.mark.parametrize(
    ("leave", "message"),
    [
        (lambda: os._exit(0), r"rank1 left through os._exit\(0\)"),
        (lambda: os._exit(4), r"rank1 left through os._exit\(4\)"),
        (lambda: sys.exit(3), "rank1 raised SystemExit: 3"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "(?s)rank1 died of SIGKILL.*os.kill"),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), "(?s)rank1 died of SIGTERM.*os.kill"),
        (lambda: pytest.fail("no good"), "rank1 raised Failed: no good"),
        (threading.Lock, "the rank returned a lock, which can't be pickled"),
    ],
    ids=["exit0", "exit4", "sys.exit", "killed", "terminated", "fail", "unpicklable"],
)
def test_ways_of_leaving_that_fail(ranks, leave, message):
    with pytest.raises(RankFailure, match=message):
        ranks.spawn(lambda rank: leave() if rank else time.sleep(600))


def test_sys_exit_0_counts_as_returning(ranks):
    results = ranks.spawn(lambda rank: sys.exit(0) if rank else "done")
    assert [(r.value, r.exception, r.exitcode) for r in results] == [
        ("done", None, 0),
        (None, None, 0),
    ]


@every_method
def test_without_check_the_others_run_on(ranks):
    pids = ranks.context.SimpleQueue()

    def work(rank):
        if rank == 0:
            for pid in (pids.get(), pids.get()):
                while psutil.pid_exists(pid):
                    time.sleep(0.01)
            return "survived"
        pids.put(os.getpid())
        return os.kill(os.getpid(), signal.SIGKILL) if rank == 1 else 1 / 0

    results = ranks.spawn(work, world_size=3, check=False)
    assert [result.exitcode for result in results] == [0, -signal.SIGKILL, 1]
    assert results[0].value == "survived"
    assert isinstance(results[2].exception, ZeroDivisionError)


@pytest.mark.parametrize("verdict", [pytest.skip, pytest.xfail])
def test_a_skip_or_xfail_in_a_rank_is_the_tests(ranks, verdict):
    with pytest.raises(verdict.Exception, match="not here"):
        ranks.spawn(lambda rank: verdict("not here") if rank else None)


def test_a_skip_hides_no_failure(ranks):
    with pytest.raises(RankFailure, match="rank0 raised ZeroDivisionError"):
        ranks.spawn(lambda rank: pytest.skip("not here") if rank else 1 / 0)


def test_an_exception_that_is_merely_called_skipped_is_a_failure(ranks):
    class Skipped(Exception):
        pass

    def work(rank):
        raise Skipped

    with pytest.raises(RankFailure, match="raised Skipped"):
        ranks.spawn(work)


def test_an_exception_that_cannot_be_unpickled_still_arrives(ranks):
    class Awkward(Exception):
        def __init__(self, one, two):
            super().__init__(f"{one} and {two}")

    def work(rank):
        raise Awkward(1, 2)

    assert "1 and 2" in str(ranks.spawn(work, check=False)[0].exception)


def test_a_forked_child_that_exits_is_not_taken_for_its_rank(ranks):
    def work(rank):
        if (pid := os.fork()) == 0:
            sys.exit(7)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    assert [result.value for result in ranks.spawn(work)] == [7, 7]


def test_an_exception_in_a_ranks_thread_is_a_warning(ranks):
    def work(rank):
        thread = threading.Thread(target=lambda: 1 / 0)
        thread.start()
        thread.join()

    with pytest.warns(pytest.PytestUnhandledThreadExceptionWarning, match="ZeroDivisionError"):
        ranks.spawn(work, world_size=1)


def get_ready():
    STATE["ready"] = os.getpid()


def is_ready(rank):
    return STATE.get("ready") == os.getpid()


@pytest.mark.ranks(2, start_method=["fork", "forkserver"], initializer=get_ready)
def test_the_initializer_runs_first_in_each_rank(ranks):
    assert [r.value for r in ranks.spawn(is_ready)] == [True] * 2


@pytest.mark.ranks(2, initializer=lambda rank: 1 / rank)
def test_an_initializer_may_take_the_rank_and_may_fail(ranks):
    with pytest.raises(RankFailure, match="rank0 raised ZeroDivisionError"):
        ranks.spawn(lambda rank: None)


def test_the_default_start_method_is_left_to_the_test(ranks):
    before = multiprocessing.get_start_method(allow_none=True)
    ranks.spawn(lambda rank: None)
    assert multiprocessing.get_start_method(allow_none=True) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"args": (1, threading.Lock())}, r"args\[1\] \(a lock\) can't be pickled"),
        ({"kwargs": {"items": (n for n in ())}}, r"items \(a generator\) can't be pickled"),
        ({"args": "text"}, r"write args=\('text',\)"),
        ({"kwargs": [1]}, "takes a dict as kwargs"),
        ({"env": "A=1"}, "env takes a dict"),
        ({"world_size": 0}, "world_size"),
    ],
)
def test_bad_arguments_are_named(ranks, arguments, message):
    with pytest.raises(UsageError, match=message):
        ranks.spawn(lambda *args, **kwargs: None, **arguments)


def test_a_gigabyte_of_output_is_cut_with_a_mark(ranks):
    def work(rank):
        os.write(1, b"first\n")
        for _ in range(1000):
            os.write(1, b"x" * 1_000_000)
        os.write(1, b"\nlast\n")

    before = psutil.Process().memory_info().rss
    [result] = ranks.spawn(work, world_size=1)
    assert result.stdout.startswith("first\n")
    assert result.stdout.endswith("\nlast\n")
    assert "bytes cut ...]" in result.stdout
    assert len(result.stdout) < 2_000_000
    assert psutil.Process().memory_info().rss - before < 100_000_000


@pytest.mark.ranks(2, start_method=["fork", "forkserver"])
def test_no_descriptor_is_left_open(ranks):
    ranks.spawn(lambda rank: None)
    before = psutil.Process().num_fds()
    ranks.spawn(lambda rank: None)
    with pytest.raises(RankFailure):
        ranks.spawn(lambda rank: 1 / rank)
    assert psutil.Process().num_fds() <= before
