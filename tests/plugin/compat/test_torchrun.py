"""Copies of pytest that are ranks, started as torchrun starts them."""

import os
import subprocess
import sys

import psutil
import pytest

from pytest_raceprobe.processes.ports import reserved_port

PRELUDE = """
import os, signal, threading, time
import pytest
from pytest_raceprobe import Pause

RANK = int(os.environ["RANK"])

def count(name):
    "Which call this is on this rank, whichever process makes it."
    with open(f"{name}-{RANK}", "a+") as file:
        print(os.getpid(), file=file)
        file.seek(0)
        return len(file.readlines())
"""


def launch(project, *args, extra=()):
    """Each copy's exit status and output. `extra` goes to rank 1 alone."""
    with reserved_port() as port:
        env = {**os.environ, "WORLD_SIZE": "2", "MASTER_PORT": str(port)}
        copies = [
            subprocess.Popen(
                project.command(*args, *extra * rank, f"--basetemp={project.path}/tmp{rank}"),
                env={**env, "RANK": str(rank)},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for rank in range(2)
        ]
        try:
            outputs = [copy.communicate(timeout=180)[0] for copy in copies]
        finally:
            for copy in copies:
                copy.kill()
    return [copy.returncode for copy in copies], outputs


def entries(project):
    return {one["nodeid"].partition("::")[2]: one for one in project.read_report()["tests"]}


def pids(project, pattern):
    return [int(pid) for path in project.path.glob(pattern) for pid in path.read_text().split()]


def test_all_agree_and_none_is_left_waiting(project):
    project.write(
        PRELUDE
        + """
@pytest.fixture(scope="session")
def wide():
    count("up")
    yield
    count("down")

def test_passes(wide): count("passes")

def test_one_fails_and_one_waits():
    if count("fails") == 2:
        assert RANK == 0, "the second rank"
        time.sleep(600)

def test_one_crashes():
    if count("crashes") == 2:
        os.kill(os.getpid(), signal.SIGKILL) if RANK else time.sleep(600)

@pytest.mark.raceprobe(timeout=2)
def test_one_hangs():
    if count("hangs") == 2 and RANK:
        threading.Event().wait()

def test_one_skips():
    if RANK == 0:
        pytest.skip()

def test_all_skip(): pytest.skip("not today")
"""
    )
    statuses, (spoken, held_back) = launch(project, "--race-trials=4", "--race-jitter=off")
    found = entries(project)
    assert (statuses, held_back) == ([1, 1], "")
    assert "3 failed, 2 passed, 1 skipped" in spoken
    strips = [entry["strip"] for entry in found.values()]
    assert strips == ["....", ".F..", ".F..", ".F..", "....", ""]
    summaries = [one["summary"] for entry in found.values() for one in entry["findings"]]
    starts = ["AssertionError in rank1 at", "rank1 died of SIGKILL", "hang in rank1 at"]
    assert [one[: len(start)] for one, start in zip(summaries, starts, strict=True)] == starts
    assert [len(pids(project, f"{name}-*")) for name in ("up", "down", "passes")] == [2, 2, 8]
    assert not any(map(psutil.pid_exists, pids(project, "*s-[01]")))


def test_a_copy_with_threads_is_stood_in_for_by_a_new_interpreter(project):
    project.write(
        PRELUDE
        + """
helper = threading.Thread(target=threading.Event().wait, daemon=True)
helper.start()

def test_plain(): assert RANK == 0, "only a follower knows"

PAUSE = Pause(actor="rank1", at="test_it::test_it::assert helper.is_alive()", ms=40)

@pytest.mark.raceprobe(2, pauses=[PAUSE])
def test_it():
    began = time.monotonic()
    assert helper.is_alive()
    assert time.monotonic() - began >= 0.04 * RANK
"""
    )
    statuses, outputs = launch(project)
    assert statuses == [0, 1]
    assert entries(project)["test_it"]["provoked"] == {"trials": 2, "failures": 0}
    assert "only a follower knows" in outputs[1]


def test_copies_that_collect_different_tests_say_so(project):
    project.write("def test_one(): pass\ndef test_two(): pass")
    statuses, outputs = launch(project, "--race-trials=2", extra=["-ktwo"])
    assert statuses == [1, 1]
    assert "rank 0 is at test_it.py::test_one, and rank 1 at test_it.py::test_two" in outputs[0]


@pytest.mark.torch
@pytest.mark.slow
def test_under_torchrun_a_new_group_follows_a_failure(project, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    project.write(
        PRELUDE
        + """
import torch.distributed as dist

@pytest.fixture(scope="session")
def group():
    dist.init_process_group("gloo")
    yield
    dist.destroy_process_group()

def test_it(group):
    assert RANK == 0 or count("trials") > 2
    dist.barrier()
"""
    )
    with reserved_port() as port:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        words = project.command("--race-trials=4", "--race-jitter=off")[1:]
        result = project.pytester.run(*torchrun, *words, timeout=300)
    assert result.ret == 1
    assert entries(project)["test_it"]["strip"] == "FF.."
    assert result.stdout.str().count("1 failed in") == 1
