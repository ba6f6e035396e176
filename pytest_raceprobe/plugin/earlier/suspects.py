"""Chooses the tests to run before one whose failure doesn't come alone.

They run for real, so each must be one that ran before that failure, and that this run has selected.
"""

from collections.abc import Iterator, Sequence

import pytest

from pytest_raceprobe.plugin.select import collection
from pytest_raceprobe.plugin.select.sightings import Sighting

# The recorded order goes first if running it takes no more than this share of the time.
_AFFORDABLE = 0.3


def in_that_run(
    item: pytest.Item, seen: Sighting, hunches: Sequence[pytest.Item], seconds: float
) -> Iterator[list[pytest.Item]]:
    """Yield sequences to try. In a file from xdist, other workers' tests lie among those that
    matter, and may undo what they left. So the test's own module is tried by itself too."""
    before = ran_before(item, seen)
    module = [test for test in before if test.path == item.path]
    is_affordable = seconds_before(seen) <= _AFFORDABLE * seconds
    likely = [test for test in before if test in hunches]
    tried: list[list[pytest.Item]] = []
    for tests in (before, module) if is_affordable else (likely, module, before):
        if tests and tests not in tried:
            tried.append(tests)
            yield tests


def guesses(hunches: Sequence[pytest.Item], ran: Sequence[pytest.Item]) -> list[list[pytest.Item]]:
    """List the likeliest test alone, and then all the likely ones in the order that they ran."""
    together = [test for test in ran if test in hunches]
    return [list(hunches[:1]), together][: len(hunches)]


def ran_before(item: pytest.Item, seen: Sighting) -> list[pytest.Item]:
    selected = collection.of(item.config).selected
    return [test for test in _listed_before(item, seen) if test in selected]


def deselected_before(item: pytest.Item, seen: Sighting) -> int:
    return len(_listed_before(item, seen)) - len(ran_before(item, seen))


def seconds_before(seen: Sighting) -> float:
    return sum(seconds for _, seconds in seen.suite[: seen.position])


def other_modules(item: pytest.Item, collected: Sequence[pytest.Item]) -> list[pytest.Module]:
    modules = (one.getparent(pytest.Module) for one in collected if one.path != item.path)
    return list({module.path: module for module in modules if module is not None}.values())


def _listed_before(item: pytest.Item, seen: Sighting) -> list[pytest.Item]:
    tests = (test for test, _ in seen.suite[: seen.position])
    return list(dict.fromkeys(test for test in tests if test is not None and test is not item))
