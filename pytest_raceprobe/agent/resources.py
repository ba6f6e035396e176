"""Turns what a statement names into accesses: to attributes, containers, locks and files."""

from __future__ import annotations

import time
from _weakref import ref
from collections.abc import Callable, Hashable
from sys import getrefcount
from types import FrameType, ModuleType
from typing import Any, cast

from pytest_raceprobe.agent import attributes, peek
from pytest_raceprobe.agent.attributes import MISSING
from pytest_raceprobe.agent.functions import Function
from pytest_raceprobe.agent.statements import ITERATOR, Path, Touch, Variable
from pytest_raceprobe.agent.unpatched import os
from pytest_raceprobe.model.trace import ITERATES, Access, Mode

_REMOVERS = frozenset(("delete", "clear", "discard", "pop", "popitem", "popleft", "remove"))
_ADDERS = frozenset(("add", "append", "appendleft", "extend", "extendleft"))
_REORDERERS = frozenset(("insert", "move_to_end", "reverse", "rotate", "sort"))
_MUTATORS = _REMOVERS | _ADDERS | _REORDERERS | {"mutate", "setdefault", "update"}
_VERBS = {
    **dict.fromkeys(_REMOVERS, "takes from"),
    **dict.fromkeys(_ADDERS, "adds to"),
    "iterate": ITERATES,
}
_STORE_WRITERS = frozenset(("set", "add", "append", "compare_set", "delete_key", "multi_set"))
# asyncio's futures and tasks are written in C, so their methods have no lines to trace.
_FUTURE_USES: dict[str, tuple[Mode, str]] = {
    "cancel": ("write", "cancels"),
    **dict.fromkeys(("set_result", "set_exception"), ("write", "completes")),
    **dict.fromkeys(("done", "cancelled", "result", "exception"), ("read", "looks at")),
}
_CLOCKS = frozenset(
    id(getattr(time, name + unit))
    for name in ("time", "monotonic", "perf_counter")
    for unit in ("", "_ns")
)
# What an object is to us, by the name of its class or of one of its bases.
_KINDS = {
    **dict.fromkeys(("list", "dict", "set", "deque", "bytearray"), "container"),
    **dict.fromkeys(("WeakSet", "_Environ"), "container"),
    **dict.fromkeys(("Tensor", "ndarray"), "tensor"),
    **dict.fromkeys(("lock", "RLock", "_RLock", "Condition", "SemLock", "BaseFileLock"), "lock"),
    **dict.fromkeys(("TextIOWrapper", "BufferedWriter", "BufferedRandom", "FileIO"), "file"),
    **dict.fromkeys(("_CData", "SynchronizedBase", "mmap", "SharedMemory"), "shared memory"),
    "BaseProxy": "shared memory",  # of a multiprocessing manager
    **dict.fromkeys(("function", "builtin_function_or_method", "type", "module"), "code"),
    **dict.fromkeys(("str", "int", "float", "bytes", "tuple", "NoneType", "_local"), "private"),
    "SimpleQueue": "queue",
    "Store": "store",
    "Future": "future",
}


def _count_references() -> int:
    """Of an object that one frame holds, and that we have peeked at."""
    holder = [object()]
    value = holder[0]
    return getrefcount(value)


_SOLE_OWNER = _count_references()


def path_accesses(given: Any, mode: Mode, verb: str = "") -> list[Access]:
    """A path also depends on its folder, and a change to it shows in that folder's listing."""
    if type(given) is not str and not attributes.class_module(type(given)).startswith("pathlib"):
        return []
    path = os.fspath(given)
    try:
        path = (path if path.startswith("/") else f"{os.getcwd()}/{path}").rstrip("/")
    except OSError:
        return []
    if path.startswith(("/proc/", "/sys/", "/dev/null")):
        return []
    folder, _, name = path.rpartition("/")
    if verb == "lists":
        return [Access(("listing", path), "write", name, verb, False, True)]
    folder_name = folder.rpartition("/")[2]
    found = [
        Access(("path", path), mode, name, verb, False, True),
        Access(("path", folder), "read", folder_name, "uses", True, True),
    ]
    if mode == "write":
        found.append(Access(("listing", folder), "read", folder_name, "changes", False, True))
    return found


class Resources:
    """Knows the objects of one process in one trial."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._kinds: dict[int, tuple[str, Callable[[], type | None]]] = {}
        self._births: dict[int, int] = {}
        self._lent: dict[int, Access] = {}

    def identity(self, thing: Any) -> tuple[int, int, int]:
        return self._pid, id(thing), self._births.get(id(thing), 0)

    def note_birth(self, thing: Any) -> None:
        """A new object may have the address of an old one."""
        self._births[id(thing)] = self._births.get(id(thing), 0) + 1

    def lend(self, tensor: Any, to: Access) -> None:
        """From now on, a use of `tensor` is also a use of the operation that was given it."""
        self._lent[id(tensor)] = to

    def kind(self, thing: Any) -> str:
        cls = type(thing)
        known = self._kinds.get(id(cls))
        if known is None or known[1]() is not cls:
            kinds = (_KINDS.get(attributes.class_name(base)) for base in attributes.lineage(cls))
            kind, module = next(filter(None, kinds), "object"), attributes.class_module(cls)
            is_native = module in ("_io", "_queue") or module[:5] == "torch"
            if kind in ("file", "queue", "store") and not is_native:
                kind = "object"
            if kind == "future" and not module.lstrip("_").startswith("asyncio"):
                kind = "object"
            known = self._kinds[id(cls)] = (kind, ref(cls))
        return known[0]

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
        if path[0] == ITERATOR:
            value, path = peek.iterated(value), cast("Path", touch.argument)
            self._add_use(found, value, path, how, function)
            return
        is_local = not function.variables.get(str(path[0]), (0, True))[1]
        if is_local and getrefcount(value) <= _SOLE_OWNER and self.kind(value) == "container":
            self.note_birth(value)  # nothing else holds it, so it's nothing that others have used
        method = ""
        for index in range(1, last + 1):
            link = path[index]
            if value is MISSING:
                return
            if not isinstance(link, str):
                self._add_use(found, value, path[:index], "", function)
                value = peek.item(value, self._key(frame, function, link))
                continue
            if link.startswith("__") and not link.endswith("__"):
                link = f"_{function.name.rpartition('.')[0].rpartition('.')[2].lstrip('_')}{link}"
            if how == "call" and index == last and self.kind(value) not in ("object", "code"):
                method, path = link, path[:-1]
                break
            mode: Mode = "write" if how == "store" and index == last else "read"
            value = self._add_attribute(found, value, link, mode, path[: index + 1], function)
        if how == "call" and id(value) in _CLOCKS:
            found.append(Access("", "clock"))
        elif self.kind(value) == "store" and method:
            key = self._key(frame, function, touch.argument)
            label = f"store key {key!r}" if type(key) is str else "the store"
            mode = "write" if method in _STORE_WRITERS else "read"
            found.append(Access(label, mode, label, "", False, True))
        elif how != "store" and value is not MISSING:
            self._add_use(found, value, path, method or how, function)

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
                found.append(Access(resource, mode, name, "", not cell))
            return value
        value = dict.get(frame.f_globals, name, MISSING)
        is_builtin = value is MISSING and name in frame.f_builtins
        if stores or not (is_builtin or self.kind(value) == "code"):
            found.append(Access((self._pid, id(frame.f_globals), name), mode, name))
        return value

    def _add_attribute(
        self, found: list[Access], owner: Any, name: str, mode: Mode, path: Path, function: Function
    ) -> Any:
        kind = self.kind(owner)
        if kind == "private":
            return MISSING
        label = _label(path)
        if kind == "shared memory":
            found.append(_shared(owner, name, mode, label))
            return MISSING
        if kind == "tensor":
            self._add_use(found, owner, path[:-1], "", function)
            return MISSING
        value, home = attributes.attribute(owner, name)
        is_method = home is not None and attributes.in_class(type(value), "__get__")[1] is not None
        if is_method or (mode == "read" and self.kind(value) == "code"):
            return MISSING if is_method else value
        resource: Hashable = (*self.identity(owner), name)
        if issubclass(type(owner), ModuleType):
            resource = (self._pid, id(attributes.own_attributes(owner)), name)
        is_new = mode == "write" and path[0] == "self" and function.name.endswith("__init__")
        found.append(Access(resource, mode, label, "", is_new))
        if mode == "read" and home is not None and home is not owner:
            found.append(Access((*self.identity(home), name), mode, label))
        return value

    def _add_use(
        self, found: list[Access], thing: Any, path: Path, use: str, function: Function
    ) -> None:
        """`use` is the method that is called, or how else it is touched."""
        kind = self.kind(thing)
        if kind in ("container", "tensor"):
            in_place = kind == "tensor" and use.endswith("_") and not use.endswith("__")
            mode: Mode = "write" if use in _MUTATORS or in_place else "read"
            # A library's own temporary lists come and go at the same addresses.
            is_local = len(path) == 1 and not function.variables.get(str(path[0]), (0, True))[1]
            is_weak = is_local and not function.is_own and use != "iterate"
            verb = _VERBS.get(use, "")
            found.append(Access(self.identity(thing), mode, _label(path), verb, is_weak))
            if id(thing) in self._lent:
                found.append(self._lent[id(thing)]._replace(mode=mode, label=_label(path), verb=""))
        elif kind == "shared memory" and use not in ("load", "enter", "get_lock"):
            mode = "write" if use in _MUTATORS or use == "set" else "read"
            found.append(_shared(thing, "[…]", mode, _label(path)))
        elif kind == "lock" and use in ("enter", "acquire", "release"):
            inner = attributes.attribute(thing, "_lock")[0]  # a Condition's
            lock = self.identity(inner if self.kind(inner) == "lock" else thing)
            found.append(Access(lock, "lock", _label(path), use))
        elif kind == "queue" and use.startswith(("put", "get")):
            queue = self.identity(thing)
            found.append(Access(queue, "write", _label(path), "uses", True))
            found.append(Access(queue, "send" if use.startswith("put") else "receive"))
        elif kind == "future" and use in _FUTURE_USES:
            mode, verb = _FUTURE_USES[use]
            found.append(Access(self.identity(thing), mode, _label(path), verb))
        elif kind == "file" and use.startswith(("write", "flush", "close", "truncate")):
            try:
                found += path_accesses(thing.name, "write")
            except (AttributeError, ValueError):
                return  # it wraps no file, or is detached


def _shared(thing: Any, part: str, mode: Mode, label: str) -> Access:
    """Only a manager's objects have a name that all processes know. The others count as one."""
    name = attributes.own_attributes(thing).get("_id")
    return Access(("shared", name if type(name) is str else "", part), mode, label, "", False, True)


def _label(path: Path) -> str:
    return "".join(f".{link}" if isinstance(link, str) else "[…]" for link in path)[1:]
