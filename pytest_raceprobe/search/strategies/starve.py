"""One victim gives way at every turn, as in rr's chaos mode (O'Callahan, 2016).

Whatever it must do before another actor does something else, it does after.
"""

from collections import Counter
from random import Random

from pytest_raceprobe.model.pause import MOST_PAUSES
from pytest_raceprobe.model.schedule import Scatter, Schedule
from pytest_raceprobe.search import orders
from pytest_raceprobe.search.knowledge import Knowledge, in_company
from pytest_raceprobe.search.strategy import Strategy


class Starve(Strategy):
    """Each actor in turn, and last the main thread, which mostly starts the others and waits."""

    name, share = "starve", 1.8

    def __init__(self, knowledge: Knowledge) -> None:
        super().__init__(knowledge)
        self._turns: Counter[str] = Counter()

    def propose(self, rng: Random) -> Schedule | None:
        if not self.knowledge.surveys:
            return None
        trace = rng.choice(self.knowledge.surveys)
        events = in_company(trace)
        victim = min(
            sorted({event.actor for event in events}),
            key=lambda name: self._turns[name] + rng.random() + (name == "main"),
            default=None,
        )
        if victim is None:
            return None
        self._turns[victim] += 1
        events = [event for event in events if event.actor == victim]
        in_libraries = [event.place for event in events if not trace.point(event.site).is_own]
        if len(in_libraries) < len(events) and (self._turns[victim] % 2 or not in_libraries):
            chance = 1.0 if self._turns[victim] == 1 else rng.uniform(0.2, 0.7)
            scatter = Scatter(chance, actor=orders.literal(victim), seed=rng.getrandbits(48))
            return self.knowledge.schedule(scatter=scatter)
        places = rng.sample(in_libraries, min(len(in_libraries), MOST_PAUSES // 2))
        if len(in_libraries) == len(events):
            places.append(in_libraries[-1])  # where a thread of a library hands back its work
        pauses = {orders.giving_way(victim, place): None for place in places}
        return self.knowledge.schedule(*pauses)
