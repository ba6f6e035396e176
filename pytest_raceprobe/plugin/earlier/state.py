"""The parts of a process's state that a test may leave changed. Each tells how, and undoes it."""

import contextlib
import operator
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from pytest_raceprobe.agent.adapters.workers import target_name
from pytest_raceprobe.execution import live
from pytest_raceprobe.execution.watchdog import raise_in_thread
from pytest_raceprobe.plugin.worker.watch import Kind
from pytest_raceprobe.processes import by_id
from pytest_raceprobe.processes.carrying import switches
from pytest_raceprobe.processes.own_psutil import psutil
from pytest_raceprobe.system import source
from pytest_raceprobe.system.attributes import MISSING, class_module, stored

PLAIN = (str, bytes, int, float, bool, type(None))
FORK = "(a fork)"  # the name of a child that runs no other program
_BOOKKEEPING = ("__warningregistry__", "__slotnames__")  # Python's own
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD, signal.SIGPIPE, signal.SIGUSR1)


class Change(NamedTuple):
    """One difference from how things were."""

    kind: Kind
    name: str
    mark: object  # differs whenever the thing is changed again
    undo: Callable[[], object]


class Part(Protocol):
    """Remembers how one thing was when it was made."""

    name: str

    def changes(self) -> Iterator[Change]: ...


def _is_same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and type(one) in PLAIN and one == other)


def _are_same(ones: Any, others: Any) -> bool:
    return len(ones) == len(others) and all(map(operator.is_, ones, others))


def keyed(name: str, key: object) -> str:
    """It tells one leftover from another, so it has the whole key. `wording` decides what shows."""
    return f"{name}[{key!r}]" if type(key) in PLAIN else f"{name}[...]"


class Entries:
    """A dict, by its keys."""

    def __init__(self, name: str, mapping: Any) -> None:
        self.name, self._mapping = name, mapping
        self.before = self._read()

    def _read(self) -> dict[Any, Any]:
        return dict.copy(self._mapping)

    def changes(self) -> Iterator[Change]:
        now, before = self._read(), self.before
        if _are_same(now.values(), before.values()) and _are_same(now, before):
            return
        for key in before | now:
            old, new = before.get(key, MISSING), now.get(key, MISSING)
            is_noise = type(key) is str and key in _BOOKKEEPING
            if not (is_noise or _is_same(old, new)) and (said := self._describe(key, old, new)):
                mark = new if type(new) in PLAIN else id(new)
                yield Change(*said, mark, partial(self._put, key, old))

    def _describe(self, key: Any, old: Any, new: Any) -> tuple[Kind, str] | None:
        return "global", keyed(self.name, key)

    def _put(self, key: Any, value: Any) -> None:
        if value is MISSING:
            del self._mapping[key]
        else:
            self._mapping[key] = value


class Attributes(Entries):
    """Those of a module, a class or an instance."""

    def __init__(self, name: str, attributes: Mapping[str, Any], owner: object) -> None:
        self._owner = owner
        super().__init__(name, attributes)

    def _read(self) -> dict[Any, Any]:
        copy: dict[Any, Any] = self._mapping.copy()
        return copy

    def _describe(self, key: Any, old: Any, new: Any) -> tuple[Kind, str] | None:
        if old is MISSING and type(new) is ModuleType:
            return None  # a package's, as its module is imported
        is_patch = class_module(type(new)) == "unittest.mock" or (callable(old) and callable(new))
        return "patch" if is_patch else "global", f"{self.name}.{key}"

    def _put(self, key: Any, value: Any) -> None:
        if type(self._mapping) is dict:
            super()._put(key, value)
        elif value is MISSING:
            delattr(self._owner, key)
        else:
            setattr(self._owner, key, value)


class Environment(Entries):
    """The variables of the environment."""

    def __init__(self) -> None:
        # As it's stored, since decoding it after every test would cost more than a quick test.
        super().__init__("os.environ", stored(os.environb, "_data"))

    def _describe(self, key: Any, old: Any, new: Any) -> tuple[Kind, str] | None:
        return None if key == b"PYTEST_CURRENT_TEST" else ("variable", os.fsdecode(key))

    def _put(self, key: Any, value: Any) -> None:
        os.environb.pop(key, None)
        os.environb.update({} if value is MISSING else {key: value})


class Modules(Entries):
    """`sys.modules`. A library's being imported is too common to be worth a mention."""

    def __init__(self) -> None:
        super().__init__("sys.modules", sys.modules)

    def _describe(self, key: Any, old: Any, new: Any) -> tuple[Kind, str] | None:
        if old is MISSING and is_own_module(new):
            return "import", key
        is_stand_in = old is not MISSING or class_module(type(new)) == "unittest.mock"
        return ("patch", keyed(self.name, key)) if is_stand_in else None


def is_own_module(module: object) -> bool:
    file = stored(module, "__file__") if issubclass(type(module), ModuleType) else None
    return type(file) is str and source.classify(file, (), ()) == source.OWN


class Members:
    """A list, a set or a deque, as a whole."""

    def __init__(self, name: str, members: Any, base: Any) -> None:
        self.name, self._members, self._base = name, members, base
        self.before = self._read()

    def _read(self) -> list[Any]:
        return list(self._base.__iter__(self._members))

    def changes(self) -> Iterator[Change]:
        now = self._read()
        if not _are_same(now, self.before):
            yield Change("global", self.name, tuple(map(id, now)), self._undo)

    def _undo(self) -> None:
        self._members.clear()
        (self._members.update if self._base is set else self._members.extend)(self.before)


class Value:
    """Something that a function reads, and another sets."""

    def __init__(
        self, kind: Kind, name: str, read: Callable[[], Any], put: Callable[[Any], object]
    ) -> None:
        self._kind, self.name, self._read, self._put = kind, name, read, put
        self._before = read()

    def changes(self) -> Iterator[Change]:
        if (now := self._read()) != self._before:
            yield Change(self._kind, self.name, now, partial(self._put, self._before))


class Running:
    """The threads and child processes."""

    name = "threads and children"

    def __init__(self) -> None:
        self._threads, self._children = set(threading.enumerate()), set(_children())

    def changes(self) -> Iterator[Change]:
        for thread in threading.enumerate():
            is_new = thread not in self._threads and not thread.name.startswith("Dummy-")
            if is_new and thread.ident and live.may_serve_the_test(thread):
                undo = partial(raise_in_thread, thread.ident, SystemExit)
                yield Change("thread", target_name(thread)[0], thread.ident, undo)
        for child in _children():
            if child not in self._children and not by_id.is_helper(child):
                with contextlib.suppress(psutil.Error):
                    is_fork = child.cmdline() == psutil.Process().cmdline()
                    name = FORK if is_fork else child.name()
                    yield Change("child", name, child.pid, partial(by_id.kill, [child]))


def _children() -> list[psutil.Process]:
    try:
        if hasattr(os, "waitid"):  # macOS lacks it before Python 3.13
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return []  # and that was far quicker to learn
    return list(filter(by_id.is_running, psutil.Process().children()))


def of_the_process() -> Iterator[Part]:
    """Yield the parts that aren't found by walking from a module."""
    yield from (Environment(), Modules(), Running(), Members("sys.path", sys.path, list))
    yield Value("folder", "the working folder", _working_folder, os.chdir)
    yield Value("group", "the default process group", _has_group, _destroy_group)
    for number in _SIGNALS:
        read, put = partial(signal.getsignal, number), partial(signal.signal, number)
        yield Value("setting", f"the handler of {number.name}", read, put)
    for name in switches.read_all():
        yield Value("setting", name, partial(switches.read, name), partial(switches.write, name))


def _working_folder() -> str | None:
    with contextlib.suppress(FileNotFoundError):
        return os.getcwd()
    return None


def _has_group() -> bool:
    is_initialized = stored(sys.modules.get("torch.distributed"), "is_initialized")
    return bool(is_initialized and is_initialized())


def _destroy_group(had_one: bool) -> None:
    if not had_one:
        sys.modules["torch.distributed"].destroy_process_group()
