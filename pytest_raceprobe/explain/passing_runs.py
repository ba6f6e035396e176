"""Looks an order up in the traces of runs that passed. One that they have too explains nothing."""

from collections.abc import Sequence
from itertools import combinations, pairwise

from pytest_raceprobe.model.trace import Event, Trace

_Line = tuple[str, str, str]  # an actor, a site and a phase of its statement


def came_in_order(events: Sequence[Event], passing: Sequence[Trace]) -> bool:
    """Whether some passing run has these statements in this order, shared alike among strands."""
    for trace in passing:
        found = [same for event in events if (same := _same(event, trace)) is not None]
        if len(found) < len(events) or any(one.time > other.time for one, other in pairwise(found)):
            continue
        # A pool's threads have one name, so only their strands tell who did what.
        pairs = combinations(zip(events, found, strict=True), 2)
        if all((a.strand == b.strand) == (c.strand == d.strand) for (a, c), (b, d) in pairs):
            return True
    return False


def as_passed(events: Sequence[Event], passing: Sequence[Trace]) -> list[int]:
    """Number these statements in another order that a passing run had, if one has them all."""
    for trace in passing:
        times = [same.time for event in events if (same := _same(event, trace)) is not None]
        order = sorted(range(len(times)), key=times.__getitem__)
        if len(times) == len(events) and order != sorted(order):
            return order
    return []


def _same(event: Event, trace: Trace) -> Event | None:
    """A loop that polls goes round less often where it passes, so its last visit stands in."""
    visits = trace.derived(_visits).get(
        (event.actor.partition(" (")[0], event.site, event.phase), {}
    )
    return visits.get(event.visit) or visits.get(max(visits, default=0))


def _visits(trace: Trace) -> dict[_Line, dict[int, Event]]:
    found: dict[_Line, dict[int, Event]] = {}
    for event in trace.events:
        found.setdefault((event.actor, event.site, event.phase), {}).setdefault(event.visit, event)
    return found
