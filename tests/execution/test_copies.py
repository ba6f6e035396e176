"""Provoked trials run in copies of pytest's process, and nothing that they do stays in it."""

import json
import sys
import textwrap

import pytest
from plugin_support import logged, module

from pytest_raceprobe.processes.by_id import has_pid

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="copies are made only on Linux")

WORKER = """
def run_worker(work=lambda: None):
    worker = threading.Thread(target=work)
    worker.start()
    worker.join()

PYTEST = os.getpid()
"""


def source(text):
    return module(WORKER + textwrap.dedent(text))


def test_pytest_runs_only_natural_trials_and_each_copy_starts_from_the_same_state(project):
    run = project.run(
        source("""
        seen = []

        @pytest.fixture(scope="module")
        def wide():
            log("wide", "up")
            yield
            log("wide", "down")

        @pytest.mark.raceprobe(20, real_time=True)
        def test_it(wide):
            is_traced = os.sys.gettrace() is not None
            log("runs", f"{os.getpid() == PYTEST} {len(seen)} {is_traced}")
            run_worker(lambda: seen.append(1))

        def test_after():
            log("seen after", len(seen))
        """),
        "--race-seed=1",
    )
    run.result.assert_outcomes(passed=2)
    runs = [line.split() for line in logged(project, "runs")]
    in_pytest = run.entry["natural"]["trials"] - 1
    assert [traced for here, _, traced in runs if here == "True"] == ["False"] * in_pytest
    assert (len(runs), logged(project, "seen after")) == (20, [str(in_pytest)])
    in_copies = sorted(seen for here, seen, _ in runs if here == "False")
    assert in_copies == ["0"] * (len(in_copies) - 1) + ["1"]  # that is the second natural one
    assert logged(project, "wide") == ["up", "down"]
    assert run.entry.get("in_place") is None


@pytest.mark.parametrize(
    ("flag", "expected"),
    [("--race-isolate", {"False"}), ("--race-isolate=false", {"True"}), ("-q", {"True", "False"})],
)
def test_isolate_says_which_trials_run_in_copies(project, flag, expected):
    project.write(source("def test_it(): run_worker(); log('runs', os.getpid() == PYTEST)"))
    project.run(None, flag, "test_it.py", "--race-trials=4").result.assert_outcomes(passed=1)
    assert set(logged(project, "runs")) == expected


@pytest.mark.parametrize("isolate", ["auto", "false"])
def test_skipped_time_never_outlives_a_trial(project, isolate):
    run = project.run(
        source("""
        latest = [0.0, 0.0]

        def read_clocks():
            now = [time.monotonic(), time.time()]
            assert now[0] >= latest[0] and now[1] >= latest[1], "a clock went back"
            latest[:] = now

        @pytest.mark.raceprobe(3)
        def test_it():
            read_clocks()
            run_worker(lambda: (time.sleep(0.4), read_clocks()))

        def test_after():
            read_clocks()
        """),
        f"--race-isolate={isolate}",
    )
    run.result.assert_outcomes(passed=2)


def test_nor_does_it_in_a_file(project):
    run = project.run(
        source("""
        def stamp():
            path, now = pathlib.Path("stamp"), time.time()
            assert not path.exists() or float(path.read_text()) <= now, "the clock went back"
            path.write_text(str(now))

        @pytest.mark.raceprobe(3)
        def test_it():
            run_worker(lambda: (time.sleep(0.4), stamp()))

        def test_after():
            stamp()
        """)
    )
    run.result.assert_outcomes(passed=2)
    assert "files that outlive a trial" in run.entry["real_time"]


LISTENERS = """
    LISTENERS = {}

    @pytest.mark.raceprobe(12, explain=2)
    def test_it():
        called = threading.Event()
        assert "audit" not in LISTENERS, "subscribed already"
        LISTENERS["audit"] = called.set
        worker = threading.Thread(target=lambda: [one() for one in list(LISTENERS.values())])
        worker.start()
        assert called.wait(0.2)
        worker.join()
        del LISTENERS["audit"]

    def test_after():
        assert not LISTENERS
"""


@pytest.mark.parametrize("isolate", ["auto", "false"])
def test_a_failure_that_a_pause_brings_on_reaches_no_other_run(project, isolate):
    run = project.run(source(LISTENERS), f"--race-isolate={isolate}", "--race-seed=1")
    run.result.assert_outcomes(passed=2)
    assert (run.finding["kind"], run.entry["trials"]) == ("timing", 12)


def test_a_race_that_fills_a_cache_gets_a_chance_in_every_trial(project):
    run = project.run(
        source("""
        CACHE = {}

        def cached(calls):
            if not CACHE:
                done = threading.Event()

                def compute():
                    calls.append(1)
                    done.set()
                    jitter("store")
                    CACHE["key"] = 42

                threading.Thread(target=compute).start()
                done.wait()

        @pytest.mark.raceprobe(3, pauses=[Pause(actor="main/compute", at="store", ms=900)])
        def test_it():
            calls = []
            cached(calls)
            time.sleep(0.3)
            cached(calls)
            assert len(calls) == 1
        """)
    )
    assert (run.entry["failures"], run.entry["trials"]) == (3, 3)


def test_the_port_of_a_failed_natural_trial_fails_no_other(project):
    run = project.run(
        source("""
        import socket

        with socket.create_server(("127.0.0.1", 0)) as free:
            ADDRESS = free.getsockname()
        SERVERS = []

        @pytest.mark.raceprobe(8, explain=0)
        def test_it():
            SERVERS.append(socket.create_server(ADDRESS))
            run_worker()
            assert call() > 1
            SERVERS.pop().close()
        """)
    )
    assert (run.entry["failures"], run.entry["trials"]) == (1, 8)
    assert "already in use" not in run.out


@pytest.mark.parametrize(
    "second_run", ["raise ValueError('registered')", "os.closerange(0, 3); os.abort()"]
)
def test_one_that_cannot_run_twice_is_told_so_and_goes_on(project, second_run):
    run = project.run(
        source(f"""
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        runs = []

        @pytest.mark.raceprobe(15)
        def test_it():
            if runs:
                {second_run}
            run_worker(lambda: runs.append(1))

        def test_after():
            assert runs == [1]
        """)
    )
    run.result.assert_outcomes(failed=1, passed=1)
    assert (run.entry["failures"], run.entry["trials"]) == (1, 15)
    assert "can't run twice" in run.finding["cause"]


def test_a_provoked_crash_or_hang_costs_one_trial_and_its_fixtures_are_torn_down(project):
    run = project.run(
        source("""
        import ctypes, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        pytestmark = pytest.mark.raceprobe(5, explain=0, timeout=1, warm=False, real_time=True)

        @pytest.fixture
        def strikes(request):
            log(request.node.name, "up")
            yield call() == 3
            log(request.node.name, "down")

        def test_crash(strikes):
            run_worker()
            if strikes:
                ctypes.string_at(0)

        def test_hang(strikes):
            run_worker()
            if strikes:
                threading.Event().wait()

        def test_hang_in_native_code(strikes):
            run_worker()
            libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
            for _ in range(1 + strikes):
                libc.pthread_mutex_lock(mutex)
        """)
    )
    run.result.assert_outcomes(failed=3)
    for name, kind in [("crash", "crash"), ("hang", "hang"), ("hang_in_native_code", "hang")]:
        entry, lines = run[f"test_{name}"], logged(project, f"test_{name}")
        assert (entry["strip"], entry["findings"][0]["kind"]) == (".,f,,", kind)
        assert lines.count("up") - lines.count("down") == (kind == "crash")


def test_nothing_is_imported_into_pytest_and_its_folders_stay(project):
    run = project.run(
        source("""
        import functools, sys

        @functools.cache
        def cache_folder():
            return pathlib.Path(os.environ["CACHE"])

        @pytest.fixture(autouse=True)
        def cache(tmp_path, monkeypatch):
            monkeypatch.setenv("CACHE", str(tmp_path))

        @pytest.mark.raceprobe(8)
        def test_it():
            run_worker((cache_folder() / "a").touch)
            if os.getpid() != PYTEST:
                import mailbox

        def test_after():
            (cache_folder() / "b").touch()
            assert "mailbox" not in sys.modules
        """)
    )
    run.result.assert_outcomes(passed=2)


@pytest.mark.torch
@pytest.mark.slow
def test_what_forks_load_of_torch_is_imported_into_the_snapshot_alone(project):
    run = project.run(
        source("""
        import multiprocessing, sys, torch

        def train():
            log("had_it", "torch._dynamo" in sys.modules)
            torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1).step()

        @pytest.mark.raceprobe(3)
        def test_it():
            child = multiprocessing.get_context("fork").Process(target=train)
            child.start()
            child.join()
            assert child.exitcode == 0

        def test_after():
            assert "torch._dynamo" not in list(sys.modules)
        """)
    )
    run.result.assert_outcomes(passed=2)
    assert logged(project, "had_it")[:3] == ["False", "True", "True"]


@pytest.mark.torch
@pytest.mark.slow
def test_a_copy_has_torchs_threads_although_pytest_has_used_them(project):
    run = project.run(
        source("""
        import torch
        torch.set_num_threads(2)
        torch.ones(1 << 22).sum()

        @pytest.mark.raceprobe(3)
        def test_it():
            run_worker()
            assert torch.ones(1 << 22).sum() == 1 << 22 and torch.get_num_threads() == 2
        """)
    )
    assert (run.entry["outcome"], run.entry.get("in_place")) == ("passed", None)


def test_a_private_generator_draws_anew_in_each_copy(project):
    project.run(
        source("""
        import random
        GENERATOR = random.Random()

        def test_it():
            run_worker(lambda: log("draws", GENERATOR.random()))
        """),
        "--race-trials=5",
    ).result.assert_outcomes(passed=1)
    assert len(set(logged(project, "draws")[1:5])) == 4


def test_output_warnings_and_coverage_come_back(project):
    pytest.importorskip("pytest_cov")
    project.write("def only_in_a_copy():\n    return 1\n", "library.py")
    run = project.run(
        source("""
        import library, warnings

        def test_it():
            run_worker()
            if os.getpid() != PYTEST:
                print("said in a copy", library.only_in_a_copy())
                warnings.warn("warned in a copy")
        """),
        *("--race-trials=3", "-rP", "--cov=library", "--cov-report=json"),
        plugins=["pytest_cov"],
    )
    assert "said in a copy 1" in run.out
    assert "UserWarning: warned in a copy" in run.out
    covered = json.loads((project.path / "coverage.json").read_text())
    assert covered["files"]["library.py"]["missing_lines"] == []


def test_a_copy_runs_its_own_exit_handlers_and_none_of_pytests(project):
    run = project.run(
        source("""
        import atexit, functools, tempfile
        atexit.register(log, "exits", "pytest's")
        OLDER = tempfile.TemporaryDirectory(dir=".", prefix="older")

        @functools.cache
        def scratch():
            return tempfile.TemporaryDirectory(dir=".", prefix="scratch")

        def test_it():
            run_worker(scratch)
            assert os.path.isdir(OLDER.name)
        """),
        "--race-trials=4",
    )
    assert (run.entry["outcome"], run.entry.get("in_place")) == ("passed", None)
    assert logged(project, "exits") == ["pytest's"]
    assert not list(project.path.glob("scratch*"))


def test_a_timer_of_faulthandlers_holds_up_no_copy(project):
    run = project.run(
        source("""
        import faulthandler
        faulthandler.dump_traceback_later(600)

        def test_it():
            run_worker()
            assert call() != 2
        """),
        *("--race-trials=3", "--race-explain=0"),
        timeout=60,
    )
    assert run.entry["strip"] == ".f,"


def test_a_wider_fixture_that_is_asked_for_late_is_set_up_once(project):
    run = project.run(
        source("""
        @pytest.fixture(scope="session")
        def wide():
            log("wide", "up")
            yield
            log("wide", "down")

        def test_it(request):
            run_worker()
            request.getfixturevalue("wide")
        """),
        "--race-trials=4",
    )
    assert (run.entry["trials"], run.entry.get("in_place")) == (4, None)
    assert logged(project, "wide") == ["up", "down"]


def test_a_copy_moves_no_offset_in_a_file_that_pytest_reads(project):
    run = project.run(
        source("""
        @pytest.fixture(scope="module")
        def own_text():
            with open(__file__, "rb", buffering=0) as file:
                yield file

        @pytest.mark.raceprobe(4)
        def test_it(own_text):
            run_worker()
            assert len(own_text.read(1)) == own_text.tell() == 1

        def test_after(own_text):
            assert own_text.tell() == 1
        """)
    )
    run.result.assert_outcomes(passed=2)


IN_PLACE = {
    "the thread ThreadPoolExecutor-0_0 takes part": """
        from concurrent.futures import ThreadPoolExecutor

        @pytest.fixture(scope="module")
        def use():
            with ThreadPoolExecutor(1) as pool:
                pool.submit(int).result()
                yield lambda: pool.submit(int).result()
    """,
    "it never passes in a copy (OSError in main": """
        import socket

        @pytest.fixture(scope="module")
        def use():
            ours, theirs = socket.socketpair()
            yield lambda: ours.send(b"1" if os.getpid() == PYTEST else b"a copy's")
            assert set(theirs.recv(4096)) == set(b"1")
    """,
    "it changes files of the fixture use": """
        @pytest.fixture(scope="module")
        def use(tmp_path_factory):
            path, index = tmp_path_factory.mktemp("store") / "rows", []

            def add():
                index.append(1)
                with path.open("a") as file:
                    file.write(".")
                assert path.stat().st_size == len(index)

            return add
    """,
}


@pytest.mark.parametrize("reason", IN_PLACE, ids=["thread", "connection", "files"])
def test_one_that_a_copy_cannot_stand_in_for_runs_in_place_and_is_told_why(project, reason):
    test = "\ndef test_it(use):\n    run_worker()\n    use()\n"
    run = project.run(source(IN_PLACE[reason]) + test, "--race-trials=6", "-v")
    run.result.assert_outcomes(passed=1)
    assert (run.entry["trials"], run.entry["findings"]) == (6, [])
    assert f"it ran in pytest's own process: {reason}" in run.out


def test_idle_threads_processes_and_connections_keep_no_test_in_place(project):
    run = project.run(
        source("""
        import multiprocessing
        PIPE = multiprocessing.get_context("fork").Pipe()
        threading.Thread(target=threading.Event().wait, daemon=True).start()

        def test_leaves_a_process():
            fork = multiprocessing.get_context("fork").Process
            fork(target=PIPE[0].poll, args=(60,), daemon=True).start()
            time.sleep(0.5)

        @pytest.mark.raceprobe(4)
        def test_it():
            run_worker(lambda: time.sleep(0.05))
        """)
    )
    assert (run.entry["outcome"], run.entry.get("in_place")) == ("passed", None)


@pytest.mark.parametrize("jitter", ["auto", "off"])
def test_a_daemon_with_an_empty_environment_is_ended(project, jitter):
    run = project.run(
        source("""
        import subprocess

        def test_it():
            subprocess.run("env -i setsid sleep 60 >/dev/null 2>&1 & echo $! >> pids", shell=True)
        """),
        *("--race-trials=4", f"--race-jitter={jitter}"),
    )
    pids = list(map(int, logged(project, "pids")))
    assert (run.entry["outcome"], len(pids) >= 4) == ("passed", True)
    assert not list(filter(has_pid, pids))


def test_a_forks_traced_hooks_spoil_no_log(project):
    run = project.run(
        source("""
        shared = {}

        def in_child():
            time.sleep(0.002)
            for number in range(20):
                shared["in a child, under a long name", number] = number

        os.register_at_fork(after_in_child=in_child)

        def test_it():
            for _ in range(3):
                if (pid := os.fork()) == 0:
                    os._exit(0)
                run_worker(lambda: shared.update(key=pid))
                os.waitpid(pid, 0)
        """),
        "--race-trials=10",
    )
    assert (run.entry["outcome"], run.entry["trials"]) == ("passed", 10)


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize("isolate", ["true", "false"])
def test_a_loaders_live_workers_upset_no_failure_and_no_hang(project, isolate):
    run = project.run(
        source("""
        from torch.utils.data import DataLoader
        pytestmark = pytest.mark.raceprobe(3, jitter="off", timeout=2)

        def test_fails():
            items = iter(DataLoader(list(range(100)), num_workers=2))
            assert next(items).item() == 1

        def test_hangs():
            stall = lambda items: time.sleep(600 * (call() == 1))
            list(DataLoader([1], num_workers=2, collate_fn=stall))
        """),
        f"--race-isolate={isolate}",
    )
    assert (run["test_fails"]["strip"], run["test_hangs"]["strip"]) == ("FFF", "F..")
    assert [one["kind"] for one in run["test_hangs"]["findings"]] == ["hang"]
    assert "killed by signal" not in run.out


def test_pytest_exit_in_a_run_that_checks_a_copy_ends_the_session(project):
    run = project.run(
        source("""
        @pytest.mark.raceprobe(4)
        def test_it():
            run_worker()
            number = call()
            assert number != 2
            if number == 3:
                pytest.exit("that will do", returncode=7)
        """)
    )
    assert (run.result.ret, run.entry.get("error")) == (7, None)
