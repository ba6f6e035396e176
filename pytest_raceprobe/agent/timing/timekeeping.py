"""Puts the test's clocks and timed waits on the trial clock, at the lowest level that Python has.

All else is built on those: `Event.wait` on a lock's timeout, and an event loop on `poll`.
"""

from __future__ import annotations

import sys
from _thread import get_ident
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any, NamedTuple

from pytest_raceprobe.agent.session import state
from pytest_raceprobe.model.trace import TimerKind
from pytest_raceprobe.system import in_place, source, unpatched
from pytest_raceprobe.system.patches import Patches

_IS_IMMUTABLE = 1 << 8  # among a class's flags


class TimedWait(NamedTuple):
    """One call that waits for a limited time, as its adapter describes it."""

    seconds: float
    attempt: Callable[[float], Any]  # makes the call, with this limit in place of its own
    has_worked: Callable[[Any], object] = bool  # is given what an attempt returned
    gives_up_by: tuple[type[BaseException], ...] = ()  # raising one of these
    is_sleep: bool = False


Describe = Callable[..., TimedWait | None]
Around = Callable[..., Any]

# By the id of a built-in function: its redirection, and what stands around it now.
_redirections: dict[int, in_place.Redirection] = {}
_arounds: dict[int, Around] = {}
_class_clocks = Patches()


def replace(patches: Patches, owner: Any, name: str, around: Around) -> None:
    """Have `around` called in place of a function or method, also where that's written in C."""
    function = getattr(owner, name)
    if isinstance(owner, type) and owner.__flags__ & _IS_IMMUTABLE:
        if type(function) is BuiltinFunctionType:  # a class method
            raw = vars(owner)[name]

            def method(cls: type, /, *args: Any, **kwargs: Any) -> Any:
                return around(raw.__get__(None, cls), *args, **kwargs)

            method.__name__, method.__qualname__ = name, function.__qualname__
            _class_clocks.set(owner, name, classmethod(method), in_place.set_on_class)
        else:
            patches.wrap(owner, name, around, in_place.set_on_class)
    elif type(function) is BuiltinFunctionType and in_place.IS_POSSIBLE:
        _redirect(function, around)
    elif type(function) is BuiltinFunctionType or isinstance(owner, type):
        patches.wrap(owner, name, around)


def _redirect(function: Any, around: Around) -> None:
    key = id(function)
    if key not in _redirections:
        original = in_place.copy_of(function)

        def handle(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            around = _arounds.get(key)
            return around(original, *args, **kwargs) if around else original(*args, **kwargs)

        _redirections[key] = in_place.Redirection(function, handle)
    _arounds[key] = around
    _redirections[key].apply()


def restore() -> None:
    _class_clocks.undo()
    _undo(lambda around: True)


def restore_clocks() -> None:
    _class_clocks.undo()
    _undo(lambda around: type(around) is Reading)


def _undo(is_meant: Callable[[Around], bool]) -> None:
    for key, around in list(_arounds.items()):
        if is_meant(around):
            _redirections[key].undo()
            _arounds.pop(key, None)


class Waiting:
    """Stands around a function that can wait for a limited time."""

    def __init__(self, describe: Describe) -> None:
        self._describe = describe

    def __call__(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        wait = self._describe(original, *args, **kwargs)
        if wait and wait.is_sleep and (probe := state.probe) and get_ident() in probe.outsiders:
            probe.catalog.tell("outsider sleeps")
        probe = wait and state.probe_of_this_thread()
        if not (wait and probe and (timers := probe.timers())):
            return original(*args, **kwargs)
        ending: list[Any] = [None, None]  # what the last attempt returned, and raised

        def attempt(seconds: float) -> bool:
            __tracebackhide__ = True
            try:
                ending[:] = wait.attempt(seconds), None
            except wait.gives_up_by as error:
                ending[1] = error.with_traceback(None)
                return False
            return bool(wait.has_worked(ending[0]))

        timers.wait("sleep" if wait.is_sleep else "limit", wait.seconds, attempt)
        if ending[1] is not None:
            raise ending.pop()
        return ending.pop(0)


class Reading:
    """Stands around a function that reads a clock."""

    def __init__(self, kind: TimerKind, shifted: Callable[..., Any]) -> None:
        """`shifted(original, offset, *args)` gives its result, `offset()` seconds later."""
        self._kind, self._shifted = kind, shifted

    def __call__(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return self._shifted(original, self._offset, *args, **kwargs)

    def _offset(self, reading: float = 0.0) -> float:
        """Given the reading to be shifted, no delay can make it go back, or cross a turn."""
        wall, real = (reading, 0.0) if self._kind == "date" else (0.0, reading)
        probe = state.probe_of_this_thread()
        if probe is None or (timers := probe.timers()) is None:
            return 0.0
        frame: Any = sys._getframe()
        while frame.f_back and frame.f_code.co_filename.startswith(source.AGENT_DIRS):
            frame = frame.f_back
        try:
            offset, is_asked = timers.offset(self._kind, frame, real)
        except RecursionError:
            return 0.0  # the test's own next call will raise it
        date = unpatched.time.time()
        if self._kind == "date" and probe.wall_shift is not None:
            offset += probe.wall_shift(date + offset, is_asked)
        offset += date - wall if wall and (offset or probe.wall_shift) else 0.0
        return float(offset)
