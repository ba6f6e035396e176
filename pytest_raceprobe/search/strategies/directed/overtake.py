"""Lets later collectives finish before an asynchronous one, so that a missing wait() shows."""

from random import Random

from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.trace import Event, Trace, Verb
from pytest_raceprobe.search import orders
from pytest_raceprobe.search.knowledge import Knowledge
from pytest_raceprobe.search.strategy import Strategy


class Overtake(Strategy):
    """Once for each asynchronous collective that a survey saw, the earliest first."""

    name, share = "overtake", 3.0

    def __init__(self, knowledge: Knowledge) -> None:
        super().__init__(knowledge)
        self._tried: set[tuple[str, str, int | None]] = set()

    def propose(self, rng: Random) -> Schedule | None:
        # It holds no thread, so a long delay costs no time.
        ms = round(1000 * (self.knowledge.max_pause + self.knowledge.runtime), -2) or 100.0
        pauses = dict.fromkeys(
            Pause(actor=orders.literal(event.actor), at=site, visit=visit, ms=ms, on="collective")
            for trace in self.knowledge.surveys
            for event in trace.derived(_asynchronous_issues)
            for site, visit in [event.via or event.place]
        )
        untried = [pause for pause in pauses if _place(pause) not in self._tried]
        if not untried:
            return None
        pause = min(untried, key=lambda one: one.visit or 1)
        self._tried.add(_place(pause))
        return self.knowledge.schedule(pause)


def _place(pause: Pause) -> tuple[str, str, int | None]:
    return pause.actor, pause.at, pause.visit


def _asynchronous_issues(trace: Trace) -> list[Event]:
    events = (event for event in trace.events if event.site)
    return [one for one in events if any(access.verb is Verb.ISSUES for access in one.accesses)]
