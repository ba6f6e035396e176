"""An actor gives way right after it has woken another, which then runs ahead of it.

This finds "ready" said too early, and replies that are lost to a shutdown, even where the two then
meet in native code. These are the order violations of Lu et al. (ASPLOS 2008).
"""

from random import Random

from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.trace import Event, Verb
from pytest_raceprobe.search import orders
from pytest_raceprobe.search.knowledge import Knowledge, Lesson
from pytest_raceprobe.search.strategy import Strategy

_MOST_VISITS = 3  # later rounds of a loop are like the earlier
_OWN_CODE = 2.0  # libraries seldom say "ready" too early
_LEAST_DRAW = 0.7  # a worth is scaled by a draw from this to 1, so that seeds differ


class WokenFirst(Strategy):
    """Once after each signal, message or wake-up that a survey saw."""

    name, share = "woken_first", 3.0

    def __init__(self, knowledge: Knowledge) -> None:
        super().__init__(knowledge)
        self._worths: dict[Pause, float] = {}  # 0 once tried

    def observe(self, lesson: Lesson) -> None:
        trace = lesson.attempt.trace
        if not self.knowledge.surveys or trace is not self.knowledge.surveys[0]:
            return
        wakers: dict[int, Event] = {}
        for event in trace.events:
            waker = wakers.get(event.strand)
            if waker and event.site and event.phase == "start" and event.visit <= _MOST_VISITS:
                # An event or a signal says more than one of a queue's many items.
                worth = sum(not one.is_weak for one in waker.accesses) / event.visit
                worth *= _OWN_CODE if trace.point(event.site).is_own else 1.0
                self._worths.setdefault(orders.giving_way(event.actor, event.place), worth)
                del wakers[event.strand]
            if _wakes(event):
                wakers[event.strand] = event

    def propose(self, rng: Random) -> Schedule | None:
        untried = [pause for pause, worth in self._worths.items() if worth]
        if not untried:
            return None
        pause = max(untried, key=lambda one: self._worths[one] * rng.uniform(_LEAST_DRAW, 1))
        self._worths[pause] = 0.0
        return self.knowledge.schedule(pause, records=self.knowledge.recording)


def _wakes(event: Event) -> bool:
    """A collective is left out: it wakes nobody who doesn't wake its caller too."""
    verbs = {access.verb for access in event.accesses}
    is_sent = any(access.mode == "send" for access in event.accesses)
    return Verb.SIGNALS in verbs or (is_sent and Verb.CALLS_COLLECTIVE not in verbs)
