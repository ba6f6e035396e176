"""All take turns line by line, so that two pass the same check before either acts.

This is the round-robin scheduler of delay bounding (Emmi, Qadeer and Rakamarić, POPL 2011).
"""

from dataclasses import replace
from random import Random

from pytest_raceprobe.model import sites
from pytest_raceprobe.model.pause import MOST_PAUSES, Pause
from pytest_raceprobe.model.schedule import Scatter, Schedule
from pytest_raceprobe.search.knowledge import Knowledge, in_company
from pytest_raceprobe.search.strategy import Strategy

# There are many turns, so none can wait long for an actor that polls.
_PATIENCE = 0.004
_CHANCES = (0.3, 0.8)  # of a turn at each line, after the first trial, so that the actors drift


class RoundRobin(Strategy):
    """In the test's own code, or in a few library functions that several strands run."""

    name, share = "lockstep", 1.6

    def __init__(self, knowledge: Knowledge) -> None:
        super().__init__(knowledge)
        self._turns = 0

    def propose(self, rng: Random) -> Schedule:
        self._turns += 1
        pauses = self._in_libraries(rng) if self._turns % 2 == 0 else []
        chance = 1.0 if self._turns == 1 else rng.uniform(*_CHANCES)
        scatter = None if pauses else Scatter(chance, seed=rng.getrandbits(48))
        return replace(self.knowledge.schedule(*pauses, scatter=scatter), patience=_PATIENCE)

    def _in_libraries(self, rng: Random) -> list[Pause]:
        if not self.knowledge.surveys:
            return []
        trace = rng.choice(self.knowledge.surveys)
        strands: dict[tuple[str, ...], set[int]] = {}
        lines: dict[tuple[str, ...], dict[str, None]] = {}
        for event in in_company(trace):
            if not trace.point(event.site).is_own:
                function = sites.split(event.site)[:2]
                strands.setdefault(function, set()).add(event.strand)
                lines.setdefault(function, {})[event.site] = None
        common = [function for function in strands if len(strands[function]) > 1]
        chosen = rng.sample(common, min(len(common), rng.choice((2, 4, 8))))
        at = [site for function in chosen for site in lines[function]]
        return [Pause(actor="*", at=site, until=sites.IDLE) for site in at[:MOST_PAUSES]]
