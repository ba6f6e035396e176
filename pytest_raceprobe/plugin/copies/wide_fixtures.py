"""Remembers what each wider fixture has made besides its value: its threads and its folders."""

import contextlib
import itertools
import logging
import os
import stat
import threading
import weakref
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from typing import Any

import pytest

from pytest_raceprobe.system import unpatched
from pytest_raceprobe.system.attributes import stored
from pytest_raceprobe.system.patches import Patches

_KEY = pytest.StashKey["WideFixtures"]()
_MOST_ENTRIES = 2000


def install(config: pytest.Config) -> None:
    fixtures = config.stash[_KEY] = WideFixtures()
    config.pluginmanager.register(fixtures, "raceprobe-wide-fixtures")


def of(config: pytest.Config) -> "WideFixtures":
    return config.stash[_KEY]


class WideFixtures:
    """The plugin that sees each of them set up."""

    def __init__(self) -> None:
        # With the name of the fixture that started each, or None if it's older than the tests.
        self._threads: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
        self._folders: dict[str, list[str]] = {}
        self._has_begun = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._threads.update(dict.fromkeys(threading.enumerate()))

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        if fixturedef.scope == "function":
            return (yield)
        before, patches = set(threading.enumerate()), Patches()
        folders = self._folders[fixturedef.argname] = []

        def around_mkdir(mkdir: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            mkdir(path, *args, **kwargs)
            folders.append(os.path.realpath(os.fsdecode(path)))

        patches.wrap(os, "mkdir", around_mkdir)
        try:
            return (yield)
        finally:
            patches.undo()
            for thread in set(threading.enumerate()) - before:
                self._threads.setdefault(thread, fixturedef.argname)

    def has_started(self, thread: object, names: Iterable[str]) -> bool:
        """Whether an import or one of these fixtures started that thread."""
        return thread in self._threads and self._threads[thread] in (None, *names)

    def folders(self, name: str, apart_from: str) -> list[str]:
        """List the folders that a fixture has made and those in them, unless they hold that one."""
        own = [
            one for one in self._folders.get(name, ()) if not f"{apart_from}/".startswith(f"{one}/")
        ]
        found = itertools.chain.from_iterable(map(_with_inner_folders, own))
        return list(dict.fromkeys(itertools.islice(found, _MOST_ENTRIES)))


def files_in(folders: Collection[str]) -> set[tuple[str, int, int]]:
    """List the plain files with their sizes and times. A newer folder in these is some test's."""
    entries = itertools.islice(itertools.chain.from_iterable(map(_entries, folders)), _MOST_ENTRIES)
    logs = _log_files() if folders else ()
    return {
        (path, status.st_size, status.st_mtime_ns)
        for path, status in entries
        if stat.S_ISREG(status.st_mode) and path not in logs
    }


def _log_files() -> set[str]:
    """List those that `logging` writes to. No program keeps its state in one."""
    handlers = [reference() for reference in logging._handlerList]  # type: ignore[attr-defined]
    paths = [stored(handler, "baseFilename") for handler in handlers]
    return {os.path.realpath(path) for path in paths if type(path) is str}


def _with_inner_folders(folder: str) -> Iterator[str]:
    yield folder
    for path, status in _entries(folder):
        if stat.S_ISDIR(status.st_mode) and not path.endswith("/__pycache__"):
            yield from _with_inner_folders(path)


def _entries(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    with contextlib.suppress(OSError):
        for name in sorted(unpatched.os.listdir(folder)):
            yield f"{folder}/{name}", unpatched.os.lstat(f"{folder}/{name}")
