"""Reads attributes of objects and classes without running any of the test's code.

Plain `getattr` would call a `__getattr__`, a property or a metaclass's hook.
"""

from __future__ import annotations

from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MISSING: Any = object()

_class_dict = type.__dict__["__dict__"].__get__
lineage = type.__dict__["__mro__"].__get__
class_name = type.__dict__["__name__"].__get__
_class_module = type.__dict__["__module__"].__get__


def class_module(kind: type) -> str:
    try:
        module = _class_module(kind)
    except AttributeError:
        return ""
    return module if type(module) is str else ""


def in_class(kind: type, name: str) -> tuple[Any, type | None]:
    """A class's attribute as it is stored, and the class that stores it."""
    for base in lineage(kind):
        value = _class_dict(base).get(name, MISSING)
        if value is not MISSING:
            return value, base
    return MISSING, None


def own_attributes(owner: Any) -> dict[str, Any]:
    descriptor = in_class(type(owner), "__dict__")[0]
    if type(descriptor) is GetSetDescriptorType or type(descriptor) is MemberDescriptorType:
        try:
            found = descriptor.__get__(owner)
        except (TypeError, AttributeError):
            return {}  # as for a mixin's descriptor, beside a base in C that has its own dict
        if type(found) is dict:
            return found
    return {}


def attribute(owner: Any, name: str) -> tuple[Any, type | None]:
    """Its value, and the class that it came from, if any. A property is given as it is."""
    if issubclass(type(owner), type):
        return in_class(owner, name)
    value = own_attributes(owner).get(name, MISSING)
    if value is not MISSING:
        return value, None
    value, home = in_class(type(owner), name)
    if type(value) is not MemberDescriptorType:
        return value, home
    try:
        return value.__get__(owner), None
    except (AttributeError, TypeError):
        return MISSING, None


def stored(owner: Any, name: str, default: Any = None) -> Any:
    """Return an attribute as it's stored, or `default`."""
    value = attribute(owner, name)[0]
    return default if value is MISSING else value


def names_of(target: Any) -> tuple[str, str]:
    """Return the module and name of a function, a method, a class or any other callable."""
    kind = type(target)
    if kind is MethodType:
        return names_of(target.__func__)
    if kind is FunctionType or kind is BuiltinFunctionType:
        return target.__module__ or "", target.__name__
    if issubclass(kind, type):
        return class_module(target), class_name(target)
    name = stored(target, "__name__")
    if type(name) is GetSetDescriptorType:
        name = name.__get__(target)  # as for a coroutine, or a function that Cython compiled
    return class_module(kind), name if type(name) is str else class_name(kind)
