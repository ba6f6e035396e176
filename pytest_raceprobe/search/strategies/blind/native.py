"""Changes how the kernel and the interpreter switch threads, as rr's chaos mode does (2016).

It has no pause and no tracing, either of which can hide a race with a native thread.
"""

from random import Random

from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.search.strategy import Strategy

# The thread switch interval, and whether to keep to one CPU.
_SETTINGS = ((1e-6, False), (0.05, True), (1e-5, True), (None, True))


class Native(Strategy):
    """One of a few settings, at random."""

    name, share = "native", 0.4

    def propose(self, rng: Random) -> Schedule:
        interval, one_cpu = rng.choice(_SETTINGS)
        return Schedule(records="nothing", switch_interval=interval, one_cpu=one_cpu)
