"""Sees what the earlier tests leave behind, in the process that runs them before the probed one."""

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from types import FrameType
from typing import Any

import pytest

from pytest_raceprobe.plugin.earlier import state, walk
from pytest_raceprobe.plugin.earlier.state import Change, Part
from pytest_raceprobe.plugin.worker.assignment import Assignment
from pytest_raceprobe.plugin.worker.watch import Left, Leftover, Place
from pytest_raceprobe.system import source

# So many parts can be looked at after every test of a suite, at little cost.
_MOST_AFTER_EACH, _MOST_OF_A_FIXTURE = 2000, 200
_MOST_TRACED_LINES = 200_000


class Watcher:
    """A plugin that does what an assignment's `watch` asks."""

    def __init__(self, assignment: Assignment) -> None:
        assert assignment.watch is not None
        self._assignment, self._watch = assignment, assignment.watch
        self._walk = walk.Walk()
        self._parts: list[Part] = []
        self._traced: list[Part] = []
        self._marks: dict[str, object] = {}
        self._untidy: dict[str, list[str]] = {}
        self._places: dict[str, tuple[str, Place, Place | None]] = {}
        self._running = ""  # an earlier test's id
        self._new_files: dict[str, str] = {}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if not self._parts:
            self._begin()
        if item.nodeid == self._assignment.nodeid:
            self._end()
            return (yield)
        self._running = item.nodeid
        with self._tracing(item) if self._watch.trace else contextlib.nullcontext():
            result = yield
        if self._watch.scope == "tests" and (names := self._changed(self._parts)):
            self._untidy[item.nodeid] = names
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        value = yield
        if fixturedef.scope != "function" and walk.may_hold_state(value):
            root = (f"the fixture {fixturedef.argname}", value, walk.OWN_DEPTH)
            parts = list(itertools.islice(self._walk.parts([root]), _MOST_OF_A_FIXTURE))
            self._parts += parts
            self._traced += [part for part in parts if part.name in self._watch.trace]
        return value

    def _begin(self) -> None:
        own = self._walk.parts(walk.own_roots())
        most = _MOST_AFTER_EACH if self._watch.scope == "tests" else None
        self._parts = [*state.of_the_process(), *itertools.islice(own, most)]
        if self._watch.scope == "tests":
            sys.addaudithook(self._note_new_file)
        if self._watch.scope == "libraries":
            self._parts += self._walk.parts(walk.library_roots())
        self._traced = [part for part in self._parts if part.name in self._watch.trace]

    def _note_new_file(self, event: str, args: tuple[Any, ...]) -> None:
        if self._running and (event == "os.mkdir" or (event == "open" and args[2] & os.O_CREAT)):
            with contextlib.suppress(Exception):  # it may be a descriptor, or os.path a mock
                path = os.path.abspath(os.fsdecode(args[0]))
                is_ours = path.startswith(self._assignment.folder) or "__pycache__" in path
                if not (is_ours or os.path.lexists(path)):
                    self._new_files[path] = self._running

    def _changed(self, parts: Iterable[Part]) -> list[str]:
        """Name what has changed since the last call, and isn't back as it was at first."""
        earlier, self._marks = self._marks, {one.name: one.mark for _, one in _changes(parts)}
        return [name for name, mark in self._marks.items() if earlier.get(name, self) != mark]

    def _end(self) -> None:
        self._running = ""
        files = {path: test for path, test in self._new_files.items() if os.path.lexists(path)}
        leftovers: dict[str, Leftover] = {}
        for part, change in list(_changes(self._parts if self._watch.scope != "tests" else ())):
            places = self._places.get(change.name, ())
            leftovers[change.name] = Leftover(change.kind, change.name, part.name, *places)
            if change.name in self._watch.undo:
                with contextlib.suppress(Exception):  # it may run the program's own code
                    change.undo()
        self._assignment.tell_left(Left(self._untidy, tuple(leftovers.values()), files))

    @contextlib.contextmanager
    def _tracing(self, item: pytest.Item) -> Iterator[None]:
        """Note the line of the project's own that was the last to change each thing."""
        lines = itertools.count()
        running: tuple[str, Place, Place | None] | None = None

        def look(frame: FrameType, event: str, _: object) -> Callable[..., Any] | None:
            nonlocal running
            if not _is_own(frame) or next(lines) > _MOST_TRACED_LINES:
                return None
            for name in self._changed(self._traced):
                self._places |= {name: running} if running else {}
            own = list(filter(_is_own, _stack(frame.f_back if event == "return" else frame)))
            in_test = [one for one in own if one.f_code.co_filename == str(item.path)]
            via = _place(in_test[0]) if in_test and in_test[0] is not own[0] else None
            running = (item.nodeid, _place(own[0]), via) if own else None
            return look

        earlier = sys.gettrace()
        sys.settrace(look)
        try:
            yield
        finally:
            sys.settrace(earlier)


def _changes(parts: Iterable[Part]) -> Iterator[tuple[Part, Change]]:
    for part in parts:
        try:
            changes = list(part.changes())
        except Exception:
            continue  # a thread may be changing it, or a mock reading it
        for change in changes:
            yield part, change


def _is_own(frame: FrameType) -> bool:
    return source.classify(frame.f_code.co_filename, (), ()) == source.OWN


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _place(frame: FrameType) -> Place:
    return source.real_file(frame.f_code.co_filename), frame.f_lineno or 0, frame.f_code.co_name
