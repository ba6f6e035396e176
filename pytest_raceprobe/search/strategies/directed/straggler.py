"""One rank falls behind as it leaves a collective, and the others go as far as they can.

That shows a missing barrier or wait even where no trace can see what the ranks share, such as the
state of an RPC agent or of a database. There are only as many of these trials as collectives.
"""

from collections import Counter
from collections.abc import Iterator
from random import Random

from pytest_raceprobe.model import sites
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.trace import Event, Place, Trace
from pytest_raceprobe.search import orders
from pytest_raceprobe.search.knowledge import Knowledge
from pytest_raceprobe.search.strategy import Strategy

_NAP_SECONDS = 0.1  # the others are still on their way while they sleep this long


class Straggler(Strategy):
    """Tries each such line with one rank, and only then with the others."""

    name, share = "straggler", 10.0

    def __init__(self, knowledge: Knowledge) -> None:
        super().__init__(knowledge)
        self._tried: set[tuple[str, Place]] = set()
        self._tries: Counter[str] = Counter()  # by site

    def propose(self, rng: Random) -> Schedule | None:
        untried = [
            event
            for trace in self.knowledge.surveys
            for event in trace.derived(_departures)
            if (event.actor, event.place) not in self._tried
        ]
        if not untried:
            return None
        # The latest first, since the early ones only set the ranks up.
        event = min(untried, key=lambda one: (self._tries[one.site], one.visit, -one.time))
        if self._tries[event.site]:
            self.share = Straggler.share / 4
        self._tried.add((event.actor, event.place))
        self._tries[event.site] += 1
        pause = orders.giving_way(event.actor, event.place)
        return self.knowledge.schedule(pause, gap=_NAP_SECONDS, records=self.knowledge.recording)


def _departures(trace: Trace) -> list[Event]:
    ranks = {event.actor for event in trace.events if orders.rank_of(event.actor) == event.actor}
    return [event for rank in sorted(ranks) if len(ranks) > 1 for event in _of_rank(rank, trace)]


def _of_rank(rank: str, trace: Trace) -> Iterator[Event]:
    """Yield the first of the user's statements after each time that it has waited for others."""
    has_waited = True
    for event in trace.events:
        if event.actor != rank or not event.site:
            continue
        is_statement = event.phase == "start" and not event.site.endswith(sites.RETURN_TEXT)
        if has_waited and is_statement and trace.point(event.site).is_own:
            has_waited = False
            yield event
        has_waited |= any(access.mode == "receive" for access in event.accesses)
