"""What a task awaits comes after one of its loop's timers, or in the same iteration.

That is how a cancellation lands at an `await`. NACD delays Node.js's events in the same way.
"""

from collections.abc import Iterator
from dataclasses import replace
from random import Random

from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.trace import Trace
from pytest_raceprobe.search import awaits, orders
from pytest_raceprobe.search.knowledge import Knowledge, Lesson
from pytest_raceprobe.search.strategy import Strategy

_MOST_ARRIVALS = 100
_NEAR_SECONDS = 0.01  # timers this near are all as likely
# A survey is slow, so less is left of a timeout in it than in other trials.
_LEAST_GAP = 0.15
_Aim = tuple[str, str, int | None, int]  # an actor's place, and which of the timers


class Overdue(Strategy):
    """Tries each arrival of a survey against each timer that was pending, the nearest first."""

    name, share = "overdue", 3.0

    def __init__(self, knowledge: Knowledge) -> None:
        super().__init__(knowledge)
        self._aimed: dict[_Aim, tuple[Pause, float] | None] = {}  # None once tried

    def observe(self, lesson: Lesson) -> None:
        trace = lesson.attempt.trace
        if self.knowledge.surveys and trace is self.knowledge.surveys[0]:
            for pause, number, seconds in _aims(trace):
                if awaits.milliseconds(seconds) <= 1000 * self.knowledge.max_pause:
                    aim = (pause.actor, pause.at, pause.visit, number)
                    self._aimed.setdefault(aim, (pause, seconds))

    def propose(self, rng: Random) -> Schedule | None:
        untried = {aim: found for aim, found in self._aimed.items() if found is not None}
        if not untried:
            return None
        aim = min(untried, key=lambda aim: (untried[aim][1] + _NEAR_SECONDS) * rng.uniform(1, 2))
        self._aimed[aim] = None
        pause, seconds = untried[aim]
        return self.knowledge.schedule(pause, gap=0.0 if pause.ms else max(seconds, _LEAST_GAP))


def _aims(trace: Trace) -> Iterator[tuple[Pause, int, float]]:
    # A survey is slow, so a short timer may have come first in it already.
    for late in awaits.overtaken(trace):
        yield awaits.past_timer(late, late.deadlines[0]), 0, late.deadlines[0]
    wakes = dict.fromkeys(wake for _, wake in awaits.steps(trace) if wake and wake.deadlines)
    for wake in list(wakes)[:_MOST_ARRIVALS]:
        # Timers wait behind a held one and come with it. For a socket, the loop has to stall.
        before = [
            event
            for event in (() if wake.is_timer else trace.events)
            if event.actor == wake.actor and event.time < wake.time and event.phase == "start"
            if not trace.point(event.site).awaits
        ]
        for number, seconds in enumerate(wake.deadlines):
            yield awaits.past_timer(wake, seconds), number, seconds
            for last in before[-1:]:
                stall = orders.giving_way(last.actor, last.place)
                ms = awaits.milliseconds(seconds + wake.time - last.time)
                yield replace(stall, until=None, ms=ms), number, seconds
