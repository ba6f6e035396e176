"""Tests whose truth is known by construction, for calibration.py. Each is run as $COPIES tests."""

import multiprocessing
import os
import threading
import time

import pytest

pytestmark = pytest.mark.parametrize("copy", range(int(os.environ.get("COPIES", "1"))))


def happens(rate):
    """By no seed and no order."""
    return int.from_bytes(os.urandom(2), "big") < rate * 2**16


def run_together(*works):
    threads = [threading.Thread(target=work) for work in works]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def test_coin(copy):
    log = {}

    def work():
        log["last"] = 1
        log.get("last")

    run_together(work, work)
    assert not happens(0.5)


def test_rare_on_the_clock(copy):
    run_together(lambda: time.sleep(0.01))
    assert not happens(0.05)


def test_rare_with_warm_children(copy):
    child = multiprocessing.get_context("spawn").Process(target=int)
    child.start()
    child.join()
    assert not happens(0.15)


def test_race_that_fails_a_third_of_plain_runs(copy):
    settings = {}

    def store():
        time.sleep(0.06 * happens(1 / 3))
        settings["mode"] = "fast"

    thread = threading.Thread(target=store)
    thread.start()
    time.sleep(0.03)
    try:
        assert "mode" in settings
    finally:
        thread.join()


def test_three_orders(copy):
    part, saw = {}, {}

    def publish():
        part[1] = True
        part[2] = True
        part[3] = True

    def first():
        early = 1 in part
        saw["first"] = early and 2 not in part

    def second():
        early = 2 in part
        saw["second"] = early and 3 not in part

    run_together(publish, first, second)
    assert not all(saw.values())
