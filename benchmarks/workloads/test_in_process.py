"""Tests that start nothing, to time the trial loop itself."""

from stopwatch import lap


def test_empty():
    pass


def test_tmp_path(tmp_path):
    lap()
    (tmp_path / "file").touch()


def test_cpu_bound():
    assert sum(number * number for number in range(400_000))
