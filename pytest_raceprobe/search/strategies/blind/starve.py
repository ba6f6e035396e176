"""One victim gives way at every turn, as in rr's chaos mode (O'Callahan, 2016).

Whatever it must do before another actor does something else, it does after.
"""

from random import Random

from pytest_raceprobe.model.pause import MOST_PAUSES
from pytest_raceprobe.model.schedule import Scatter, Schedule
from pytest_raceprobe.search import orders
from pytest_raceprobe.search.knowledge import Knowledge
from pytest_raceprobe.search.strategies.blind.victims import Victims
from pytest_raceprobe.search.strategy import Strategy

# Of giving way at each line, after a victim's first turn, so that it sometimes gets ahead.
_CHANCES = (0.2, 0.7)


class Starve(Strategy):
    """At the lines of the test's own code, or at some of a library's."""

    name, share = "starve", 1.8

    def __init__(self, knowledge: Knowledge) -> None:
        super().__init__(knowledge)
        self._victims = Victims(knowledge)

    def propose(self, rng: Random) -> Schedule | None:
        if (picked := self._victims.pick(rng)) is None:
            return None
        victim, turn, events, trace = picked
        in_libraries = [event.place for event in events if not trace.point(event.site).is_own]
        if len(in_libraries) < len(events) and (turn % 2 == 0 or not in_libraries):
            chance = 1.0 if turn == 0 else rng.uniform(*_CHANCES)
            scatter = Scatter(chance, actor=orders.literal(victim), seed=rng.getrandbits(48))
            return self.knowledge.schedule(scatter=scatter)
        places = rng.sample(in_libraries, min(len(in_libraries), MOST_PAUSES // 2))
        if len(in_libraries) == len(events):
            places.append(in_libraries[-1])  # where a thread of a library hands back its work
        pauses = {orders.giving_way(victim, place): None for place in places}
        return self.knowledge.schedule(*pauses)
