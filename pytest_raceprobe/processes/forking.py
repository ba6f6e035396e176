"""Keeps Python's warning about a fork among threads for the test's own forks."""

import contextlib
import os
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def without_warning() -> Iterator[None]:
    """Hide that warning in a block. From Python 3.15, `-W error` would make it an exception."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
        yield


def fork() -> int:
    with without_warning():
        return os.fork()
