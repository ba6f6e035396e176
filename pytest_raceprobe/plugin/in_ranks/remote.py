"""Lets a rank use an object that can't leave pytest's process, such as `request.node`.

The rank gets a `Remote`, which has pytest's process do each thing that is asked of it.
"""

import argparse
import operator
import pickle
from collections.abc import Callable, Iterator
from types import FunctionType, GeneratorType, MethodType
from typing import Any

import pytest

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.ranks import inside, shipping
from pytest_raceprobe.system.attributes import class_module

_PYTESTS = ("_pytest.", "pluggy.", "pytest_raceprobe.plugin.in_ranks.sending")


class Remote:
    """In a rank."""

    def __init__(self, number: int) -> None:
        vars(self)["_number"] = number

    def _ask(self, action: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        assert inside.current is not None
        question = shipping.pack((self._number, action, args, kwargs))
        value, error = pickle.loads(inside.current.ask(question))
        if error is not None:
            raise error
        return value

    def __getattr__(self, name: str) -> Any:
        __tracebackhide__ = True
        if name.startswith("__") and name not in ("__name__", "__doc__"):
            raise AttributeError(name)
        return self._ask(getattr, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._ask(setattr, name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return self._ask(operator.call, *args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self._ask(operator.getitem, key)

    def __contains__(self, key: Any) -> bool:
        return bool(self._ask(operator.contains, key))

    def __iter__(self) -> Iterator[Any]:
        yield from self._ask(list)

    def __next__(self) -> Any:
        return self._ask(next)

    def __repr__(self) -> str:
        return str(self._ask(repr))


class Lent:
    """A forked rank finds the object itself in here. Any other rank unpickles a `Remote`."""

    def __init__(self, value: Any, number: int) -> None:
        self.value, self._number = value, number

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self._number,)


def borrowed(value: Any) -> Any:
    return value.value if type(value) is Lent else value


def is_pytests(value: Any) -> bool:
    """Whether a copy of it would be cut off from the run."""
    if type(value) is MethodType:
        return is_pytests(value.__self__)
    if type(value) is FunctionType:
        return value.__module__.startswith(_PYTESTS) and value.__closure__ is not None
    if issubclass(type(value), BaseException):
        return False
    is_loose = type(value) in (GeneratorType, argparse.Namespace)
    return is_loose or class_module(type(value)).startswith(_PYTESTS)


class Lender:
    """In pytest's process: holds what one test has lent, and answers for it."""

    def __init__(self) -> None:
        self._objects: list[Any] = []

    def lend(self, value: Any) -> Lent:
        self._objects.append(value)
        return Lent(value, len(self._objects) - 1)

    def answer(self, question: bytes) -> bytes:
        try:
            number, action, args, kwargs = pickle.loads(question)
            reply: tuple[Any, Any] = action(self._objects[number], *args, **kwargs), None
        except pytest.FixtureLookupError as error:
            reply = None, LookupError(f"there is no fixture {error.argname!r}")
        except (Exception, pytest.skip.Exception) as error:
            reply = None, error
        try:
            return shipping.pack(reply, lambda one: self.lend(one) if is_pytests(one) else None)
        except (shipping.Unsendable, RuntimeError) as error:
            refusal = f"a rank asked pytest for a value that can't be sent to it: {error}"
            return shipping.pack((None, UsageError(refusal)))
