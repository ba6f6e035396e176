"""The tests from which release cde53dc wrote report.json. Saved as test_released.py.

It ran with `--race-seed=1 --race-stop-after=2`. The folder was cut from one traceback since.
"""

import os
import random
import socket
import threading
import time

import pytest

from pytest_raceprobe import jitter

probed = pytest.mark.raceprobe(trials=40)
SETTINGS = {"mode": "safe"}


def store(box):
    box["answer"] = 42


def read_after_a_sleep():
    box = {}
    writer = threading.Thread(target=store, args=(box,))
    writer.start()
    time.sleep(0.05)
    try:
        assert box["answer"] == 42
    finally:
        writer.join()


@probed
def test_order():
    read_after_a_sleep()


@pytest.mark.raceprobe(trials=40, isolate=True)
def test_isolated():
    read_after_a_sleep()


def answer(ready, answered):
    ready.clear()
    answered.set()


@pytest.mark.raceprobe(trials=40, timeout=0.5)
def test_hang():
    ready, answered = threading.Event(), threading.Event()
    threading.Thread(target=answer, args=(ready, answered), daemon=True).start()
    time.sleep(0.05)
    ready.set()
    answered.wait()
    ready.wait()


def finish(done):
    done.set()


@pytest.mark.raceprobe(trials=40, timing="fail")
def test_timing():
    done = threading.Event()
    worker = threading.Thread(target=finish, args=(done,))
    worker.start()
    try:
        assert done.wait(0.2)
    finally:
        worker.join()


@probed
def test_draw():
    assert random.random() > 0.2


@pytest.mark.raceprobe(trials=40, faults="reads")
def test_short_read():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(b"a whole message")
        assert ours.recv(100) == b"a whole message"


@pytest.mark.raceprobe(trials=40, faults="clock")
def test_wall_clock():
    first = int(time.time())
    assert int(time.time()) == first


def save(rank, name, barrier):
    barrier.wait()
    if rank == 0:
        jitter("saving")
        with open(name, "w") as file:
            file.write("weights")
    else:
        time.sleep(0.05)
        assert os.path.exists(name)


@probed
@pytest.mark.ranks(2, start_method="fork")
def test_ranks(ranks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ranks.spawn(save, args=("weights", ranks.context.Barrier(2)))


def test_polluter():
    SETTINGS["mode"] = "fast"


@probed
def test_victim():
    assert SETTINGS["mode"] == "safe"
