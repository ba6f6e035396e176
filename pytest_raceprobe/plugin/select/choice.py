"""Narrows a run to the tests that --race-from and --race-changed name."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import pytest

from pytest_raceprobe.config.settings import RunSettings
from pytest_raceprobe.plugin.select import junit
from pytest_raceprobe.plugin.select.changed import Changes, Reason
from pytest_raceprobe.plugin.select.claims import function_of
from pytest_raceprobe.plugin.select.run_inputs import RunInputs
from pytest_raceprobe.report import words

_MOST_LISTED = 20
# Under a budget, so many of a function's parameters come before the next function has its turn.
_FIRST_PARAMETERS = 2


class Choice:
    """The union of what the two options select, and the lines that tell the user of it."""

    def __init__(self, config: pytest.Config, run: RunSettings, inputs: RunInputs) -> None:
        self._config, self._run, self._cases = config, run, inputs.cases
        self._changes = Changes(run.changed, config.rootpath, inputs.ran) if run.changed else None
        self.lines: list[str] = []
        self.has_unmatched_failures = False
        self._chosen: set[pytest.Item] = set()
        # Those that only run edited code, with their remoteness. A budget may leave some out.
        self.optional: dict[pytest.Item, int] = {}

    @property
    def leads(self) -> Collection[tuple[str, int]]:
        return self._changes.leads if self._changes else ()

    def advice(self, items: Collection[pytest.Item]) -> str:
        """What to say before the first trial, since the other lines come only after the last."""
        many = sum(item in self.optional for item in items)
        if self._run.budget is not None or many <= _MOST_LISTED:
            return ""
        return (
            f"--race-changed chose {many} tests for edited code, and each gets all its trials. "
            "With --race-budget=TIME, the time goes to the likeliest"
        )

    def choose(self, items: list[pytest.Item]) -> None:
        """Choose among all the items, and put the likeliest to be affected first."""
        chosen: set[pytest.Item] = set()
        total = words.count(len(items), "test")
        if self._run.junit:
            chosen, unmatched = junit.match(self._cases, items, self._config.rootpath)
            self.lines.append(f"--race-from: {len(chosen)} of {total} failed, erred or were rerun")
            self.has_unmatched_failures = bool(unmatched)
            if unmatched:
                self.lines.append(f"--race-from: no test matches {len(unmatched)} of the entries:")
                self.lines += self._list(list(map(str, unmatched)))
        remoteness = dict.fromkeys(chosen, 0)
        if (changes := self._changes) is not None:
            reasons = changes.reasons(items)
            self.lines += [f"--race-changed: {words.one_line(one)}" for one in changes.warnings]
            self._tell_reasons(reasons, total)
            remoteness = {item: reason.remoteness for item, reason in reasons.items()} | remoteness
        self.optional = {
            item: steps
            for item, steps in remoteness.items()
            if steps and not item.get_closest_marker("raceprobe")
        }
        self._chosen = set(remoteness)
        kept = [item for item in items if item in remoteness]
        surplus = _later_parameters([one for one in kept if one in self.optional])
        kept.sort(key=lambda item: (remoteness[item], bool(self._run.budget) and item in surplus))
        in_order = iter(kept)
        items[:] = [next(in_order) if item in remoteness else item for item in items]

    def narrow(self, items: list[pytest.Item]) -> None:
        """Keep only the chosen items."""
        ids = {item.nodeid for item in self._chosen}
        self._config.hook.pytest_deselected(items=[one for one in items if one.nodeid not in ids])
        items[:] = [item for item in items if item.nodeid in ids]

    def _tell_reasons(self, reasons: dict[pytest.Item, Reason], total: str) -> None:
        ordered = sorted(reasons.items(), key=lambda pair: pair[1].remoteness)
        edited = [f"{item.nodeid}: {why.text}" for item, why in ordered if not why.remoteness]
        others = [f"{item.nodeid}: {why.text}" for item, why in ordered if why.remoteness]
        since = f"added or edited since {self._run.changed}"
        self.lines += [f"--race-changed: {len(edited)} of {total} {since}", *self._list(edited)]
        if others:
            heading = f"--race-changed: {words.count(len(others), 'test')} chosen for edited code"
            self.lines += [heading, *self._list(others)]

    def _list(self, texts: Sequence[str]) -> list[str]:
        most = len(texts) if self._config.getoption("verbose", 0) > 0 else _MOST_LISTED
        lines = [f"  {words.one_line(text)}" for text in texts[:most]]
        if len(texts) > most:
            lines.append(f"  and {len(texts) - most} more, which -v lists")
        return lines


def _later_parameters(items: Sequence[pytest.Item]) -> set[pytest.Item]:
    by_function = defaultdict(list)
    for item in items:
        by_function[function_of(item)].append(item)
    return {item for siblings in by_function.values() for item in siblings[_FIRST_PARAMETERS:]}
