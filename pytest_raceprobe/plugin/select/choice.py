"""Narrows a run to the tests that --race-from and --race-changed name."""

from collections.abc import Sequence

import pytest

from pytest_raceprobe.config.settings import RunSettings
from pytest_raceprobe.plugin.select import junit
from pytest_raceprobe.plugin.select.changed import Changes
from pytest_raceprobe.report import words

_MOST_LISTED = 20


class Choice:
    """The union of what the two options select, and the lines that tell the user of it."""

    def __init__(
        self, config: pytest.Config, run: RunSettings, cases: Sequence[junit.Case]
    ) -> None:
        self._config, self._run, self._cases = config, run, cases
        self._changes = Changes(run.changed, config.rootpath) if run.changed else None
        self.lines: list[str] = []

    def narrow(self, items: list[pytest.Item]) -> None:
        chosen: set[pytest.Item] = set()
        total = words.count(len(items), "test")
        if self._run.junit:
            chosen, unmatched = junit.match(self._cases, items, self._config.rootpath)
            self.lines.append(f"--race-from: {len(chosen)} of {total} failed, erred or were rerun")
            self.lines += self._list(unmatched)
        if self._changes is not None:
            edited = set(filter(self._changes.touch, items))
            since = f"added or edited since {self._run.changed}"
            self.lines.append(f"--race-changed: {len(edited)} of {total} {since}")
            chosen |= edited
        self._config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
        items[:] = [item for item in items if item in chosen]

    def _list(self, unmatched: Sequence[junit.Case]) -> list[str]:
        if not unmatched:
            return []
        most = len(unmatched) if self._config.getoption("verbose", 0) > 0 else _MOST_LISTED
        lines = [f"--race-from: no test matches {len(unmatched)} of the entries:"]
        lines += [f"  {words.one_line(str(case))}" for case in unmatched[:most]]
        if len(unmatched) > most:
            lines.append(f"  and {len(unmatched) - most} more, which -v lists")
        return lines
