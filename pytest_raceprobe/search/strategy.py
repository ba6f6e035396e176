"""What a strategy is."""

from random import Random
from typing import ClassVar

from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.search.knowledge import Knowledge, Lesson


class Strategy:
    """One way to choose schedules."""

    name: ClassVar[str]  # for --race-strategy
    share: float  # of the trials, beside the others', until results say otherwise

    def __init__(self, knowledge: Knowledge) -> None:
        self.knowledge = knowledge

    def propose(self, rng: Random) -> Schedule | None:
        """Return a schedule, or None while there's nothing to try."""
        raise NotImplementedError

    def observe(self, lesson: Lesson) -> None:
        """Learn from a provoked trial, whoever proposed it."""
