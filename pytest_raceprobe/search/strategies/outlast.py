"""One long sleep, which outlasts the others' timers: their timeouts, sweepers and retries.

TSVD injects such delays too (Li et al., SOSP 2019).
"""

from collections import Counter
from collections.abc import Iterator
from random import Random

from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.trace import Trace
from pytest_raceprobe.search import orders
from pytest_raceprobe.search.knowledge import Knowledge, Lesson, in_company
from pytest_raceprobe.search.strategy import Strategy

# Of `max_pause`, on each turn of one actor. Most timers in tests are well under a second.
_LENGTHS = (0.6, 0.12, 0.3, 0.12, 1.0, 0.06)
_MOST_TIMERS, _STEPS_PER_TIMER = 12, 6


class Outlast(Strategy):
    """Aims at the timed waits that a survey saw. Else each actor in turn, early on at first."""

    name, share = "outlast", 1.5

    def __init__(self, knowledge: Knowledge) -> None:
        super().__init__(knowledge)
        self._turns: Counter[str] = Counter()
        self._aimed: dict[Pause, float] = {}  # with their worth, or 0 once tried
        self._proposals = 0

    def observe(self, lesson: Lesson) -> None:
        trace = lesson.attempt.trace
        if self.knowledge.surveys and trace is self.knowledge.surveys[0]:
            for pause, worth in _in_timed_waits(trace, self.knowledge.max_pause):
                self._aimed.setdefault(pause, worth)

    def propose(self, rng: Random) -> Schedule | None:
        self._proposals += 1
        untried = [pause for pause, worth in self._aimed.items() if worth]
        if untried and self._proposals % 3:
            pause = max(untried, key=self._aimed.__getitem__)
            self._aimed[pause] = 0.0
            return self.knowledge.schedule(pause)
        return self._anywhere(rng) if self.knowledge.surveys else None

    def _anywhere(self, rng: Random) -> Schedule | None:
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


def _in_timed_waits(trace: Trace, max_pause: float) -> Iterator[tuple[Pause, float]]:
    """Sleeps that let a timeout expire just before the change that would have ended its wait."""
    timers = [
        (event, access.resource[0], access.resource[1])
        for event in trace.events
        for access in event.accesses
        if access.mode == "timer" and isinstance(access.resource, tuple)
        if access.resource[1] < 0.8 * max_pause
    ]
    for ended, began, timeout in timers[:_MOST_TIMERS]:
        changes = [
            event
            for event in trace.events
            if event.time < ended.time and event.strand != ended.strand and event.site
            if any(access.mode in ("write", "send") for access in event.accesses)
        ]
        wakers = [event for event in changes if any(one.mode == "send" for one in event.accesses)]
        changes = [event for event in changes if not wakers or event.time <= wakers[-1].time]
        times = {(event.actor, event.place): event.time for event in reversed(changes)}
        for distance, (actor, place) in enumerate(list(times)[:_STEPS_PER_TIMER], 1):
            ms = round(1200 * timeout + 1000 * max(0.0, began - times[actor, place]) + 30, -1)
            pause = Pause(actor=orders.literal(actor), at=place.site, visit=place.visit, ms=ms)
            yield pause, (3.0 if ended.actor == "main" else 1.0) / distance
