"""A pinned pause that no trial reaches fails its test, so a pass proves that it was reached."""

import sys

import pytest

PRELUDE = """
import atexit, concurrent.futures, multiprocessing, os, subprocess, sys, threading, time, _thread
import pytest
from pytest_raceprobe import Pause, jitter

def work(*args):
    done = True
    return done

def reach(actor, at="test_it::work::done = True", **more):
    return pytest.mark.raceprobe(2, pauses=[Pause(actor=actor, at=at, ms=1, **more)])

def run(worker):
    worker.start()
    worker.join()

def start_child(method):
    run(multiprocessing.get_context(method).Process(target=work))
"""


def assert_all_reached(project, tests, **options):
    probed = project.run(PRELUDE + tests, **options)
    outcomes = {entry["nodeid"]: entry["outcome"] for entry in probed.report["tests"]}
    assert set(outcomes.values()) == {"passed"}, probed.out
    assert len(outcomes) >= tests.count("def test_")


def test_pauses_reach_threads_pools_and_libraries(project):
    assert_all_reached(
        project,
        """
@reach("main")
def test_main(): work()

@reach("main", "test_it::work::<return>")
def test_return(): work()

@reach("main/work#2")
def test_second_thread():
    run(threading.Thread(target=work))
    run(threading.Thread(target=work))

@pytest.fixture(scope="module")
def rounds():
    done = []

    def poll():
        while None not in done:
            time.sleep(0.002)
            done.append(work())

    threading.Thread(target=poll).start()
    yield done
    done.append(None)

@reach("main/poll")
def test_older_thread_that_only_sleeps(rounds):
    enough = len(rounds) + 3
    while len(rounds) < enough:
        time.sleep(0.002)

@reach("main/Worker")
def test_subclass():
    class Worker(threading.Thread):
        def run(self): work()
    run(Worker())

@reach("main/work")
def test_timer(): run(threading.Timer(0, work))

@reach("main/pool", visit=3)
def test_pool_shares_its_visits():
    meet = threading.Barrier(3)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: work(meet.wait()), range(3)))

@reach("main/raw")
def test_raw_thread():
    done = threading.Event()
    def raw():
        work()
        done.set()
    _thread.start_new_thread(raw, ())
    done.wait()

@reach("main", "logging::Logger.callHandlers::c = self")
def test_library():
    import logging
    logging.Logger("x").warning("y")

@reach("main", "posixpath::basename::<return>")
def test_frozen_library(): os.path.basename("a/b")

@reach("*", "by hand")
def test_label(): run(threading.Thread(target=jitter, args=("by hand",)))

@pytest.fixture
def busy_fixture():
    yield
    work()

@reach("main")
def test_teardown(busy_fixture): pass
""",
    )


def test_pauses_reach_children_and_theirs(project):
    project.write(
        """
        import atexit

        def at_exit():
            leaving = True

        atexit.register(at_exit)
        """,
        "script.py",
    )
    assert_all_reached(
        project,
        """
AT_EXIT = "script::at_exit::leaving = True"

@reach("main/work")
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_child(method): start_child(method)

@reach("main/start_child/work")
def test_grandchild():
    run(multiprocessing.get_context("fork").Process(target=start_child, args=("spawn",)))

@reach("main/fork", "test_it::test_os_fork::os._exit(0)")
def test_os_fork():
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)

@reach("main/_process_worker")
def test_process_pool():
    with concurrent.futures.ProcessPoolExecutor(1) as pool:
        pool.submit(work).result()

@reach("main/script", AT_EXIT)
def test_exit_handler(): subprocess.run([sys.executable, "script.py"], check=True)

@reach("main/script", AT_EXIT)
def test_exact_environment(): subprocess.run([sys.executable, "script.py"], env={}, check=True)

@reach("rank3", AT_EXIT)
def test_named_by_rank():
    subprocess.run([sys.executable, "script.py"], env={**os.environ, "RANK": "3"}, check=True)

@reach("main/*", AT_EXIT)
def test_shell(): assert os.system(f"{sys.executable} script.py") == 0
""",
    )


@pytest.mark.torch
def test_pauses_reach_torchs_workers_and_native_threads(project):
    assert_all_reached(
        project,
        """
import torch
from torch.distributed import rpc

@reach("main/_worker_loop")
def test_dataloader():
    loader = torch.utils.data.DataLoader(
        range(1), num_workers=1, worker_init_fn=work, multiprocessing_context="fork"
    )
    assert len(list(loader)) == 1

@reach("rank1")
def test_torch_multiprocessing():
    torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")

def call_peer(rank, store):
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=store.as_uri(), num_worker_threads=2, _transports=["uv"], _channels=["basic"]
    )
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    assert rpc.rpc_sync(f"w{1 - rank}", work)
    rpc.shutdown()

@reach("rank1/rpc")
@pytest.mark.ranks(2, start_method="fork")
def test_rpc(ranks, tmp_path): ranks.spawn(call_peer, args=(tmp_path / "store",))
""",
    )


def test_what_was_not_reached_is_named(project):
    probed = project.run(
        PRELUDE
        + """
@pytest.fixture(scope="module")
def pool():
    with concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="elder") as pool:
        pool.submit(work).result()
        yield pool

@reach("main/pool")
def test_old_pool(pool): pool.submit(work).result()

def test_isolated_interpreter(): subprocess.run([sys.executable, "-I", "-c", "pass"])

def test_alone(): work()
""",
        "--race-trials=3",
    )
    assert probed["test_old_pool"]["notes"] == []
    assert "-I, -E or -S: main/python" in " ".join(probed["test_isolated_interpreter"]["notes"])
    probed = project.run(None, "--race-trials=3", "-k", "alone")
    assert "nothing ran concurrently" in probed.out


def test_a_test_that_fails_before_it_starts_anything_is_not_called_serial(project):
    probed = project.run("def test_it(): assert False", "--race-trials=3", "--race-explain=0")
    assert (probed.entry["failures"], probed.entry["notes"]) == (3, [])


def test_coverage_measures_the_same_lines_and_branches(project):
    coverage = pytest.importorskip("coverage")
    project.write(
        PRELUDE
        + """
def branchy(flag):
    for step in range(2):
        if flag and step:
            work()
    yield flag

def test_it():
    run(threading.Thread(target=lambda: list(branchy(True))))
    with pytest.raises(ZeroDivisionError):
        [1 / flag for flag in branchy(False)]
"""
    )

    def arcs(*options):
        command = project.command(*options)
        command[1:1] = ["-m", "coverage", "run", "--branch", "--include=test_it.py"]
        assert project.pytester.run(*command).ret == 0
        data = coverage.CoverageData(str(project.path / ".coverage"))
        data.read()
        return set(data.arcs(str(project.path / "test_it.py")))

    plain = arcs()
    # Shard 2 of 5 is trial 2 alone, a survey. No natural trial can hide what tracing lost.
    assert arcs("--race-trials=5", "--race-shard=2/5", "--race-seed=1") == plain
    assert project.read_report()["tests"][0]["provoked"]["trials"] == 1


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring")
def test_settrace_is_left_alone_where_there_is_monitoring(project):
    source = "import sys\ndef test_it():\n    assert sys.gettrace() is None"
    assert project.run(source, "--race-trials=10").entry["outcome"] == "passed"


def test_an_older_thread_that_works_out_of_reach_is_named(project):
    probed = project.run(
        """
        import hashlib, queue, threading

        jobs, results = queue.SimpleQueue(), queue.SimpleQueue()

        def serve():
            while True:
                results.put(hashlib.pbkdf2_hmac("sha256", jobs.get(), b"salt", 200_000))

        threading.Thread(target=serve, name="server", daemon=True).start()

        def test_it():
            jobs.put(b"job")
            assert results.get()
        """,
        "--race-trials=2",
    )
    assert probed.entry["unprobed"] == ["thread server"]
