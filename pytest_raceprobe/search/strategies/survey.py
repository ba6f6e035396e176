"""Records all that a trial does, libraries too, like the first phase of RaceFuzzer (PLDI 2008)."""

from random import Random

from pytest_raceprobe.model.schedule import Scatter, Schedule
from pytest_raceprobe.search.strategy import Strategy

_CHANCE = 0.15  # of giving way at each line: enough to change the path, and cheap


class Survey(Strategy):
    """The first has no pause. Later ones shuffle the actors a little, to show other paths."""

    name, share = "survey", 0.4

    def propose(self, rng: Random) -> Schedule:
        scatter = Scatter(_CHANCE, seed=rng.getrandbits(48)) if self.knowledge.surveys else None
        return self.knowledge.schedule(scatter=scatter, records="all")
