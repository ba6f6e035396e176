"""--race-changed: the tests that were edited since a git ref, and those that run edited code."""

import functools
import inspect
from collections.abc import Collection, Iterator, Mapping
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.select.changes.checkout import Checkout
from pytest_raceprobe.plugin.select.changes.code_edits import CodeEdits, code_edits
from pytest_raceprobe.plugin.select.changes.definitions import (
    GENERATORS,
    SKIPS,
    STAR,
    edited_names,
)
from pytest_raceprobe.plugin.select.changes.imports import ImportGraph, loaded_file
from pytest_raceprobe.plugin.select.changes.mentions import Mentions
from pytest_raceprobe.system import source

_WHOLE_FILE = "<file>"
# What pytest and unittest apply to every test of a module, and to those outside its classes.
_OF_EVERY_TEST = (
    *(SKIPS, "pytestmark", "__test__"),
    *("setup_module", "teardown_module", "setUpModule", "tearDownModule"),
)
_OF_FUNCTIONS = ("setup_function", "teardown_function")
_MOST_NAMES = 3
# A test's remoteness, to which each call or import on the way adds one.
_EDITED, _RAN_IT, _MENTIONS_IT, _IMPORTS_IT, _MAY_LOAD_IT = 0, 1, 2, 1000, 2000

Place = tuple[Path, str]  # a file, and a qualified name in it
Ran = Mapping[str, Collection[tuple[str, str]]]  # each test's modules and functions, by its id


class Reason(NamedTuple):
    """Why a test is chosen. The least comes first."""

    remoteness: int  # 0 if it was edited itself
    text: str


class Changes:
    """Tells which tests an edit concerns."""

    def __init__(self, ref: str, folder: Path, ran: Ran | None = None) -> None:
        self._checkout = Checkout(ref, folder)
        self.warnings = self._checkout.warnings
        self._ran = {test: set(functions) for test, functions in (ran or {}).items() if functions}
        self._ever_ran = set().union(*self._ran.values())
        self._graph = ImportGraph(self._checkout.python_files)
        self._edited_in = functools.cache(self._compare)
        self._real = functools.cache(lambda file: Path(file).resolve())
        self._data: dict[str, list[Path]] = {}  # the other files, by their names and their folders'
        for path in self._checkout.changed:
            for name in (path.name, path.parent.name) if path.suffix != ".py" else ():
                self._data.setdefault(name, []).append(path)

    def reasons(self, items: Collection[pytest.Item]) -> dict[pytest.Item, Reason]:
        """Return the tests that are concerned, each with why."""
        found = self._traced_reasons(items)
        if (untraced := self._untraced_edit(items)) is None:
            return found
        text = f"may load {self._short(untraced)}, which was edited and which no test names"
        return {item: found.get(item, Reason(_MAY_LOAD_IT, text)) for item in items}

    def _untraced_edit(self, items: Collection[pytest.Item]) -> Path | None:
        """Find an edited file of a package that only a name made at run time could lead to."""
        edited = {
            path
            for path in self._checkout.changed
            if (path.suffix != ".py" or (path in self._code and self._code[path].names))
            and "__pycache__" not in path.parts
            and any(folder / "__init__.py" in self._graph for folder in path.parents)
        }
        for item in items:
            if not edited:
                break
            of_pytest = (*item.config.getini("python_files"), "conftest.py")
            edited = {path for path in edited if not any(map(path.match, of_pytest))}
            edited.discard(self._real(item.path))
            if isinstance(item, pytest.Function):
                places = self._places(item)
                edited -= {*(file for file, _ in places), *self._named_data(places)}
                for imported in set(self._imported(places)):
                    edited = {one for one in edited if one not in self._graph.distances(imported)}
        return min(edited, default=None)

    def _traced_reasons(self, items: Collection[pytest.Item]) -> dict[pytest.Item, Reason]:
        found = {item: reason for item in items if (reason := self._reason(item))}
        importers = [item for item, reason in found.items() if reason.remoteness >= _IMPORTS_IT]
        if not importers:
            return found
        edited = [name for edits in self._code.values() for name in edits.names]
        mentions = Mentions(self._graph.read_so_far.values(), edited)
        for item in importers:
            assert isinstance(item, pytest.Function)
            if nearest := mentions.nearest(self._words(self._places(item))):
                steps, word = nearest
                found[item] = Reason(_MENTIONS_IT + steps, f"{found[item].text}, and uses {word}")
        return found

    def _reason(self, item: pytest.Item) -> Reason | None:
        path = self._real(item.path)
        if not self._checkout.changed:
            return None
        if not isinstance(item, pytest.Function):  # a doctest, or another plugin's kind of test
            return (
                Reason(_EDITED, "its file was edited") if path in self._checkout.changed else None
            )
        places = self._places(item)
        return (
            self._own_edit(places)
            or self._data_edit(places)
            or self._run_edit(item)
            or self._imported_edit(item, places)
        )

    @functools.cached_property
    def leads(self) -> frozenset[tuple[str, int]]:
        """The edited lines, also in an installed copy of their file."""
        leads = set()
        for path, edits in self._code.items():
            copies = filter(None, map(loaded_file, self._graph.names_of(path)))
            files = {path, *(one for one in copies if source.is_installed(str(one)))}
            if self._checkout.changed[path] is not None:  # in a new file, no line stands out
                leads |= {(str(file), line) for file in files for line in edits.lines}
        return frozenset(leads)

    def _places(self, item: pytest.Function) -> list[Place]:
        """Each definition that the test is made of, the test's own first."""
        path = self._real(item.path)
        classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
        places = [(path, ".".join([*classes, item.originalname]))]
        fixtures = [internals.fixtures_in_effect(item, name) for name in item.fixturenames]
        for function in (item.function, *(one for chain in fixtures for one in chain)):
            if code := getattr(inspect.unwrap(function), "__code__", None):
                places.append((self._real(code.co_filename), code.co_qualname))
        for base in item.cls.__mro__ if item.cls else ():
            if file := getattr(inspect.getmodule(base), "__file__", None):
                places.append((self._real(file), base.__qualname__))
        places += [(path, name) for name in _OF_EVERY_TEST + (() if classes else _OF_FUNCTIONS)]
        has_def = places[0][1] in self._graph.definitions(path).defined
        if not has_def and getattr(item.function, "__name__", "") != item.originalname:
            places.append((path, GENERATORS))
        scopes = [path, *(folder / "conftest.py" for folder in path.parents)]
        scopes = [one for one in scopes if one in self._graph]
        if _has_generated_parameters(item):
            places += [(scope, "pytest_generate_tests") for scope in scopes]
        places = [
            (file, name)
            for file, qualname in places
            if file in self._graph
            for name in reversed(list(accumulate(qualname.split("."), "{}.{}".format)))
        ]
        if "request" in item.fixturenames:
            places += self._requested_fixtures(places, scopes)
        return list(dict.fromkeys(places))

    def _strings(self, places: list[Place]) -> Iterator[tuple[Path, str]]:
        for file, name in places:
            definitions = self._graph.definitions(file)
            for reached in definitions.reached_from([name]):
                yield from ((file, text) for text in definitions.strings[reached])

    def _words(self, places: list[Place]) -> Iterator[str]:
        for file, name in places:
            definitions = self._graph.definitions(file)
            for reached in definitions.reached_from([name]):
                yield from definitions.words[reached]

    def _requested_fixtures(self, places: list[Place], scopes: list[Path]) -> list[Place]:
        """Any string that is a fixture's name may be given to `request.getfixturevalue`."""
        found: list[Place] = []
        names = {text for _, text in self._strings(places)}
        while new := [
            (scope, name)
            for scope in scopes
            for name in sorted(names & self._graph.definitions(scope).defined)
            if (scope, name) not in found
        ]:
            found += new
            names = {text for _, text in self._strings(new)}
            names.update(*(self._graph.definitions(file).arguments[name] for file, name in new))
        return found

    def _own_edit(self, places: list[Place]) -> Reason | None:
        for file, name in places:
            edited = self._edited_in(file)
            if _WHOLE_FILE in edited:
                return Reason(_EDITED, f"{self._short(file)} is new")
            if name in edited:
                is_itself = (file, name) == places[0] or name in (GENERATORS, SKIPS)
                what = f"uses {name} of {self._short(file)}, which was edited"
                return Reason(_EDITED, "added or edited" if is_itself else what)
        return None

    def _compare(self, path: Path) -> set[str]:
        if path not in self._checkout.changed:
            return set()
        if (before := self._checkout.earlier_text(path)) is None:
            return {_WHOLE_FILE}
        try:
            return edited_names(before, path.read_bytes())
        except (SyntaxError, ValueError, OSError):
            return {_WHOLE_FILE}

    def _data_edit(self, places: list[Place]) -> Reason | None:
        if (path := next(self._named_data(places), None)) is None:
            return None
        return Reason(_EDITED, f"names {self._short(path)}, which was added or edited")

    def _named_data(self, places: list[Place]) -> Iterator[Path]:
        """Cases may come from a file that the test names, or from a folder beside it."""
        for file, text in self._strings(places) if self._data else ():
            for part in text.split("/"):
                for path in self._data.get(part, ()):
                    if path.name == part or file.parent in path.parent.parents:
                        yield path

    @functools.cached_property
    def _code(self) -> dict[Path, CodeEdits]:
        """The edits to each Python file. An edited test is run by no other."""
        found = {}
        for path in sorted(one for one in self._checkout.changed if one in self._graph):
            try:
                edits = code_edits(self._checkout.earlier_text(path) or b"", path.read_bytes())
            except (SyntaxError, ValueError, OSError, RecursionError):
                edits = CodeEdits(["its text"], set())
            names = [one for one in edits.names if not one.rpartition(".")[2].startswith("test")]
            found[path] = edits._replace(names=names)
        return found

    def _run_edit(self, item: pytest.Item) -> Reason | None:
        ran = self._ran.get(item.nodeid)
        for path, edits in self._code.items() if ran else ():
            module = source.module_name(str(path))
            if names := [name for name in edits.names if (module, name) in (ran or ())]:
                return Reason(_RAN_IT, f"runs {self._listed(path, names)}, as its history shows")
        return None

    def _unrecorded(self, item: pytest.Item, path: Path) -> list[str]:
        """The edited names of which the history can't tell whether this test runs them.

        It has none that is new, or is no function, or runs only once in a process.
        """
        names, module = self._code[path].names, source.module_name(str(path))
        known = self._ever_ran if item.nodeid in self._ran else ()
        return [name for name in names if (module, name) not in known]

    def _imported_edit(self, item: pytest.Item, places: list[Place]) -> Reason | None:
        edited = {path: names for path in self._code if (names := self._unrecorded(item, path))}
        imported = set(self._imported(places)) if edited else ()
        ways = [
            (distances[path], path, first)
            for first, distances in ((one, self._graph.distances(one)) for one in imported)
            for path in edited
            if path in distances
        ]
        if not ways:
            return None
        distance, path, first = min(ways)
        through = f", through {self._short(first)}" if distance else ""
        return Reason(
            _IMPORTS_IT + distance, f"imports {self._listed(path, edited[path])}{through}"
        )

    def _imported(self, places: list[Place]) -> Iterator[Path]:
        """The files whose imports these definitions use. Not all that their own files import."""
        for file, name in places:
            definitions = self._graph.definitions(file)
            for reached in definitions.reached_from([name, STAR]):
                for imported in definitions.imports.get(reached, ()):
                    yield from self._graph.resolve(imported, file)
        for file, text in self._strings(places):
            yield from self._graph.named_by(text, file)

    def _short(self, path: Path) -> Path:
        return path.relative_to(self._checkout.top)

    def _listed(self, path: Path, names: list[str]) -> str:
        more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        return f"{self._short(path)} (edited: {', '.join(names[:_MOST_NAMES])}{more})"


def _has_generated_parameters(item: pytest.Function) -> bool:
    """Whether it has a parameter that no parametrize mark gives."""
    marked = set()
    for mark in item.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs.get("argnames", ())
        marked |= set(names.replace(",", " ").split() if isinstance(names, str) else names)
    return hasattr(item, "callspec") and not marked.issuperset(item.callspec.params)
