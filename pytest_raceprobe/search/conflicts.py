"""Finds the pairs of accesses in a trace that could have come the other way round.

Two accesses conflict if they are to one resource, by two strands, and one is a write. A start or a
join between them rules the other order out. A message or a collective only makes it unlikely, since
a receive can't be matched with its send for certain. Both are tracked with vector clocks.
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from pytest_raceprobe.model.trace import Access, Event, Trace, Verb
from pytest_raceprobe.search import awaits

# The work is quadratic in the accesses to one resource. The first and the last say the most.
_FIRST_USES, _LAST_USES = 36, 12
_MOST_CONFLICTS = 4_000

# For each strand, the time up to which all that it did is known to have come first.
_Clock = dict[int, float]


class Touching(NamedTuple):
    """An access, and the event that made it."""

    event: Event
    access: Access


class Conflict(NamedTuple):
    """Two accesses, in the order in which they came."""

    first: Touching
    second: Touching
    is_synchronised: bool  # a message or a collective seems to order them
    follows_own_use: bool  # the first's strand had used the resource before, as in check-then-act
    is_mid_loop: bool  # the first is a later round of a loop over the resource

    @property
    def lines(self) -> frozenset[str]:
        return frozenset((self.first.event.site, self.second.event.site))


class _Stamped(NamedTuple):
    """A use, with what its strand then knew for certain, and through messages too."""

    use: Touching
    certain: _Clock
    likely: _Clock


def _merged(*clocks: _Clock) -> _Clock:
    merged = dict(clocks[0])
    for clock in clocks[1:]:
        for strand, time in clock.items():
            if time > merged.get(strand, 0.0):
                merged[strand] = time
    return merged


def _uses(trace: Trace) -> dict[Hashable, list[_Stamped]]:
    certain: dict[int, _Clock] = {}
    likely: dict[int, _Clock] = {}
    sent: dict[Hashable, _Clock] = {}
    uses: dict[Hashable, list[_Stamped]] = {}
    nothing: _Clock = {}
    for event in trace.events:
        strand = event.strand
        for access in event.accesses:
            resource, mode = access[:2]
            known = likely.get(strand, nothing)
            if (
                mode in ("read", "write", "lock")
                and event.site
                and access.verb is not Verb.RELEASES
            ):
                stamped = _Stamped(Touching(event, access), certain.get(strand, nothing), known)
                uses.setdefault(resource, []).append(stamped)
            elif mode == "send":
                sent[resource] = _merged(sent.get(resource, nothing), known, {strand: event.time})
            elif mode == "receive":
                likely[strand] = _merged(known, sent.get(resource, nothing))
            elif mode == "follow" and isinstance(resource, int):
                for clocks in (certain, likely):
                    theirs = clocks.get(resource, nothing)
                    clocks[strand] = _merged(clocks.get(strand, {}), theirs, {resource: event.time})
    return uses


def _pairs(uses: list[_Stamped]) -> Iterator[Conflict]:
    if len(uses) > _FIRST_USES + _LAST_USES:
        uses = uses[:_FIRST_USES] + uses[-_LAST_USES:]
    latest: dict[int, Access] = {}  # by strand
    for index, (first, _, _) in enumerate(uses):
        strand, time = first.event.strand, first.event.time
        before, latest[strand] = latest.get(strand), first.access
        is_mid_loop = before is not None and before.verb == first.access.verb == Verb.ITERATES
        met: set[tuple[int, str]] = set()
        for second, certain, likely in uses[index + 1 :]:
            event = second.event
            if event.strand == strand or first.access.mode == second.access.mode == "read":
                continue
            if awaits.is_bookkeeping(first.event, event):
                continue
            if certain.get(strand, 0.0) < time and (event.strand, event.site) not in met:
                met.add((event.strand, event.site))
                is_synchronised = likely.get(strand, 0.0) >= time
                yield Conflict(first, second, is_synchronised, before is not None, is_mid_loop)


def find_conflicts(trace: Trace) -> list[Conflict]:
    return trace.derived(_find_conflicts)


def _find_conflicts(trace: Trace) -> list[Conflict]:
    shared = [
        uses
        for uses in _uses(trace).values()
        if any(one.use.event.strand != uses[0].use.event.strand for one in uses)
        and any(one.use.access.mode != "read" for one in uses)
    ]
    conflicts: list[Conflict] = []
    for uses in sorted(shared, key=len):
        if len(conflicts) < _MOST_CONFLICTS:
            conflicts += _pairs(uses)
    return conflicts
