"""Random sleeps all over the test's own code, as in ConTest (Edelstein et al., 2002)."""

from random import Random

from pytest_raceprobe.model.schedule import Scatter, Schedule
from pytest_raceprobe.search.strategy import Strategy

# jitter="random". Changing these makes its rates incomparable with those of earlier reports.
_SCALES = (Scatter(0.5, 0.1, 1), Scatter(0.3, 0.5, 5), Scatter(0.2, 2, 20), Scatter(0.1, 10, 100))


def random_sleeps(rng: Random) -> Schedule:
    return Schedule(scatter=rng.choice(_SCALES)._replace(seed=rng.getrandbits(48)))


class Sleeps(Strategy):
    """They leave the others running, so they reach orders among native threads too."""

    name, share = "sleeps", 1.0

    def propose(self, rng: Random) -> Schedule:
        return random_sleeps(rng)
