"""Picks the actor that a blind strategy holds back next."""

from collections import Counter
from random import Random
from typing import NamedTuple

from pytest_raceprobe.model.trace import Event, Trace
from pytest_raceprobe.search.knowledge import Knowledge, in_company
from pytest_raceprobe.search.orders import family


class Victim(NamedTuple):
    """An actor, and its statements in one survey."""

    name: str
    turn: int  # how often it, or a copy of it, has been picked before
    events: list[Event]
    trace: Trace


class Victims:
    """Each actor in turn, and last the main thread, which mostly starts the others and waits."""

    def __init__(self, knowledge: Knowledge) -> None:
        self._knowledge = knowledge
        self._turns: Counter[str] = Counter()

    def pick(self, rng: Random) -> Victim | None:
        trace = rng.choice(self._knowledge.surveys or [Trace()])
        events = in_company(trace)
        if not events:
            return None
        name = min(
            sorted({event.actor for event in events}),
            key=lambda actor: self._turns[family(actor)] + rng.random() + (actor == "main"),
        )
        self._turns[family(name)] += 1
        own = [event for event in events if event.actor == name]
        return Victim(name, self._turns[family(name)] - 1, own, trace)
