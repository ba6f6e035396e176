"""Reads a frame's variables without running any of the test's code, or leaving a mark.

`frame.f_locals` won't do before Python 3.13. It keeps every local alive, and under a trace function
CPython writes the snapshot back, which undoes what other threads wrote to shared cells meanwhile.
"""

from __future__ import annotations

import ctypes
import sys
from collections import deque
from gc import get_referents
from types import FrameType, GeneratorType
from typing import Any

from pytest_raceprobe.system.attributes import MISSING

_ITERABLES: tuple[Any, ...] = ([], set(), deque(), {}, {}.values(), {}.items(), enumerate(()))
_ITERATORS = frozenset(id(type(iter(one))) for one in _ITERABLES)
# From Python 3.15 a generator expression is given what it goes through, and not an iterator.
_VIEWS = frozenset(map(id, map(type, ({0: 0}.keys(), {0: 0}.values(), {0: 0}.items()))))

if sys.version_info >= (3, 12):
    _get_variable = ctypes.pythonapi["PyFrame_GetVar"]
    _get_variable.argtypes, _get_variable.restype = [ctypes.py_object] * 2, ctypes.py_object

    def local(frame: FrameType, name: str, slot: int, is_cell: bool) -> tuple[Any, int]:
        """Return its value, and the identity of its cell where that can be known."""
        try:
            return _get_variable(frame, name), 0
        except NameError:
            return MISSING, 0

else:
    # Python 3.11 has no call for this, and the layout of its frames will never change again.
    _WORD = ctypes.sizeof(ctypes.c_void_p)
    _DATA_AT = object.__basicsize__ + _WORD  # PyFrameObject.f_frame
    _LOCALS_AT = 8 * _WORD + 8  # _PyInterpreterFrame.localsplus
    _ALL_MEMORY = sys.maxsize // _WORD
    _words = (ctypes.c_size_t * _ALL_MEMORY).from_address(0)
    _objects = (ctypes.py_object * _ALL_MEMORY).from_address(0)

    def local(frame: FrameType, name: str, slot: int, is_cell: bool) -> tuple[Any, int]:
        """Return its value, and the identity of its cell where that can be known."""
        data = _words[(id(frame) + _DATA_AT) // _WORD]
        try:
            value: Any = _objects[(data + _LOCALS_AT) // _WORD + slot]
            return (value.cell_contents, id(value)) if is_cell else (value, 0)
        except (ValueError, AttributeError):
            return MISSING, 0  # not bound yet


def iterated(iterator: Any) -> Any:
    """What an iterator goes through, if it's the interpreter's own or an `__iter__` that yields."""
    if type(iterator) is GeneratorType and iterator.gi_code.co_name == "__iter__":
        frame = iterator.gi_frame
        return MISSING if frame is None else local(frame, "self", 0, False)[0]
    if id(type(iterator)) not in _ITERATORS and id(type(iterator)) not in _VIEWS:
        return iterator
    parts = (one for one in get_referents(iterator) if type(one) is not tuple)
    return iterated(next((one for one in parts if type(one) is not type), MISSING))


def item(owner: Any, key: Any) -> Any:
    if issubclass(type(owner), dict) and (type(key) is str or type(key) is int):
        return dict.get(owner, key, MISSING)
    if (type(owner) is list or type(owner) is tuple) and type(key) is int and 0 <= key < len(owner):
        return owner[key]
    return MISSING


def argument(frame: FrameType, name: str) -> Any:
    """Return the value of a frame's parameter, or None if it has no such."""
    code = frame.f_code
    if name not in code.co_varnames:
        return None
    value, _ = local(frame, name, code.co_varnames.index(name), name in code.co_cellvars)
    return None if value is MISSING else value
