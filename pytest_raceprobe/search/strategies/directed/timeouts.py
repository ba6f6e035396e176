"""Lets a timeout expire just before the change that would have ended its wait.

What follows a timeout, such as a cancel or a retry, then races with that change. The delays are
aimed as in TSVD (Li et al., SOSP 2019), at what earlier trials saw.
"""

from collections.abc import Iterator
from random import Random

from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.trace import Event, Trace
from pytest_raceprobe.search import orders
from pytest_raceprobe.search.knowledge import Knowledge, Lesson
from pytest_raceprobe.search.strategy import Strategy

_MOST_TIMERS, _STEPS_PER_TIMER, _MOST_SLEEPS = 12, 6, 40


class Timeouts(Strategy):
    """Tries each such sleep once."""

    name, share = "timeouts", 2.5

    def __init__(self, knowledge: Knowledge) -> None:
        super().__init__(knowledge)
        self._untried: dict[Pause, float] = {}  # with their worth
        self._known: set[tuple[str, str, int | None]] = set()

    def observe(self, lesson: Lesson) -> None:
        # Not surveys alone: they are slow enough to let a short timeout expire by themselves.
        if len(self._known) < _MOST_SLEEPS:
            for pause, worth in _in_timed_waits(lesson.attempt.trace, self.knowledge.max_pause):
                if (place := (pause.actor, pause.at, pause.visit)) not in self._known:
                    self._known.add(place)
                    self._untried[pause] = worth

    def propose(self, rng: Random) -> Schedule | None:
        if not self._untried:
            return None
        pause = max(self._untried, key=self._untried.__getitem__)
        del self._untried[pause]
        return self.knowledge.schedule(pause)


def _in_timed_waits(trace: Trace, max_pause: float) -> Iterator[tuple[Pause, float]]:
    timers = [
        (event, access.resource[0], access.resource[1])
        for event in trace.events
        for access in event.accesses
        if access.mode == "timer" and isinstance(access.resource, tuple)
        if access.resource[1] < 0.8 * max_pause
    ]
    timers.sort(key=lambda timer: timer[0].actor != "main")
    for ended, began, timeout in timers[:_MOST_TIMERS]:
        changes = [
            event
            for event in trace.events
            if event.time < ended.time and event.strand != ended.strand and event.site
            if any(access.mode in ("write", "send") for access in event.accesses)
        ]
        latest = {(event.actor, event.place): event for event in changes}
        nearest = sorted(latest.values(), key=lambda event: -event.time)[: 3 * _STEPS_PER_TIMER]
        worths = {one: _worth(one, distance, trace) for distance, one in enumerate(nearest)}
        for event in sorted(worths, key=worths.__getitem__)[-_STEPS_PER_TIMER:]:
            ms = round(1200 * timeout + 1000 * max(0.0, began - event.time) + 30, -1)
            pause = Pause(
                actor=orders.literal(event.actor), at=event.site, visit=event.visit, ms=ms
            )
            yield pause, worths[event] * (3.0 if ended.actor == "main" else 1.0)


def _worth(event: Event, distance: int, trace: Trace) -> float:
    """Most for a change that wakes somebody, and is in the user's own code."""
    wakes = any(access.mode == "send" for access in event.accesses)
    is_strong = any(access.mode == "write" and not access.is_weak for access in event.accesses)
    value = (3.0 if wakes else 1.0) * (2.0 if is_strong else 1.0)
    return value * (1.5 if trace.point(event.site).is_own else 1.0) / (4 + distance)
