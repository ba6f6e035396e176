"""Forks for our own ends. Python's warning about a fork among threads is for the test's."""

import contextlib
import sys
import warnings
from collections.abc import Iterator

from pytest_raceprobe.system.unpatched import os


@contextlib.contextmanager
def without_warning() -> Iterator[None]:
    """Hide that warning in a block. From Python 3.15, `-W error` would make it an exception."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
        yield


def flush() -> None:
    """Before a fork, or both would write what is buffered. Before `os._exit`, or nobody would."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # the test may have closed or replaced it
            stream.flush()


def fork() -> int:
    with without_warning():
        return os.fork()
