"""Finds the objects that tests share, by walking from modules and fixtures."""

import functools
import itertools
import logging
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from pytest_raceprobe.plugin.earlier import state
from pytest_raceprobe.plugin.earlier.state import Attributes, Entries, Members, Part, Value
from pytest_raceprobe.system import source
from pytest_raceprobe.system.attributes import class_module, class_name, own_attributes, stored

OWN_DEPTH, _LIBRARY_DEPTH = 5, 2
_MOST_FOLLOWED = 200  # of the members of one dict or list
_HARNESS = ("_pytest", "pluggy", "pytest", "xdist", "execnet", "coverage")
_CACHED = type(functools.cache(print))
_CLASS_ATTRIBUTES = type.__dict__["__dict__"].__get__

Root = tuple[str, object, int]  # a name, its object, and how many steps to go from there


def own_roots() -> Iterator[Root]:
    for name, module in list(sys.modules.items()):
        if state.is_own_module(module):
            yield name, module, OWN_DEPTH
    yield "logging.root", logging.root, 2
    yield "logging.root.manager", logging.root.manager, 1


def library_roots() -> Iterator[Root]:
    for name, logger in list(logging.root.manager.loggerDict.items()):
        yield f"logging.getLogger({name!r})", logger, 2
    for name, module in list(sys.modules.items()):
        file = stored(module, "__file__")
        if type(module) is ModuleType and not (type(file) is str and source.is_harness(file)):
            yield name, module, _LIBRARY_DEPTH


class Walk:
    """Visits each object once, under the shortest name that leads to it."""

    def __init__(self) -> None:
        # Their objects are kept, so that no id comes round again.
        self._seen: dict[int, object] = {id(one): one for one in (sys.modules, sys.path, sys.argv)}

    def parts(self, roots: Iterable[Root]) -> Iterator[Part]:
        waiting = deque(roots)
        while waiting:
            name, value, depth = waiting.popleft()
            if id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            part, inner = _open(name, value)
            yield from [part] if part is not None else []
            if depth > 1:
                waiting += [(*pair, depth - 1) for pair in inner if may_hold_state(pair[1])]


def may_hold_state(value: object) -> bool:
    kind = type(value)
    if kind in state.PLAIN or issubclass(kind, ModuleType):
        return False
    if kind is FunctionType:
        return bool(value.__defaults__ or value.__closure__)  # type: ignore[attr-defined]
    return not class_module(value if issubclass(kind, type) else kind).startswith(_HARNESS)  # type: ignore[arg-type]


def _open(name: str, value: Any) -> tuple[Part | None, Iterable[tuple[str, object]]]:
    """Return the part that watches an object, and the objects that it holds."""
    kind = type(value)
    if issubclass(kind, dict):
        entries = Entries(name, value)
        pairs = itertools.islice(entries.before.items(), _MOST_FOLLOWED)
        return entries, ((state.keyed(name, key), one) for key, one in pairs)
    for base in (list, set, deque):
        if issubclass(kind, base):
            members = Members(name, value, base)
            inner = enumerate(members.before[:_MOST_FOLLOWED] if base is not set else ())
            return members, ((f"{name}[{index}]", one) for index, one in inner)
    if kind is FunctionType:
        return None, _held_by_function(name, value)
    if kind is _CACHED:
        size = lambda: value.cache_info().currsize  # noqa: E731
        return Value("cache", name, size, lambda _: value.cache_clear()), ()
    if issubclass(kind, type):
        name, found = f"{class_module(value)}.{class_name(value)}", _CLASS_ATTRIBUTES(value)
    elif not (found := own_attributes(value)) and found is not own_attributes(value):
        return None, ()  # it has no dict of its own
    attributes = Attributes(name, found, value)
    named = [(key, one) for key, one in attributes.before.items() if key != "__builtins__"]
    return attributes, ((f"{name}.{key}", one) for key, one in named if not _is_machinery(key))


def _is_machinery(key: object) -> bool:
    return key in ("__spec__", "__loader__", "__annotations__", "pytestmark")


def _held_by_function(name: str, function: FunctionType) -> Iterator[tuple[str, object]]:
    for index, default in enumerate(function.__defaults__ or ()):
        yield f"{name}.__defaults__[{index}]", default
    for variable, cell in zip(
        function.__code__.co_freevars, function.__closure__ or (), strict=True
    ):
        try:
            yield f"{name}.<locals>.{variable}", cell.cell_contents
        except ValueError:
            continue  # it has no value yet
