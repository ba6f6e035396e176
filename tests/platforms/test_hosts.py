"""Hosts that show less than this one does, acted out on it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="acts as other systems on Linux")

# The reader gets to its read only after a wait that Python doesn't see.
LATE_READER = """
    import ctypes, threading
    import pytest
    from pytest_raceprobe import Pause

    HELD = Pause(
        actor="main/work",
        at="test_it::test_it.<locals>.work::results['answer'] = 42",
        until="test_it::test_it::assert results['answer'] == 42",
    )

    @pytest.mark.raceprobe(2, pauses=[HELD])
    def test_it():
        results = {}

        def work():
            results['answer'] = 42

        thread = threading.Thread(target=work)
        thread.start()
        ctypes.CDLL(None).usleep(60_000)
        try:
            assert results['answer'] == 42
        finally:
            thread.join()
"""
AS_MACOS = """
    import os
    from pytest_raceprobe.system import kernel

    del os.waitid
    kernel.IS_AVAILABLE = False
"""


def test_a_pause_outlasts_a_wait_that_a_sandbox_hides(project, monkeypatch, tmp_path):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    library = tmp_path / "hide_proc.so"
    source = Path(__file__).with_name("hide_proc.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    monkeypatch.setenv("HIDE", "gvisor")
    assert project.run(LATE_READER).entry["failures"] == 2


def test_a_poll_of_nothing_is_a_sleep_and_excuses_no_race(project):
    source = LATE_READER.replace("usleep(60_000)", "poll(None, 0, 60)")
    assert project.run(source).entry["failures"] == 2


def test_without_proc_a_replay_still_fails(project):
    project.write(AS_MACOS, "conftest.py")
    assert project.run(LATE_READER).entry["failures"] == 2


def test_without_waitid_or_forks_the_earlier_test_is_found(project):
    project.write(AS_MACOS, "conftest.py")
    source = """
        import os
        def test_a(): os.environ["LEFT"] = "1"
        def test_b(): assert "LEFT" not in os.environ.keys() - {""} or 1 / 0
    """
    project.run(source, "--junitxml=red.xml")
    finding = project.run(None, "--race-from=red.xml", "--race-trials=3").finding
    assert "test_a leaves the environment variable LEFT" in finding["cause"]


def test_a_pause_ends_beside_a_rank_that_only_spins(project):
    source = """
        import ctypes, pytest
        from pytest_raceprobe import Pause

        libc = ctypes.CDLL(None)

        def work(rank, lock, path):
            if rank == 0:
                path.write_text("weights")
                libc.pthread_spin_unlock(ctypes.byref(lock))
            else:
                libc.pthread_spin_lock(ctypes.byref(lock))
                path.read_text()

        HELD = Pause(
            actor="rank0",
            at='test_it::work::path.write_text("weights")',
            until="test_it::work::path.read_text()",
        )

        @pytest.mark.raceprobe(2, pauses=[HELD])
        @pytest.mark.ranks(2, start_method="fork")
        def test_it(ranks, tmp_path):
            lock = ranks.context.RawValue("i")
            libc.pthread_spin_init(ctypes.byref(lock), 1)
            libc.pthread_spin_lock(ctypes.byref(lock))
            ranks.spawn(work, args=(lock, tmp_path / "checkpoint"))
    """
    run = project.run(source, "--race-debug=runs.jsonl")
    runs = map(json.loads, (project.path / "runs.jsonl").read_text().splitlines())
    endings = [one["waits"][0]["ended"] for one in runs if one["trial"]]
    assert (run.result.ret, endings) == (0, ["budget", "unseen"]), run.out


def test_the_link_that_a_rerunning_plugin_keeps_leaves_the_trial_clock_on(project):
    pytest.importorskip("pytest_rerunfailures")
    pytest.importorskip("xdist")
    source = """
        import threading, time

        def test_it():
            thread = threading.Thread(target=time.sleep, args=(0.3,))
            thread.start()
            thread.join()
    """
    run = project.run(source, "--race-trials=3", "-n1", plugins=("xdist", "rerunfailures"))
    assert (run.entry["provoked"]["trials"], run.entry["real_time"]) == (2, None)


def test_every_clock_of_the_wall_follows_the_trial_clock(project):
    source = """
        import os, threading, time
        import pytest
        from pytest_raceprobe import Pause

        def read():
            clocks = (time.CLOCK_REALTIME, time.CLOCK_BOOTTIME, time.CLOCK_MONOTONIC)
            return [
                *map(time.clock_gettime, clocks),
                *(time.clock_gettime_ns(clock) / 1e9 for clock in clocks),
                time.mktime(time.strptime(time.asctime())),
                os.times().elapsed,
            ]

        def test_it():
            before = read()
            thread = threading.Thread(target=time.sleep, args=(2,))
            thread.start()
            thread.join()
            assert all(now - then > 0.9 for now, then in zip(read(), before, strict=True))
    """
    run = project.run(source, "--race-trials=3", "--race-explain=0")
    assert (run.result.ret, run.entry["real_time"], run.entry["notes"]) == (0, None, []), run.out
