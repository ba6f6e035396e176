"""Chooses the tests to run before one whose failure doesn't come alone."""

from collections.abc import Iterator, Sequence

import pytest

from pytest_raceprobe.plugin.select.sightings import Sighting

# The recorded order goes first if running it takes no more than this share of the time.
_AFFORDABLE = 0.3


def in_that_run(
    item: pytest.Item,
    seen: Sighting,
    collected: Sequence[pytest.Item],
    hunches: Sequence[pytest.Item],
    seconds: float,
) -> Iterator[list[pytest.Item]]:
    """Yield sequences to try. A file from xdist or from several jobs may not tell the order."""
    before = ran_before(item, seen)
    listed = _others(item, [test for test, _ in seen.suite])
    known, marks = set(listed), {"parametrize", *(mark.name for mark in item.iter_markers())}

    def is_allowed(test: pytest.Item) -> bool:
        """One that the file doesn't list may be one that -m is there to keep from running."""
        is_unmarked = all(mark.name in marks for mark in test.iter_markers())
        return test in known or is_unmarked or not item.config.getoption("markexpr", "")

    module = _others(item, [one for one in collected if one.path == item.path and is_allowed(one)])
    module.sort(key=lambda test: test.parent is item.parent)
    is_affordable = seconds_before(seen) <= _AFFORDABLE * seconds
    likely = [test for test in before if test in hunches]
    tried: list[list[pytest.Item]] = []
    for tests in (*((before, module) if is_affordable else (likely, module, before)), listed):
        if tests and set(tests) not in map(set, tried):
            tried.append(tests)
            yield tests


def guesses(hunches: Sequence[pytest.Item], ran: Sequence[pytest.Item]) -> list[list[pytest.Item]]:
    """List the likeliest test alone, and then all the likely ones in the order that they ran."""
    together = [test for test in ran if test in hunches]
    return [list(hunches[:1]), together][: len(hunches)]


def ran_before(item: pytest.Item, seen: Sighting) -> list[pytest.Item]:
    return _others(item, [test for test, _ in seen.suite[: seen.position]])


def seconds_before(seen: Sighting) -> float:
    return sum(seconds for _, seconds in seen.suite[: seen.position])


def one_of_each_other_module(
    item: pytest.Item, collected: Sequence[pytest.Item]
) -> list[pytest.Item]:
    return list({one.path: one for one in reversed(collected) if one.path != item.path}.values())[
        ::-1
    ]


def _others(item: pytest.Item, tests: Sequence[pytest.Item | None]) -> list[pytest.Item]:
    return list(dict.fromkeys(test for test in tests if test is not None and test is not item))
