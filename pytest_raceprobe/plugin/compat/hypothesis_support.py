"""Makes the trials of a Hypothesis test independent of each other."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import pytest


def _home_of_settings(item: pytest.Item) -> tuple[Any, str]:
    function = getattr(item, "function", None)
    if hasattr(function, "_hypothesis_state_machine_class"):
        return getattr(item, "cls", None), "settings"
    return function, "_hypothesis_internal_use_settings"


@contextlib.contextmanager
def unbiased_hypothesis(item: pytest.Item) -> Iterator[None]:
    """Each trial draws fresh examples, and no pause trips a deadline."""
    hypothesis = sys.modules.get("hypothesis")
    owner, name = _home_of_settings(item)
    theirs = getattr(owner, name, None)
    if hypothesis is None or theirs is None:
        yield
        return
    checks = hypothesis.HealthCheck
    suppressed = {*theirs.suppress_health_check, checks.too_slow, checks.differing_executors}
    ours = hypothesis.settings(
        theirs, database=None, deadline=None, derandomize=False, suppress_health_check=suppressed
    )
    setattr(owner, name, ours)
    try:
        yield
    finally:
        setattr(owner, name, theirs)
