"""Lets other processes exit as early as they can, while one process still has work to do.

An exit ends a store, a manager, a connection or shared memory, and no trace shows who needs those.
"""

from dataclasses import dataclass
from random import Random

from pytest_raceprobe.model import sites
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.trace import STEADY_VISITS, STRAND_BITS, Event, Trace
from pytest_raceprobe.search import orders
from pytest_raceprobe.search.knowledge import Knowledge, Lesson
from pytest_raceprobe.search.strategy import Strategy

_NAP_SECONDS = 0.1  # the others are still on their way while they sleep this long


@dataclass
class _Bisection:
    """The statements of one actor among which is the first that another process needn't await."""

    statements: list[Event]


class Outlive(Strategy):
    """Bisects each process's statements for the first at which another can exit. To hold it there
    has that one gone for all the later statements too."""

    name, share = "outlive", 4.0

    def __init__(self, knowledge: Knowledge) -> None:
        super().__init__(knowledge)
        self._searches: list[_Bisection] | None = None
        self._latest: tuple[_Bisection, Pause] | None = None

    def propose(self, rng: Random) -> Schedule | None:
        if self._searches is None and self.knowledge.surveys:
            self._searches = list(map(_Bisection, _before_exits(self.knowledge.surveys[0])))
        unfinished = [search for search in self._searches or () if search.statements]
        if not unfinished:
            return None
        search = unfinished[0]
        event = search.statements[len(search.statements) // 2]
        self._latest = search, orders.giving_way(event.actor, event.place)
        return self.knowledge.schedule(self._latest[1], gap=_NAP_SECONDS)

    def observe(self, lesson: Lesson) -> None:
        if self._latest is None or lesson.attempt.schedule.pauses != self._latest[1:]:
            return
        (search, _), self._latest = self._latest, None
        trace, middle = lesson.attempt.trace, len(search.statements) // 2
        has_let_one_exit = any(
            wait.began < ending.time < wait.began + wait.seconds
            for wait in trace.waits
            for ending in trace.endings
        )
        was_reached = bool(trace.waits)
        statements = search.statements
        search.statements = (
            statements[:middle] if has_let_one_exit or not was_reached else statements[middle + 1 :]
        )


def _before_exits(trace: Trace) -> list[list[Event]]:
    """List each process's own statements, from the start of the first other one that exits."""
    statements: dict[int, list[Event]] = {}
    began: dict[int, float] = {}
    for event in trace.events:
        began.setdefault(event.process, event.time)
        is_main = event.strand == event.process << STRAND_BITS and event.phase == "start"
        is_line = event.site and not event.site.endswith(sites.RETURN_TEXT)
        if is_main and is_line and event.visit <= STEADY_VISITS and trace.point(event.site).is_own:
            statements.setdefault(event.process, []).append(event)
    exiting = {ending.process for ending in trace.endings} & statements.keys()
    found = []
    # The test's own process last, since it mostly waits for the others anyway.
    for process, events in sorted(
        statements.items(), key=lambda item: (item[0] not in exiting, item[1][0].actor)
    ):
        others = exiting - {process}
        since = min((began[other] for other in others), default=float("inf"))
        until = (
            max((one.time for one in trace.endings), default=0.0)
            if process not in exiting
            else float("inf")
        )
        found.append([event for event in events if since <= event.time <= until])
    return found
