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

_OWN_SHARE = 0.6
_SAMPLE = 200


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
        # What reaches outside its process may race with what no trace shows, such as a handler.
        outward = {
            (event.actor, event.via or event.place)
            for event in trace.events
            if any(
                use.is_external and use.mode == "write" and not use.is_weak
                for use in event.accesses
            )
        }

        def worth(event: Event) -> float:
            return self._worth(event) * (6 if (event.actor, event.place) in outward else 1)

        event = max(sample, key=lambda one: worth(one) * rng.uniform(0.3, 1), default=None)
        if event is None:
            return None
        pause = orders.giving_way(event.actor, event.place)
        if orders.family(event.actor) in orders.crowds(trace) and rng.random() < 0.3:
            pause = orders.for_family(pause, event.actor, trace)
        return self.knowledge.schedule(pause, records=self.knowledge.recording)

    def _tries(self, event: Event) -> int:
        return self.knowledge.held[orders.family(event.actor), event.site, event.visit]

    def _worth(self, event: Event) -> float:
        """A return is where a reply is sent or a result handed on, and main mostly just waits."""
        is_telling = bool(event.accesses) or event.site.endswith(sites.RETURN_TEXT)
        value = (1.0 if is_telling else 0.5) * (0.5 if event.actor == "main" else 1.0)
        value *= 2.0 if any(access.mode == "write" for access in event.accesses) else 1.0
        return value / math.sqrt(event.visit) / (1 + self._tries(event)) ** 2
