"""Puts the project's objects back as they were, after a failure of ours in pytest's own process."""

import contextlib

import pytest

from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.earlier import walk
from pytest_raceprobe.plugin.earlier.state import Part


class Undoing:
    """For a test that can't run in copies. It reaches what the search for earlier tests does."""

    def __init__(self, item: pytest.Item) -> None:
        self._item = item
        self._parts: list[Part] = []

    def remember(self) -> None:
        values = internals.wide_values(self._item).items()
        roots = [(name, kept[0], walk.OWN_DEPTH) for name, kept in values if kept]
        roots = [root for root in roots if walk.may_hold_state(root[1])]
        self._parts = list(walk.Walk().parts([*walk.own_roots(), *roots]))

    def undo(self) -> None:
        for part in self._parts:
            with contextlib.suppress(Exception):  # another thread is changing it, or it's frozen
                for change in list(part.changes()):
                    change.undo()
