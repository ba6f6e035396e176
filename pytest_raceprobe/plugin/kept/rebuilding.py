"""Tears down wide fixtures whose processes a failure has broken, so that they're set up anew."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pytest

from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.trial.recorder import TrialTimeout

# A teardown that waits for processes that are dead or stuck would wait for ever.
_TEARDOWN_SECONDS = 5.0


def is_continuous(item: pytest.Item) -> bool:
    """Whether it's a test of torch's MultiProcContinuousTest, which keeps its ranks."""
    bases = getattr(getattr(item, "cls", None), "__mro__", ())
    return any(base.__name__.lower() == "multiproccontinuoustest" for base in bases)


def let_class_go_on(item: Any) -> None:
    """After one failure, such a class skips all its later tests, and so every later trial."""
    if is_continuous(item):
        item.cls.poison_pill = False


def end_pool(pool: Any) -> None:
    """A worker that was killed as it waited holds its pool's locks, and terminate() needs them."""
    pool._inqueue._rlock, pool._outqueue._wlock = threading.Lock(), threading.Lock()
    pool._cache.clear()
    _best_effort(pool.terminate)


def tear_down(definitions: Iterable[Any], item: Any) -> None:
    for definition in definitions:
        _best_effort(internals.tear_down_fixture, definition, item)
    if is_continuous(item) and getattr(item.cls, "_processes_spawned", False):
        item.cls._processes_spawned = False
        with contextlib.suppress(OSError):
            os.unlink(item.cls.rdvz_file)


def _best_effort(function: Callable[..., None], *args: object) -> None:
    """What goes wrong here comes of the failure, which has been counted."""
    try:
        with _time_limit():
            function(*args)
    except KeyboardInterrupt:
        raise
    except BaseException:
        return


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    def interrupt(*details: object) -> None:
        raise TrialTimeout("the teardown ran out of time")

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGALRM, interrupt)
    timer = signal.setitimer(signal.ITIMER_REAL, _TEARDOWN_SECONDS, _TEARDOWN_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)
