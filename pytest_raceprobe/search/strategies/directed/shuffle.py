"""A few switches of actor, at random but only where accesses conflict.

Spending choices on conflicting events alone is what lets POS (Yuan et al., CAV 2018) beat PCT.
"""

from random import Random

from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.sites import IDLE
from pytest_raceprobe.search.flips import flips
from pytest_raceprobe.search.knowledge import Knowledge, Lesson
from pytest_raceprobe.search.strategy import Strategy

_MOST_PLACES = 1_000
_ANY_ACTOR = 0.4  # how often the pauses hold whoever comes by, which suits copies of one actor


class Shuffle(Strategy):
    """Reaches races that need several orders, none of which shows anything by itself."""

    name, share = "shuffle", 3.0

    def __init__(self, knowledge: Knowledge) -> None:
        super().__init__(knowledge)
        self._weights: dict[Pause, float] = {}

    def observe(self, lesson: Lesson) -> None:
        if len(self._weights) < _MOST_PLACES:
            for flip in flips(lesson.new_conflicts, lesson.attempt.trace):
                if not flip.pause.is_order:
                    self._weights[flip.pause] = max(flip.promise, self._weights.get(flip.pause, 0))

    def propose(self, rng: Random) -> Schedule | None:
        if len(self._weights) < 2:
            return None
        count = rng.choice((2, 3, 4, 6, 8))
        drawn = rng.choices(list(self._weights), list(self._weights.values()), k=count)
        if rng.random() < _ANY_ACTOR:
            # Whoever comes by: the first lets another catch up, and that one lets the first go on.
            drawn = [Pause(actor="*", at=pause.at, until=IDLE) for pause in drawn[: count // 2]]
        return self.knowledge.schedule(*dict.fromkeys(drawn), records=self.knowledge.recording)
