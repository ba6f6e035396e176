"""pytest-randomly seeds each phase of a test from one seed, so all trials would draw alike."""

import contextlib
from collections.abc import Iterator

import pytest


@contextlib.contextmanager
def seeding_with(config: pytest.Config, seed: int | None) -> Iterator[None]:
    """Has it seed from the trial's seed, unless the user has given it one."""
    theirs = getattr(config.option, "randomly_seed", None)
    is_given = getattr(config.known_args_namespace, "randomly_seed", "default") != "default"
    if seed is None or theirs is None or is_given:
        yield
        return
    config.option.randomly_seed = seed
    try:
        yield
    finally:
        config.option.randomly_seed = theirs
