"""Tests that start nothing, to time the trial loop itself."""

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
