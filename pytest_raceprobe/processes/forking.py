"""Forks for our own ends. Python's warning about a fork among threads is for the test's."""

import contextlib
import sys
import warnings
from collections.abc import Iterator

from pytest_raceprobe.system.unpatched import os

_SET_CHILD_SUBREAPER = 36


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
        pid = os.fork()
    if pid == 0 and "gevent.hub" in sys.modules:
        # As gevent's own fork does. Or both would wait on one epoll, and take each other's events.
        sys.modules["gevent.hub"].reinit()
    return pid


def adopt_orphans() -> None:
    """Become the parent of any descendant that loses its own, so that no daemon gets away."""
    import ctypes  # here, since few of the processes that fork need it

    with contextlib.suppress(AttributeError):  # only Linux has it
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reap_ended() -> dict[int, int]:
    """Reap every child that has ended, and return their exit statuses by pid."""
    statuses = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return statuses
