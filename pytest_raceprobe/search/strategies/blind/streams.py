"""Stalls CUDA streams with `torch.cuda._sleep`, as torch's own tests of streams do.

A pause on the host only lets the GPU catch up.
"""

from random import Random

from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.search import orders
from pytest_raceprobe.search.strategy import Strategy

_LONGEST_MS = 30  # most kernels are far shorter. Lengths are spread evenly on a log scale


class Streams(Strategy):
    """At a few of the test's own lines, in processes that use a GPU."""

    name, share = "streams", 4.0

    def propose(self, rng: Random) -> Schedule | None:
        on_cuda = self.knowledge.on_cuda
        events = [
            event
            for trace in (self.knowledge.surveys if on_cuda else ())
            for event in trace.events
            if event.site and trace.point(event.site).is_own
            if on_cuda & {event.actor, event.actor.rpartition("/")[0]}
        ]
        pauses = [
            Pause(
                actor=orders.literal(event.actor),
                at=event.site,
                visit=event.visit,
                ms=round(_LONGEST_MS ** rng.random(), 1),
                on="cuda",
            )
            for event in rng.sample(events, min(len(events), rng.choice((2, 4, 8))))
        ]
        return self.knowledge.schedule(*pauses) if pauses else None
