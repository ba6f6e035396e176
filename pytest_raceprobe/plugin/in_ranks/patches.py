"""Finds what a test has changed in modules and classes, which a rank imports afresh."""

import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from pytest_raceprobe.plugin.earlier import state
from pytest_raceprobe.plugin.worker.watch import Kind
from pytest_raceprobe.system.attributes import MISSING, class_module, class_name, own_attributes

_HARNESS = ("_pytest", "pytest", "pluggy", "xdist", "coverage", "hypothesis", "pytest_raceprobe")
_CARRIED = ("warnings", "_py_warnings", "logging")
_CLASS_ATTRIBUTES = type.__dict__["__dict__"].__get__


class _OwnNames(state.Attributes):
    """Of a module, class or object of the project's."""

    def _describe(self, key: Any, old: Any, new: Any) -> tuple[Kind, str] | None:
        is_machinery = key.startswith(("__", "_abc_", "_class_", "_classSetup", "tearDown_"))
        return None if is_machinery else super()._describe(key, old, new)


class _LibraryNames(state.Attributes):
    """A library fills its caches and wraps its own functions, and a rank's copy will too."""

    def _describe(self, key: Any, old: Any, new: Any) -> tuple[Kind, str] | None:
        if old is MISSING or old is None:
            is_patch = _package(new) == "unittest"  # a mock, as over a method that is inherited
        elif callable(old) and callable(new):
            is_patch = _package(new) not in (self.name.partition(".")[0], _package(old), *_HARNESS)
        else:
            is_constant = type(new) in state.PLAIN and type(old) in state.PLAIN
            is_patch = _package(new) == "unittest" or (is_constant and not key.startswith("_"))
        return ("patch", f"{self.name}.{key}") if is_patch else None


def _package(value: Any) -> str:
    """By a function's globals, since a wrapper takes the name of what it wraps."""
    if type(value) is FunctionType:
        module = str(value.__globals__.get("__name__"))
    else:
        module = class_module(value if issubclass(type(value), type) else type(value))
    return module.partition(".")[0]


def _classes() -> Iterator[type]:
    found, waiting = dict[int, type](), [object]
    while waiting:
        for kind in type.__subclasses__(waiting.pop()):
            if id(kind) not in found:
                found[id(kind)] = kind
                waiting.append(kind)
    return iter(found.values())


def _parts() -> Iterator[state.Entries]:
    modules = {name: one for name, one in list(sys.modules.items()) if isinstance(one, ModuleType)}
    own = {name for name, module in modules.items() if state.is_own_module(module)}
    libraries = {name for name in modules if name.partition(".")[0] not in (*_HARNESS, *_CARRIED)}
    for name in libraries - own:
        yield _LibraryNames(name, own_attributes(modules[name]), None)
    for kind in _classes():
        if (module := class_module(kind)) in libraries:
            names = _OwnNames if module in own else _LibraryNames
            yield names(f"{module}.{class_name(kind)}", _CLASS_ATTRIBUTES(kind), None)
    for name in own & libraries:
        yield (variables := _OwnNames(name, own_attributes(modules[name]), None))
        for key, value in variables.before.items():
            if type(value) is dict and not key.startswith("__"):
                yield _OwnEntries(f"{name}.{key}", value)
            elif class_module(type(value)) in own and not issubclass(type(value), type):
                yield _OwnNames(f"{name}.{key}", own_attributes(value), None)


class _OwnEntries(state.Entries):
    """A dict of the project's. It's named whole, since a key may be the test's data."""

    def _describe(self, key: Any, old: Any, new: Any) -> tuple[Kind, str] | None:
        return "global", self.name


class PatchWatch:
    """Remembers every module and class as it is now."""

    def __init__(self) -> None:
        self._parts = list(_parts())

    def changed(self) -> list[str]:
        return sorted({change.name for part in self._parts for change in part.changes()})
