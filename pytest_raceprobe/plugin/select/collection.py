"""Keeps every test that was collected, whether or not it's selected, and those that have run."""

from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_raceprobe.plugin.select.junit import Ran
from pytest_raceprobe.plugin.select.sightings import Sighting, sightings

_KEY = pytest.StashKey["Collection"]()


class Collection:
    """A plugin. In a run that only a marker has woken us for, it has missed the deselected."""

    def __init__(self) -> None:
        self._items: dict[pytest.Item, None] = {}
        self.has_run: list[pytest.Item] = []
        self.run_first: tuple[str, ...] = ()  # ids of tests that run only for what they leave
        self.sightings: dict[pytest.Item, Sighting] = {}
        self.may_need_others = False  # some probed test's result may depend on other tests

    @property
    def items(self) -> list[pytest.Item]:
        return list(self._items)

    def has_just_run(self, ids: Sequence[str]) -> bool:
        return [item.nodeid for item in self.has_run] == list(ids)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items[item] = None

    def look_up(self, suites: Sequence[Sequence[Ran]], root: Path) -> None:
        """Find the tests that failed in these suites of a JUnit file."""
        self.sightings = sightings(suites, self.items, root) if suites else {}

    def select(self, session: pytest.Session) -> None:
        """Put the tests that are to run first before the selected ones."""
        self._items |= dict.fromkeys(session.items)
        by_id = {item.nodeid: item for item in reversed(self._items)}
        session.items[:0] = [by_id[nodeid] for nodeid in self.run_first if nodeid in by_id]


def of(config: pytest.Config) -> Collection:
    if _KEY not in config.stash:
        config.stash[_KEY] = Collection()
        config.pluginmanager.register(config.stash[_KEY])
    return config.stash[_KEY]
