"""An empty test, and a bare fork, in a process that has imported torch."""

import os

import torch  # noqa: F401
from stopwatch import lap

FORKS = 200


def test_empty():
    lap()


def test_bare_fork():
    for _ in range(FORKS):
        lap()
        if (pid := os.fork()) == 0:
            os._exit(0)
        os.waitpid(pid, 0)
