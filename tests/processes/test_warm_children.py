"""A warm child is the child that multiprocessing would have started."""

import contextlib
import multiprocessing
import os
import signal
import sys
import textwrap

import psutil
import pytest

from pytest_raceprobe.execution.live import ordinary_run
from pytest_raceprobe.processes.by_id import has_pid
from pytest_raceprobe.processes.warm import launching
from pytest_raceprobe.processes.warm.starts import WarmStarts
from pytest_raceprobe.processes.workspace import Workspace

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="warm starts need Linux")

# posix.getpid, because a module that calls os.getpid is never shared.
LIBRARY = "import os, posix; MODE, IMPORTED_BY = os.getenv('MODE'), posix.getpid()"
TARGETS = """
    import atexit, os, random, signal, sys, threading, time
    import warm_library

    KEPT = []

    def describe(pipe):
        pipe.send({
            "is_warm": warm_library.IMPORTED_BY != os.getpid(),
            "hash": hash("text"),
            "draw": random.random(),
            "env": {name: value for name, value in os.environ.items() if name != "RACEPROBE_TRIAL"},
            "same": [
                warm_library.MODE, os.getppid(), os.getpgrp(), os.getcwd(), sys.argv, sys.path,
                sys.flags[:], signal.pthread_sigmask(signal.SIG_BLOCK, ()), os.umask(0),
                len(os.listdir("/proc/self/fd")), os.sched_getaffinity(0),
            ],
        })

    class Finalized:
        def __del__(self, write=os.write, is_finalizing=sys.is_finalizing):
            write(1, b"real exit: %r" % is_finalizing())

    def leave(path, how):
        print("said", how)
        KEPT.append(open(path, "w"))
        if how == "thread":
            threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
            KEPT[:] = [Finalized(), sys.stdout]
        atexit.register(KEPT[-1].write, "unflushed")
        os.kill(os.getpid(), signal.SIGKILL) if how == "killed" else sys.exit(3)
"""
SPAWN = multiprocessing.get_context("spawn")


class Trials:
    """Runs trials as the engine does, after a cold one that shows what the children import."""

    def __init__(self, workspace, targets):
        self.workspace, self.targets = workspace, targets
        self.starts = WarmStarts(workspace, [targets.__file__], is_on=True)
        self.describe(warm=False)
        with self.trial():
            pass  # which starts the templates

    @contextlib.contextmanager
    def trial(self, *, warm=True):
        self.starts._reasons.clear()
        offer = self.starts.offer(warm=warm)
        with launching.taking(offer) as self.seen, ordinary_run(self.workspace):
            yield
        self.starts.learn(self.seen, 0.0, has_failed=False)

    def describe(self, children=1, *, warm=True):
        answers = []
        with self.trial(warm=warm):
            for _ in range(children):
                ours, theirs = SPAWN.Pipe()
                child = SPAWN.Process(target=self.targets.describe, args=(theirs,))
                child.start()
                theirs.close()
                answers.append(ours.recv())
                child.join()
        return answers


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warm")
    (folder / "site-packages").mkdir()
    (folder / "site-packages" / "warm_library.py").write_text(LIBRARY)
    (folder / "warm_targets.py").write_text(textwrap.dedent(TARGETS))
    return folder


@contextlib.contextmanager
def with_templates(folder):
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(Workspace()) as workspace:
        patch.syspath_prepend(folder / "site-packages")
        patch.syspath_prepend(folder)
        trials = Trials(workspace, __import__("warm_targets"))
        yield trials
        pids = [template.pid for template in trials.starts._pool.templates]
    assert not any(map(has_pid, pids))


@pytest.fixture(scope="module")
def trials(folder):
    with with_templates(folder) as trials:
        yield trials


def test_it_sees_what_a_cold_one_does(trials, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UNREAD", "new")
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    [cold], [warm] = trials.describe(warm=False), trials.describe()
    signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
    assert (cold["is_warm"], warm["is_warm"]) == (False, True)
    assert warm["same"] == cold["same"]
    assert warm["env"].items() ^ cold["env"].items() == set()


def test_siblings_differ_in_hash_seed_and_in_what_they_draw(trials):
    answers = trials.describe(4)
    assert trials.seen.warm == 4
    assert answers[0]["hash"] != answers[1]["hash"]
    assert len({answer["draw"] for answer in answers}) == 4


def test_a_hash_seed_that_is_asked_for_is_given(trials, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", str(trials.starts._pool.templates[1].hash_seed))
    [cold], [warm] = trials.describe(warm=False), trials.describe()
    assert (warm["is_warm"], warm["hash"]) == (True, cold["hash"])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda patch: patch.setenv("MODE", "other"), "its MODE, read at import"),
        (lambda patch: patch.setenv("OMP_NUM_THREADS", "7"), "its OMP_NUM_THREADS"),
        (lambda patch: patch.setenv("PYTHONHASHSEED", "0"), "no template has its PYTHONHASHSEED"),
        (lambda patch: patch.syspath_prepend("/nowhere"), "its sys.path"),
        (lambda patch: patch.setattr(sys, "warnoptions", ["ignore"]), "its interpreter or flags"),
    ],
)
def test_one_that_would_differ_starts_cold(trials, monkeypatch, change, reason):
    change(monkeypatch)
    [answer] = trials.describe()
    [given] = trials.starts.notes()
    assert not answer["is_warm"]
    assert given.startswith(f"a child was started cold: {reason}")


@pytest.mark.parametrize(("how", "status"), [("exit", 3), ("thread", 3), ("killed", -9)])
def test_it_ends_as_a_cold_one_does(trials, tmp_path, capfd, how, status):
    endings = []
    for warm in (False, True):
        with trials.trial(warm=warm):
            child = SPAWN.Process(target=trials.targets.leave, args=(tmp_path / "file", how))
            child.start()
            child.join()
        assert (trials.seen.warm, child.exitcode) == (warm, status)
        endings.append(((tmp_path / "file").read_text(), capfd.readouterr()))
    assert endings[0] == endings[1]


def test_no_template_is_a_child_of_pytests(trials):
    trials.describe()
    children = {child.pid for child in psutil.Process().children()}
    assert [one.pid in children for one in trials.starts._pool.templates] == [False, False]


def test_when_a_template_has_died_children_start_cold(folder):
    with with_templates(folder) as trials:
        for template in trials.starts._pool.templates:
            os.kill(template.pid, signal.SIGKILL)
        [answer] = trials.describe()
        [reason] = trials.starts.notes()
    assert not answer["is_warm"]
    assert reason.startswith("a child was started cold: a template failed")
