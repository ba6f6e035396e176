"""Watches what fixtures and tests set in pytest's process, so that their ranks can set it too."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

import pytest

from pytest_raceprobe.agent.adapters import generators
from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.in_ranks.patches import PatchWatch
from pytest_raceprobe.plugin.in_ranks.seeds import SeedWatch
from pytest_raceprobe.plugin.select.claims import function_of
from pytest_raceprobe.ranks.carried import Baseline, Carried

_MOST_NAMED = 5


class Watching:
    """For a run in which some tests have ranks."""

    def __init__(self, tests: Collection[pytest.Item]) -> None:
        self._baseline = Baseline.take()
        self._fixture_names = {name for test in tests for name in getattr(test, "fixturenames", ())}
        self._seeded_by: dict[Any, dict[str, Any]] = {}  # the states that each fixture has left
        self._patched_by: dict[Any, list[str]] = {}  # for wider fixtures
        self._seeds_of_body: SeedWatch | None = None
        self._patches: PatchWatch | None = None
        self._watched_functions: set[object] = set()
        self._named: set[str] = set()

    def begin_test(self, item: pytest.Item) -> None:
        """Look for patches once for each function, since that takes some milliseconds."""
        self._patches = None if function_of(item) in self._watched_functions else PatchWatch()

    def end_test(self) -> None:
        self._patches = None

    @contextlib.contextmanager
    def fixture(self, definition: Any, *, is_for_ranks: bool) -> Iterator[None]:
        __tracebackhide__ = True
        is_wide = definition.scope != "function"
        if not (is_for_ranks or (is_wide and definition.argname in self._fixture_names)):
            yield
            return
        patches = PatchWatch() if is_wide else None
        with contextlib.closing(SeedWatch()) as seeds:
            yield
            seeded = seeds.seeded
        self._seeded_by[definition] = _states(seeded)
        self._patched_by[definition] = patches.changed() if patches else []

    @contextlib.contextmanager
    def body(self) -> Iterator[None]:
        __tracebackhide__ = True
        with contextlib.closing(SeedWatch()) as self._seeds_of_body:
            try:
                yield
            finally:
                self._seeds_of_body = None

    def carried(self, item: pytest.Item, *, has_trial_seed: bool) -> Carried:
        """A trial's seed has replaced that of a wider fixture, which is then put back."""
        seeded = self._seeds_of_body.seeded if self._seeds_of_body else set()
        kept: dict[str, Any] = {}
        for definition in internals.fixtures_up(item):
            states = self._seeded_by.get(definition, {})
            if has_trial_seed and definition.scope != "function":
                kept |= states
            else:
                seeded |= states.keys()
        return Carried.take(self._baseline, kept | _states(seeded))

    def name_patches(
        self, item: pytest.Item, record: Callable[[warnings.WarningMessage], None]
    ) -> None:
        """Warn of each, once in the run. That is never an error, since the test may be right."""
        patches, self._patches = self._patches, None
        self._watched_functions.add(function_of(item))
        names = set(patches.changed() if patches else ())
        for definition in internals.fixtures_up(item):
            names.update(self._patched_by.get(definition, ()))
        if not (new := sorted(names - self._named)):
            return
        self._named.update(new)
        more = f" and {len(new) - _MOST_NAMED} more" if len(new) > _MOST_NAMED else ""
        warning = pytest.PytestWarning(
            f"the ranks don't see the change to {', '.join(new[:_MOST_NAMED])}{more}, which was "
            "made in pytest's own process. Make it in each rank: in the test's body, in a fixture "
            'that asks for `rank`, or in the marker\'s initializer. Or use start_method="fork"'
        )
        place = str(item.path), (item.location[1] or 0) + 1
        with warnings.catch_warnings(record=True) as shown:
            try:
                warnings.warn_explicit(warning, type(warning), *place)
            except pytest.PytestWarning:
                shown.append(warnings.WarningMessage(warning, type(warning), *place))
        for message in shown:
            record(message)


def _states(modules: Collection[str]) -> dict[str, Any]:
    saved = generators.save() if modules else {}
    return {module: saved[module] for module in modules if module in saved}
