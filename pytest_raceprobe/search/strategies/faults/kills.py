"""The fault `kill`: a child dies while it holds a lock, or has a file half made."""

from collections.abc import Iterator
from random import Random

from pytest_raceprobe.model.kill import Kill
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.trace import Event, Trace, Verb
from pytest_raceprobe.search import orders
from pytest_raceprobe.search.knowledge import Knowledge
from pytest_raceprobe.search.labels import shown_label
from pytest_raceprobe.search.strategy import Strategy

_MOST_RIVALS = 8


class Kills(Strategy):
    """Each such line of each child's own code, once."""

    name, share = "kill", 10.0

    def __init__(self, knowledge: Knowledge) -> None:
        super().__init__(knowledge)
        self._tried: set[tuple[str, str]] = set()
        self._exhausted: Trace | None = None

    def propose(self, rng: Random) -> Schedule | None:
        survey = next(iter(self.knowledge.surveys), None)
        if survey is None or survey is self._exhausted:
            return None
        for victim, kill in _kills(survey):
            if (key := (orders.family(victim.actor), kill.at.site)) not in self._tried:
                self._tried.add(key)
                # If the others were done first, nobody would need what it leaves.
                before = kill.controls[0]
                rivals = {one.actor for one in survey.events if one.place == before}
                rivals = set(sorted(rivals - {victim.actor})[:_MOST_RIVALS])
                pauses = [orders.giving_way(rival, before) for rival in sorted(rivals)]
                return Schedule(tuple(pauses), conditions={"killed": kill.plain()})
        self._exhausted = survey
        return None


def _kills(trace: Trace) -> Iterator[tuple[Event, Kill]]:
    tests = {event.process for event in trace.events if event.actor == "main"}
    strands: dict[int, list[Event]] = {}
    for event in trace.events:
        if event.site and event.process not in tests:
            strands.setdefault(event.strand, []).append(event)
    for events in strands.values():
        own = [one for one in events if one.phase == "start" and trace.point(one.site).is_own]
        seen: set[str] = set()
        for event in events:
            before = event.via or event.place
            for holding, lock in _taken(event) if before.site not in seen else ():
                seen.add(before.site)
                later = [one for one in own if one.time > event.time]
                free = [one for one in later if lock not in dict(one.locks)] if lock else later[-1:]
                # A `with` line is passed again on the way out, before it lets go.
                free = [one for one in free if one.site != before.site]
                if later and later[0] not in free[:1]:
                    controls = (before, *(one.place for one in free[:1]))
                    yield (
                        event,
                        Kill(orders.literal(event.actor), holding, later[0].place, controls),
                    )


def _taken(event: Event) -> Iterator[tuple[str, object]]:
    """What a statement begins to hold, with its identity if it's a lock."""
    for access in event.accesses:
        if access.mode == "lock" and access.verb is not Verb.RELEASES:
            yield access.label, access.resource
        elif access.verb in (Verb.WRITES_FILE, Verb.CREATES):
            yield shown_label(access), None
