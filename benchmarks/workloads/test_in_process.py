"""Tests that start no process, to time the trial loop itself."""

import random
import statistics
import threading

from stopwatch import lap


def test_empty():
    pass


def test_tmp_path(tmp_path):
    lap()
    (tmp_path / "file").touch()


def test_cpu_bound():
    assert sum(number * number for number in range(400_000))


def add_up():
    total = 0
    for number in range(5_000_000):
        total += number
    return total


def test_hot_loop():
    lap()
    add_up()


def test_one_actor():
    lap()
    assert 0 < statistics.stdev(random.random() for _ in range(2000)) < 1


def test_two_threads():
    lap()
    lock, seen = threading.Lock(), []

    def note():
        with lock:
            seen.append(len(seen))

    threads = [threading.Thread(target=note) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [0, 1]
