"""One long sleep anywhere, for the timers that `late` can't aim at, such as those of native code.

TSVD injects such delays too (Li et al., SOSP 2019).
"""

from random import Random

from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.search import orders
from pytest_raceprobe.search.knowledge import Knowledge
from pytest_raceprobe.search.strategies.blind.victims import Victims
from pytest_raceprobe.search.strategy import Strategy

# Of `max_pause`, on each turn of one actor. Most timers in tests are well under a second.
_LENGTHS = (0.6, 0.12, 0.3, 0.12, 1.0, 0.06)


class Outlast(Strategy):
    """Each actor in turn: at its start at first, and then anywhere."""

    name, share = "outlast", 1.0

    def __init__(self, knowledge: Knowledge) -> None:
        super().__init__(knowledge)
        self._victims = Victims(knowledge)

    def propose(self, rng: Random) -> Schedule | None:
        if (picked := self._victims.pick(rng)) is None:
            return None
        victim, turn, events, trace = picked
        events = [event for event in events if trace.point(event.site).is_own] or events
        event = events[0] if turn == 0 else rng.choice(events)
        ms = round(1000 * self.knowledge.max_pause * _LENGTHS[turn % len(_LENGTHS)], 1)
        pause = Pause(actor=orders.literal(victim), at=event.site, visit=event.visit, ms=ms)
        return self.knowledge.schedule(pause)
