"""Tears down wide fixtures whose processes a failure has broken, so that they're set up anew."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import pytest

from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.output.result import ProbeResult
from pytest_raceprobe.plugin.trial.recorder import TrialTimeout
from pytest_raceprobe.report import words

# A teardown may be slow, but one that waits for processes that are stuck or dead waits for ever.
# So those that still run are killed after this long, and after twice as long it's interrupted.
_PATIENCE_SECONDS = 30.0
_LITTLE_PATIENCE_SECONDS = 2.5  # with one that has had to be interrupted before
_CONTINUOUS = ("multiproccontinuoustest", "multiproccontinoustest")  # the second, up to torch 2.8
# What comes of talking to a process that has been killed.
_OF_THE_DEAD = (ConnectionError, EOFError, ProcessLookupError, ChildProcessError)


@dataclass
class Troubles:
    """What has gone wrong in these teardowns."""

    errors: dict[object, str] = field(default_factory=dict)  # the first of each kind
    notes: dict[str, None] = field(default_factory=dict)
    needs_kill: set[Any] = field(default_factory=set)  # fixtures that waited for stuck processes
    endless: set[Any] = field(default_factory=set)  # and those that waited even for dead ones


_TROUBLES = pytest.StashKey[Troubles]()


def with_troubles(result: ProbeResult, item: pytest.Item) -> ProbeResult:
    """Add to a test's result what went wrong as its fixtures were torn down to be set up anew."""
    troubles = item.stash.get(_TROUBLES, Troubles())
    entry = replace(result.entry, notes=(*result.entry.notes, *troubles.notes))
    return replace(result, entry=entry).with_teardown_error(*troubles.errors.values())


def is_continuous(item: pytest.Item) -> bool:
    """Whether it's a test of torch's MultiProcContinuousTest, which keeps its ranks."""
    bases = getattr(getattr(item, "cls", None), "__mro__", ())
    return any(base.__name__.lower() in _CONTINUOUS for base in bases)


def let_class_go_on(item: Any) -> None:
    """After one failure, such a class skips all its later tests, and so every later trial."""
    if is_continuous(item):
        item.cls.poison_pill = False


def end_pool(pool: Any) -> None:
    """A worker that was killed as it waited holds its pool's locks, and terminate() needs them."""
    pool._inqueue._rlock, pool._outqueue._wlock = threading.Lock(), threading.Lock()
    pool._cache.clear()
    # It's our own call, on a pool whose failure has been counted.
    with contextlib.suppress(Exception, TrialTimeout), _every(_PATIENCE_SECONDS, _interrupt):
        pool.terminate()


def tear_down(
    definitions: Sequence[Any], item: Any, kill: Callable[[], None], *, are_stuck: bool
) -> None:
    """Run each teardown to its end. `kill` ends the fixtures' processes.

    Unless those are known to be stuck, the teardown gets to stop them in its own way first.
    """
    troubles = item.stash.setdefault(_TROUBLES, Troubles())
    has_killed = are_stuck or not troubles.needs_kill.isdisjoint(definitions)
    if has_killed:
        kill()
    try:
        for definition in definitions:
            _tear_down_one(definition, item, kill, troubles, has_killed=has_killed)
    finally:
        if not has_killed:
            kill()
    if is_continuous(item) and getattr(item.cls, "_processes_spawned", False):
        item.cls._processes_spawned = False
        with contextlib.suppress(OSError):
            os.unlink(item.cls.rdvz_file)


def _tear_down_one(
    definition: Any, item: Any, kill: Callable[[], None], troubles: Troubles, *, has_killed: bool
) -> None:
    patience = _LITTLE_PATIENCE_SECONDS if definition in troubles.endless else _PATIENCE_SECONDS
    what = f"the teardown of {definition.argname}, after a failure in its processes,"
    is_overdue = False

    def insist() -> None:
        nonlocal is_overdue
        if not is_overdue:
            is_overdue = True
            troubles.needs_kill.add(definition)
            kill()
            return
        if definition not in troubles.endless:
            troubles.endless.add(definition)
            troubles.errors[definition] = f"{what} was cut short after {2 * patience:g} s"
        _interrupt()

    try:
        with _every(patience, insist):
            internals.tear_down_fixture(definition, item)
    except KeyboardInterrupt:
        raise
    except pytest.skip.Exception:
        return
    except BaseException as error:
        if (has_killed or is_overdue) and isinstance(error, _OF_THE_DEAD):
            said = words.one_line(f"{type(error).__name__}: {error}")
            troubles.notes[f"{what} found them dead and stopped there, with {said}"] = None
        else:
            text = internals.short_traceback(item, pytest.ExceptionInfo.from_current())
            troubles.errors.setdefault((definition, type(error)), f"{what} failed:\n\n{text}")


def _interrupt() -> NoReturn:
    __tracebackhide__ = True
    raise TrialTimeout("the teardown ran out of time")


@contextlib.contextmanager
def _every(seconds: float, action: Callable[[], None]) -> Iterator[None]:
    """Break into the block at these intervals."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGALRM, lambda *_: action())
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)
