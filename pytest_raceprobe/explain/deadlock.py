"""Tells who holds which lock, and who waits for it, in a trial that hung."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from pytest_raceprobe.model.trace import Access, Event, Trace, Verb


class Waiter(NamedTuple):
    """An actor that is stuck at a lock, and the statement at which another took that."""

    event: Event
    wanted: Access
    taken: Event
    label: str  # of the lock, as the holder's line names it


def waiters(trace: Trace, is_stuck_at: Callable[[Event], bool]) -> list[Waiter]:
    """List the waits of a cycle in its order, or if there is none, every wait for a held lock."""
    stuck = {
        event.strand: event
        for event in trace.events
        if event.site and event.phase == "start" and is_stuck_at(event)
    }
    found: dict[int, Waiter] = {}
    for event in stuck.values():
        for wanted in _locks_taken(event):
            if (taking := _taking(wanted, event, stuck.values(), trace)) is not None:
                found[event.strand] = Waiter(event, wanted, *taking)
    for strand in found:
        chain = [strand]
        while (holder := found[chain[-1]].taken.strand) in found and holder not in chain:
            chain.append(holder)
        if holder == strand:
            return [found[one] for one in chain]
    return list(found.values())


def is_cycle(chain: list[Waiter]) -> bool:
    return bool(chain) and {one.event.strand for one in chain} == {
        one.taken.strand for one in chain
    }


def _locks_taken(event: Event) -> list[Access]:
    return [one for one in event.accesses if one.mode == "lock" and one.verb is not Verb.RELEASES]


def _taking(
    wanted: Access, waiter: Event, stuck: Collection[Event], trace: Trace
) -> tuple[Event, str] | None:
    """Find where the lock's holder took it. That is the waiter only if it's nobody else."""
    for holder in sorted(stuck, key=lambda one: one.strand == waiter.strand):
        place = dict(holder.locks).get(wanted.resource)
        for event in trace.events if place else ():
            if event.strand == holder.strand and event.place == place:
                labels = [one.label for one in event.accesses if one.resource == wanted.resource]
                return event, next(iter(labels), wanted.label)
    return None
