"""One call of a primitive, as its adapter sees it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any

from pytest_raceprobe.agent.accesses.functions import Function
from pytest_raceprobe.agent.accesses.resources import Resources
from pytest_raceprobe.model.trace import Access

_HAS_VARARGS = 4  # CO_VARARGS
Pid = Callable[[Any], int | None]  # reads a process's id from its handle


class Call:
    """The arguments of a call that has just begun, and what it's to do besides its accesses."""

    def __init__(self, resources: Resources, function: Function, frame: FrameType) -> None:
        self._resources, self._function, self._frame = resources, function, frame
        self.name = function.name.rpartition(".")[2]
        self.later: list[Access] = []
        self.started: tuple[object, Pid | None] | None = None
        self.joined: tuple[object, Pid | None] | None = None
        self.job: object = None

    def argument(self, name: str) -> Any:
        """Return an argument by its name, or None if the function has no such parameter."""
        is_local = name in self._function.variables
        return self._resources.variable(self._frame, self._function, name) if is_local else None

    @property
    def args(self) -> tuple[Any, ...]:
        """The values of the positional parameters, `self` first and `*args` last."""
        code = self._frame.f_code
        named = tuple(map(self.argument, code.co_varnames[: code.co_argcount]))
        if not code.co_flags & _HAS_VARARGS:
            return named
        return (*named, *self.argument(code.co_varnames[code.co_argcount + code.co_kwonlyargcount]))

    def identity(self, thing: object) -> Hashable:
        """Return a resource that stands for one object of this process."""
        return self._resources.identity(thing)

    def replaces(self, name: str) -> Access:
        """Return the write by which a function, class or global is replaced for all threads."""
        return self._resources.patching(name)

    def on_return(self, *accesses: Access) -> None:
        """Have these recorded as the call returns, unless it has given up waiting."""
        self.later += accesses

    def starts(self, handle: object, pid: Pid | None = None) -> None:
        """Say that all of this thread, job or process comes after the call's start."""
        self.started = (handle, pid)

    def joins(self, handle: object, pid: Pid | None = None) -> None:
        """Say that all of this thread or process comes before the call's return."""
        self.joined = (handle, pid)

    def takes_up(self, job: object) -> None:
        """Say that the thread now runs a job of its pool, which something has started."""
        self.job = job
