"""Builds the pauses that bring about an order among a trace's events."""

from collections import Counter
from dataclasses import replace

from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.sites import ENDINGS, IDLE
from pytest_raceprobe.model.trace import Event, Place, Trace


def family(actor: str) -> str:
    """The name that copies of one thread or process have in common."""
    stem, _, number = actor.rpartition("#")
    return stem if number.isdecimal() else actor


def kin(actor: str) -> str:
    """The name that an actor shares with its copies, and with its likes in its starter's copies."""
    return "/".join(map(family, actor.split("/")))


def rank_of(actor: str) -> str | None:
    """Name the rank that an actor is, or that started it."""
    name = actor.partition("/")[0]
    return name if name.startswith("rank") and name[4:].isdecimal() else None


def literal(actor: str) -> str:
    """A glob for this name alone."""
    return "".join(f"[{letter}]" if letter in "[*?" else letter for letter in actor)


def giving_way(actor: str, place: Place) -> Pause:
    return Pause(actor=literal(actor), at=place.site, visit=place.visit, until=IDLE)


def place_before(event: Event, trace: Trace) -> Place:
    """The last place at which an actor can be held before the accesses of `event`."""
    inside = trace.point(event.site).inside
    return Place(inside[-1], event.visit) if event.phase == "end" and inside else event.place


def waiting_for(pause: Pause, held: Event, awaited: Event, trace: Trace) -> Pause:
    """`pause`, which holds the strand of `held` there, made to last until `awaited` is passed."""
    if awaited.site in ENDINGS:
        return replace(pause, until=awaited.site, by=literal(awaited.actor), ms=None)
    visit = awaited.visit
    if held.actor == awaited.actor:
        # A pool's threads share their count of visits, and the held one now makes fewer first.
        visit -= sum(
            event.strand == held.strand and event.site == awaited.site and event.phase == "start"
            for event in trace.events
            if held.time <= event.time and event.visit < awaited.visit
        )
    by = literal(awaited.actor)
    return replace(pause, until=awaited.site, by=by, until_visit=max(1, visit), ms=None)


def crowds(trace: Trace) -> set[str]:
    """The families that have several strands."""
    strands = {event.strand: family(event.actor) for event in trace.events if event.site}
    return {name for name, count in Counter(strands.values()).items() if count > 1}


def _actors(trace: Trace) -> set[str]:
    return {event.actor for event in trace.events}


def for_family(pause: Pause, actor: str, trace: Trace) -> Pause:
    """The same pause for each copy of `actor`, or each thread of its pool."""
    name = family(actor)
    if any(other != name == family(other) for other in trace.derived(_actors)):
        return replace(pause, actor=f"{literal(name)}*")
    return replace(pause, visit=None)
