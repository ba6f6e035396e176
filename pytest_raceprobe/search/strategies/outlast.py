"""One long sleep, which outlasts the others' timers: their timeouts, sweepers and retries.

TSVD injects such delays too (Li et al., SOSP 2019).
"""

from collections import Counter
from random import Random

from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.search import orders
from pytest_raceprobe.search.knowledge import Knowledge, in_company
from pytest_raceprobe.search.strategy import Strategy

# Of `max_pause`, on each turn of one actor. Most timers in tests are well under a second.
_LENGTHS = (0.6, 0.12, 0.3, 0.12, 1.0, 0.06)


class Outlast(Strategy):
    """Each actor in turn: at its start at first, and then anywhere."""

    name, share = "outlast", 1.5

    def __init__(self, knowledge: Knowledge) -> None:
        super().__init__(knowledge)
        self._turns: Counter[str] = Counter()

    def propose(self, rng: Random) -> Schedule | None:
        if not self.knowledge.surveys:
            return None
        trace = rng.choice(self.knowledge.surveys)
        events = in_company(trace)
        victim = min(
            sorted({event.actor for event in events}),
            key=lambda name: self._turns[orders.family(name)] + rng.random() + (name == "main"),
            default=None,
        )
        if victim is None:
            return None
        turn = self._turns[orders.family(victim)]
        self._turns[orders.family(victim)] += 1
        events = [event for event in events if event.actor == victim]
        events = [event for event in events if trace.point(event.site).is_own] or events
        event = events[0] if turn == 0 else rng.choice(events)
        ms = round(1000 * self.knowledge.max_pause * _LENGTHS[turn % len(_LENGTHS)], 1)
        pause = Pause(actor=orders.literal(victim), at=event.site, visit=event.visit, ms=ms)
        return self.knowledge.schedule(pause)
