"""Turns what a statement names into accesses: to variables, attributes, containers and objects."""

from __future__ import annotations

from _weakref import ref
from collections.abc import Callable, Hashable
from sys import getrefcount
from types import FrameType, ModuleType
from typing import Any, NamedTuple, cast

from pytest_raceprobe.agent.accesses import peek
from pytest_raceprobe.agent.accesses.functions import Function
from pytest_raceprobe.agent.accesses.statements import ITERATOR, Path, Touch, Variable
from pytest_raceprobe.agent.session.catalog import Catalog
from pytest_raceprobe.model.trace import Access, Mode, Verb
from pytest_raceprobe.system import attributes
from pytest_raceprobe.system.attributes import MISSING
from pytest_raceprobe.system.unpatched import os

_REMOVERS = frozenset(("__delitem__", "clear", "discard", "pop", "popitem", "popleft", "remove"))
_ADDERS = frozenset(("add", "append", "appendleft", "extend", "extendleft"))
_REORDERERS = frozenset(("insert", "move_to_end", "reverse", "rotate", "sort"))
_MUTATORS = _REMOVERS | _ADDERS | _REORDERERS | {"__setitem__", "setdefault", "update"}
_VERBS = {
    **dict.fromkeys(_REMOVERS, Verb.TAKES_FROM),
    **dict.fromkeys(_ADDERS, Verb.ADDS_TO),
    "__iter__": Verb.ITERATES,
}
# The method that each kind of syntax calls.
_METHODS = {
    "mutate": "__setitem__",
    "delete": "__delitem__",
    "enter": "__enter__",
    "iterate": "__iter__",
}


class Use(NamedTuple):
    """A statement's use of an object whose class an adapter has described."""

    thing: Any
    identity_of: Callable[[Any], Hashable]
    label: str  # as the statement names it
    method: str  # also as syntax calls one, such as `__enter__`. Empty if it's only named
    key: Any = None  # the call's first argument, if that is a constant or a variable
    attribute: str = ""  # that is touched, for a class that is used whole
    stores: bool = False  # to that attribute
    is_temporary: bool = False  # only a variable of a library's function names it

    @property
    def identity(self) -> Hashable:
        return self.identity_of(self.thing)

    @property
    def is_only_named(self) -> bool:
        return not (self.method or self.attribute)

    @property
    def is_change(self) -> bool:
        return self.stores or self.method in _MUTATORS

    def as_container(self) -> Access:
        """Return the access that this use of a list, a dict or a set would be."""
        mode: Mode = "write" if self.method in _MUTATORS else "read"
        # A library's own temporary lists come and go at the same addresses.
        is_weak = self.is_temporary and self.method != "__iter__"
        return Access(self.identity, mode, self.label, _VERBS.get(self.method, Verb.PLAIN), is_weak)


class _Kind(NamedTuple):
    """What the objects of a class are to us."""

    uses: Callable[[Use], list[Access] | None] | None = None
    is_whole: bool = False  # to touch an attribute is to use the object


_OBJECT, _CODE, _PRIVATE = _Kind(), _Kind(), _Kind()
_CONTAINER = _Kind(lambda use: [use.as_container()])
# By the name of a class, or of one of its bases.
_BUILTIN_KINDS = {
    **dict.fromkeys(
        ("list", "dict", "set", "deque", "bytearray", "WeakSet", "_Environ"), _CONTAINER
    ),
    **dict.fromkeys(("function", "builtin_function_or_method", "type", "module"), _CODE),
    **dict.fromkeys(("str", "int", "float", "bytes", "tuple", "NoneType", "_local"), _PRIVATE),
}


def _count_references() -> int:
    """Count the references to an object that one frame holds, and that we have peeked at."""
    holder = [object()]
    value = holder[0]
    return getrefcount(value)


_SOLE_OWNER = _count_references()


class Resources:
    """Knows the objects of one process in one trial."""

    def __init__(self, catalog: Catalog) -> None:
        self._pid, self._described = os.getpid(), catalog.objects
        self._patched = catalog.patched
        self._kinds: dict[int, tuple[_Kind, Callable[[], type | None]]] = {}
        self._births: dict[int, int] = {}
        self._sole_owners: dict[int, tuple[int, Function, object]] = {}  # frame, and its variable

    def identity(self, thing: Any) -> tuple[int, int, int]:
        return self._pid, id(thing), self._births.get(id(thing), 0)

    def patching(self, name: str) -> Access:
        """Uses of a function or class are recorded only once its name is known to be patched."""
        self._patched.add(name)
        return Access((self._pid, "patched", name), "write", name, Verb.PATCHES)

    def _use_of_patched(self, name: str, label: str) -> Access:
        return Access((self._pid, "patched", name), "read", label, Verb.USES)

    def note_birth(self, thing: Any) -> None:
        """A new object may have the address of an old one."""
        self._births[id(thing)] = self._births.get(id(thing), 0) + 1

    def _kind(self, thing: Any) -> _Kind:
        cls = type(thing)
        known = self._kinds.get(id(cls))
        if known is None or known[1]() is not cls:
            kinds = (self._kind_of_base(base) for base in attributes.lineage(cls))
            kind = next((one for one in kinds if one is not None), _OBJECT)
            known = self._kinds[id(cls)] = (kind, ref(cls))
        return known[0]

    def _kind_of_base(self, base: type) -> _Kind | None:
        name = attributes.class_name(base)
        module, uses, is_whole = self._described.get(name, ("", None, False))
        if uses is not None and attributes.class_module(base).lstrip("_").startswith(module):
            return _Kind(uses, is_whole)
        return _BUILTIN_KINDS.get(name)

    def variable(self, frame: FrameType, function: Function, name: str) -> Any:
        if name in function.variables:
            return peek.local(frame, name, *function.variables[name])[0]
        return dict.get(frame.f_globals, name, MISSING)

    def _key(self, frame: FrameType, function: Function, key: object) -> Any:
        if isinstance(key, Variable):
            return self.variable(frame, function, key.name)
        return key[0] if isinstance(key, tuple) else MISSING

    def add(self, found: list[Access], frame: FrameType, function: Function, touch: Touch) -> None:
        """Follow one chain of names as far as it can be followed safely."""
        path, how = touch.path, touch.how
        last = len(path) - 1
        value = self._add_variable(found, frame, function, path, how == "store" and not last)
        method = _METHODS.get(how, "")
        if path[0] == ITERATOR:
            value, path = peek.iterated(value), cast("Path", touch.argument)
            self._add_use(found, value, path, function, method)
            return
        is_local = not function.variables.get(str(path[0]), (0, True))[1]
        if is_local and getrefcount(value) <= _SOLE_OWNER and self._kind(value) is _CONTAINER:
            # Nothing else holds it, so others haven't used it, unless this variable lent it.
            owner = (id(frame), function, path[0])
            if how == "store" and not last:
                self._sole_owners.pop(id(value), None)
            elif self._sole_owners.get(id(value)) != owner:
                self._sole_owners[id(value)] = owner
                self.note_birth(value)
        for index in range(1, last + 1):
            link = path[index]
            if value is MISSING:
                return
            if not isinstance(link, str):
                self._add_use(found, value, path[:index], function, "__getitem__")
                value = peek.item(value, self._key(frame, function, link))
                continue
            if link.startswith("__") and not link.endswith("__"):
                link = f"_{function.name.rpartition('.')[0].rpartition('.')[2].lstrip('_')}{link}"
            kind = self._kind(value)
            if how == "call" and index == last and kind is not _OBJECT and kind is not _CODE:
                method, path = link, path[:-1]
                break
            mode: Mode = "write" if how == "store" and index == last else "read"
            value = self._add_attribute(found, value, link, mode, path[: index + 1], function)
        if how != "store" and value is not MISSING:
            key = self._key(frame, function, touch.argument) if touch.argument else None
            self._add_use(found, value, path, function, method, None if key is MISSING else key)

    def _add_variable(
        self, found: list[Access], frame: FrameType, function: Function, path: Path, stores: bool
    ) -> Any:
        name = str(path[0])
        mode: Mode = "write" if stores else "read"
        if name in function.variables:
            slot, is_cell = function.variables[name]
            value, cell = peek.local(frame, name, slot, is_cell)
            if is_cell:
                resource = (self._pid, cell or function.file, name)
                found.append(Access(resource, mode, name, is_weak=not cell))
            return value
        value = dict.get(frame.f_globals, name, MISSING)
        if name in self._patched:
            found.append(self._use_of_patched(name, name))
        is_builtin = value is MISSING and name in frame.f_builtins
        if stores or not (is_builtin or self._kind(value) is _CODE):
            found.append(Access((self._pid, id(frame.f_globals), name), mode, name))
        return value

    def _add_attribute(
        self, found: list[Access], owner: Any, name: str, mode: Mode, path: Path, function: Function
    ) -> Any:
        kind = self._kind(owner)
        if kind.is_whole:
            self._add_use(found, owner, path[:-1], function, "", None, name, mode == "write")
        if kind.is_whole or kind is _PRIVATE:
            return MISSING
        value, home = attributes.attribute(owner, name)
        is_method = home is not None and attributes.in_class(type(value), "__get__")[1] is not None
        if name in self._patched and (kind is _CODE or is_method):
            found.append(self._use_of_patched(name, _label(path)))
        if is_method or (mode == "read" and self._kind(value) is _CODE):
            return MISSING if is_method else value
        resource: Hashable = (*self.identity(owner), name)
        if issubclass(type(owner), ModuleType):
            resource = (self._pid, id(attributes.own_attributes(owner)), name)
        is_new = mode == "write" and path[0] == "self" and function.name.endswith("__init__")
        found.append(Access(resource, mode, label := _label(path), is_weak=is_new))
        if mode == "read" and home is not None and home is not owner:
            found.append(Access((*self.identity(home), name), mode, label))
        return value

    def _add_use(
        self,
        found: list[Access],
        thing: Any,
        path: Path,
        function: Function,
        method: str,
        key: Any = None,
        attribute: str = "",
        stores: bool = False,
    ) -> None:
        if (uses := self._kind(thing).uses) is not None:
            is_local = len(path) == 1 and not function.variables.get(str(path[0]), (0, True))[1]
            how = (method, key, attribute, stores, is_local and not function.is_own)
            found += uses(Use(thing, self.identity, _label(path), *how)) or ()


def _label(path: Path) -> str:
    return "".join(f".{link}" if isinstance(link, str) else "[…]" for link in path)[1:]
