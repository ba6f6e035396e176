"""The tests from which release 7e01217 wrote report.json. Saved as test_released.py."""

import threading
import time

import pytest

from pytest_raceprobe import jitter


def store(box):
    box["answer"] = 42


def test_line():
    box = {}
    writer = threading.Thread(target=store, args=(box,))
    writer.start()
    time.sleep(0.02)
    try:
        assert box["answer"] == 42
    finally:
        writer.join()


def save(rank, path, barrier):
    barrier.wait()
    if rank == 0:
        jitter("saving")
        path.write_text("weights")
    else:
        time.sleep(0.02)
        assert path.read_text() == "weights"


@pytest.mark.ranks(2, start_method="fork")
def test_ranks(ranks, tmp_path):
    ranks.spawn(save, args=(tmp_path / "weights", ranks.context.Barrier(2)))


def answer(ready, answered):
    ready.clear()
    answered.set()


@pytest.mark.raceprobe(timeout=0.5, isolate=True)
def test_hang():
    ready, answered = threading.Event(), threading.Event()
    threading.Thread(target=answer, args=(ready, answered), daemon=True).start()
    time.sleep(0.02)
    ready.set()
    answered.wait()
    ready.wait()
