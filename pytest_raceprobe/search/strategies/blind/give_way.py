"""One actor gives way at one site: a drop in priority, as in PCT (Burckhardt et al., ASPLOS 2010).

It needs no conflict, so it finds races over what a trace can't see, such as native code's state.
"""

import math
from random import Random

from pytest_raceprobe.model import sites
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.trace import Event
from pytest_raceprobe.search import orders
from pytest_raceprobe.search.knowledge import in_company
from pytest_raceprobe.search.strategy import Strategy

_OWN_SHARE = 0.6  # of the turns go to the test's own code, while it has sites that are untried
_SAMPLE = 200  # events that are rated for one turn, since a trace may have thousands
_OUTWARD = 6.0  # what reaches outside its process may race with what no trace shows
_WRITES = 2.0  # others can see the difference
_SILENT = 0.5  # the line touches nothing that is known
_IN_MAIN = 0.5  # main mostly just waits
_LEAST_DRAW = 0.3  # a rating is scaled by a draw from this to 1, so that seeds differ
_WHOLE_CROWD = 0.3  # how often all the copies of an actor are held


class GiveWay(Strategy):
    """Goes through the sites at which nobody has been held yet."""

    name, share = "give_way", 2.5

    def propose(self, rng: Random) -> Schedule | None:
        if not self.knowledge.surveys:
            return None
        trace = rng.choice(self.knowledge.surveys)
        events = in_company(trace)
        own = [event for event in events if trace.point(event.site).is_own]
        has_new = any(not self._tries(event) for event in own)
        if own and rng.random() < (_OWN_SHARE if has_new else _OWN_SHARE / 2):
            events = own
        elif events:
            events = [event for event in events if not trace.point(event.site).is_own] or events
            # Each actor alike, or a thread that runs little would never have its turn.
            actor = rng.choice(sorted({event.actor for event in events}))
            events = [event for event in events if event.actor == actor]
        sample = rng.sample(events, min(len(events), _SAMPLE))
        outward = {
            (event.actor, event.via or event.place)
            for event in trace.events
            if any(
                use.is_external and use.mode == "write" and not use.is_weak
                for use in event.accesses
            )
        }

        def worth(event: Event) -> float:
            return self._worth(event) * (_OUTWARD if (event.actor, event.place) in outward else 1)

        event = max(sample, key=lambda one: worth(one) * rng.uniform(_LEAST_DRAW, 1), default=None)
        if event is None:
            return None
        pause = orders.giving_way(event.actor, event.place)
        if orders.family(event.actor) in orders.crowds(trace) and rng.random() < _WHOLE_CROWD:
            pause = orders.for_family(pause, event.actor, trace)
        return self.knowledge.schedule(pause, records=self.knowledge.recording)

    def _tries(self, event: Event) -> int:
        return self.knowledge.held[orders.family(event.actor), event.site, event.visit]

    def _worth(self, event: Event) -> float:
        """Rate a site. A return counts as telling, since a result is handed on there."""
        is_telling = bool(event.accesses) or event.site.endswith(sites.RETURN_TEXT)
        value = (1.0 if is_telling else _SILENT) * (_IN_MAIN if event.actor == "main" else 1.0)
        value *= _WRITES if any(access.mode == "write" for access in event.accesses) else 1.0
        return value / math.sqrt(event.visit) / (1 + self._tries(event)) ** 2
