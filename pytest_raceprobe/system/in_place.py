"""Changes functions and classes that are written in C, for all who have them by any name.

`from time import monotonic`, and a default argument, keep the function itself. Setting an attribute
of its module reaches neither, and code that reads two clocks that disagree breaks.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from gc import get_referents
from types import ModuleType
from typing import Any

from pytest_raceprobe.system import IS_FREE_THREADED

# Only the GIL makes the change of several words one step.
IS_POSSIBLE = not IS_FREE_THREADED
_VARARGS_AND_KEYWORDS = 3  # the flags of a PyMethodDef
_api = ctypes.pythonapi
_new_function = _api["PyCFunction_NewEx"]
_new_function.argtypes = [ctypes.c_void_p, ctypes.py_object, ctypes.py_object]
_new_function.restype = ctypes.py_object


class _Callable(ModuleType):
    """A redirected function's `__self__`. As it's a module, repr and pickle see no difference."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return self.handler(*args, **kwargs)


class Redirection:
    """Has one built-in function call a handler. Keep it for good, since a thread may be in it."""

    def __init__(self, function: Any, handler: Callable[..., Any]) -> None:
        # A PyCFunctionObject's definition, self, module, weak references and vectorcall.
        self._words = (ctypes.c_size_t * 5).from_address(id(function) + object.__basicsize__)
        self._function, self._original = function, self._words[:]
        name, _, _, doc = (ctypes.c_size_t * 4).from_address(self._original[0])
        call = ctypes.cast(_api.PyObject_Call, ctypes.c_void_p).value or 0
        self._definition = (ctypes.c_size_t * 4)(name, call, _VARARGS_AND_KEYWORDS, doc)
        self._self = _Callable(function.__module__)
        vars(self._self)["handler"] = handler
        _api.Py_IncRef(ctypes.py_object(self._self))  # the function's, which the collector counts

    def apply(self) -> None:
        self._words[:] = [ctypes.addressof(self._definition), id(self._self), *self._words[2:4], 0]

    def undo(self) -> None:
        self._words[:] = [*self._original[:2], *self._words[2:4], self._original[4]]


def set_on_class(cls: type, name: str, value: object) -> None:
    """Set an attribute of a class that refuses that."""
    get_referents(vars(cls))[0][name] = value
    _api.PyType_Modified(ctypes.py_object(cls))


def copy_of(function: Any) -> Any:
    """Return a built-in function that does what this one does, and stays so."""
    definition = ctypes.c_void_p.from_address(id(function) + object.__basicsize__)
    return _new_function(definition, function.__self__, function.__module__)
