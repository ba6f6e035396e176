"""However pytest ends, no process survives it, and the counts are kept where they can be."""

import os
import signal
import subprocess
import time

import psutil
import pytest

SOURCE = """
    import itertools, os, pathlib, signal, subprocess, time
    import pytest

    calls = itertools.count(1)

    def work(rank, stays, pytests_pid):
        assert stays or rank == 0
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if stays:
            grandchild = subprocess.Popen(["sleep", "600"], start_new_session=True)
            path = pathlib.Path(f"{rank}.part")
            path.write_text(f"{pytests_pid} {os.getpid()} {grandchild.pid}")
            path.rename(f"{rank}.pids")
            time.sleep(600)

    @pytest.mark.ranks(2, start_method=os.environ["METHOD"])
    def test_it(ranks):
        ranks.spawn(work, args=(next(calls) > int(os.environ["FAILURES"]), os.getpid()))
"""
PROBED = ("--race-trials=10", "--race-jitter=off")


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return met


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Stuck:
    """A pytest run whose ranks have each started a child, and will never finish."""

    def __init__(self, project, method, options, plugins):
        project.write(SOURCE)
        self.log = project.path / "log"
        env = {"METHOD": method, "FAILURES": "2" if options else "0"}
        with self.log.open("w") as log:
            self.pytest = subprocess.Popen(
                project.command(*options, plugins=plugins),
                env={**os.environ, **env},
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self.files = [project.path / f"{rank}.pids" for rank in (0, 1)]
        self.started = []

    def wait_for_ranks(self):
        assert wait_until(lambda: all(map(os.path.exists, self.files)), 60), self.log.read_text()
        pids = [list(map(int, file.read_text().split())) for file in self.files]
        self.host = psutil.Process(pids[0][0])
        self.started = [psutil.Process(pid) for row in pids for pid in row[1:]]
        self.root = self.started[1].environ()["RACEPROBE_TRIAL"].rpartition("|")[2]

    def assert_nothing_is_left(self):
        assert wait_until(lambda: not any(map(is_running, self.started)), 5)
        self.pytest.wait(60)
        assert wait_until(lambda: not os.path.exists(self.root), 30)


@pytest.fixture
def stuck(project):
    runs = []

    def start(method, *options, plugins=()):
        runs.append(run := Stuck(project, method, options, plugins))
        run.wait_for_ranks()
        return run

    yield start
    for run in runs:
        run.pytest.kill()
        run.pytest.wait()
        for process in filter(is_running, run.started):
            process.kill()


@pytest.mark.parametrize(
    ("method", "number", "options"),
    [
        ("forkserver", signal.SIGINT, ()),
        ("fork", signal.SIGTERM, ()),
        ("spawn", signal.SIGTERM, ("--race-isolate",)),
    ],
)
def test_counts_are_printed_and_written(project, stuck, method, number, options):
    if options:
        project.write("import os; os.environ['FAILURES'] = '0'", "conftest.py")
    run = stuck(method, *PROBED, *options)
    (os.killpg if number == signal.SIGINT else os.kill)(run.pytest.pid, number)
    run.assert_nothing_is_left()
    [entry] = project.read_report()["tests"]
    counted = 0 if options else 2
    assert (entry["trials"], entry["failures"]) == (counted, counted)
    assert entry["stopped_by"] == "interrupt"
    assert run.pytest.returncode == pytest.ExitCode.INTERRUPTED
    assert options or "2 of 2 trials failed" in run.log.read_text()


@pytest.mark.parametrize(
    ("method", "number", "options"),
    [
        ("fork", signal.SIGKILL, PROBED),
        ("spawn", signal.SIGKILL, PROBED),
        ("forkserver", signal.SIGKILL, ()),
        ("forkserver", signal.SIGTERM, ()),
        ("fork", signal.SIGINT, ()),
    ],
)
def test_nothing_survives_pytest(stuck, method, number, options):
    run = stuck(method, *options)
    os.killpg(run.pytest.pid, number)
    run.assert_nothing_is_left()


@pytest.mark.parametrize("victim", ["worker", "controller"])
@pytest.mark.slow
def test_nothing_survives_a_kill_under_xdist(stuck, victim):
    pytest.importorskip("xdist")
    run = stuck("forkserver", *PROBED, "-n1", plugins=["xdist"])
    (run.host if victim == "worker" else run.pytest).kill()
    run.assert_nothing_is_left()
