"""Gives each run a random seed of its own."""

from dataclasses import replace
from random import Random
from typing import Any

from pytest_raceprobe.agent.adapters import generators
from pytest_raceprobe.model.schedule import Schedule


class Seeding:
    """For all the runs of one test."""

    def __init__(self, seed: int) -> None:
        self._rng = Random(seed)
        self._is_first = True
        self._saved: dict[str, Any] | None = None

    def seeded(self, schedule: Schedule) -> Schedule:
        """The first run is left as plain pytest would run it, unless it's a replay."""
        is_first, self._is_first = self._is_first, False
        if "random_seed" not in schedule.conditions:
            if is_first:
                return schedule
            seed = self._rng.randrange(generators.SEEDS)
            schedule = replace(schedule, conditions={"random_seed": seed, **schedule.conditions})
        if self._saved is None:
            self._saved = generators.save()
        return schedule

    def close(self) -> None:
        """Later tests draw what they would have after one run of this one."""
        generators.restore(self._saved or {})
