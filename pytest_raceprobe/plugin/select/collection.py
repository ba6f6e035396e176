"""Keeps the tests that were collected, those that the user has selected, and those that ran."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_raceprobe.plugin.select.junit import Ran
from pytest_raceprobe.plugin.select.sightings import Sighting, sightings

_KEY = pytest.StashKey["Collection"]()


class Absent(NamedTuple):
    """The ids of tests that were to run first, and can't."""

    deselected: tuple[str, ...] = ()
    gone: tuple[str, ...] = ()


class Collection:
    """A plugin. In a run that only a marker has woken us for, it has missed the deselected."""

    def __init__(self) -> None:
        self._items: dict[pytest.Item, None] = {}
        # What -k, -m, --deselect and other plugins have left. No other test is ever run.
        self.selected: set[pytest.Item] = set()
        self.has_begun: list[pytest.Item] = []
        self.had_no_trial: set[pytest.Item] = set()  # in this process, though they have begun
        self.sightings: dict[pytest.Item, Sighting] = {}
        self.may_need_others = False  # some probed test's result may depend on other tests
        # In a process with an assignment: its test, and the tests that run first only for what they
        # leave. The id of a file among those has it imported, and runs none of its tests.
        self.only: str | None = None
        self.run_first: tuple[str, ...] = ()
        self.vouched_for: frozenset[str] = frozenset()  # selected in the user's session

    @property
    def items(self) -> list[pytest.Item]:
        return list(self._items)

    @property
    def has_run(self) -> list[pytest.Item]:
        return [item for item in self.has_begun if item not in self.had_no_trial]

    def has_just_run(self, ids: Sequence[str]) -> bool:
        return [item.nodeid for item in self.has_run] == list(ids)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items[item] = None

    def look_up(self, suites: Sequence[Sequence[Ran]], root: Path) -> None:
        """Find the tests that failed in these suites of a JUnit file."""
        self.sightings = sightings(suites, self.items, root) if suites else {}

    def select(self, session: pytest.Session) -> None:
        """Note what is selected. For an assignment, run its tests in place of those."""
        self._items |= dict.fromkeys(session.items)
        self.selected.update(session.items)
        if self.only is not None:
            by_id = {item.nodeid: item for item in reversed(self._items)}
            ids = (*self.run_first, self.only) if self.only in by_id else ()
            session.items[:] = [by_id[nodeid] for nodeid in ids if nodeid in by_id]

    def gone(self, ids: Sequence[str], config: pytest.Config) -> list[str]:
        """List those of these tests that no longer exist, as opposed to being left out."""
        collected = {item.nodeid for item in self._items}
        is_narrowed = config.getoption("lf", False) or any("::" in arg for arg in config.args)
        whole_files = set() if is_narrowed else {one.partition("::")[0] for one in collected}
        files = {one: one.partition("::")[0] for one in ids if one not in collected}
        return [
            one
            for one, file in files.items()
            if file in whole_files or not (config.rootpath / file).exists()
        ]

    def absent(self, root: Path) -> Absent:
        collected = {item.nodeid for item in self._items}
        allowed = {*self.vouched_for, *(item.nodeid for item in self.selected)}
        unknown = [one for one in self.run_first if one not in collected]
        return Absent(
            tuple(one for one in self.run_first if one in collected and one not in allowed),
            tuple(one for one in unknown if "::" in one or not (root / one).is_file()),
        )


def of(config: pytest.Config) -> Collection:
    if _KEY not in config.stash:
        config.stash[_KEY] = Collection()
        config.pluginmanager.register(config.stash[_KEY])
    return config.stash[_KEY]
