"""The ways to turn each conflict round, and how promising each is."""

import math
from collections.abc import Container, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from pytest_raceprobe.model import sites, tasks
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.trace import Event, Place, Trace, Verb
from pytest_raceprobe.search import awaits, interest, orders
from pytest_raceprobe.search.conflicts import Conflict

_MOST_CONFLICTS = 150  # the likeliest of one trace
# Accesses that came close together are the likelier to swap by themselves (TSVD, SOSP 2019).
_NEAR_SECONDS = 0.1
# Removals and renames cause races more often, so they rank higher. Two threads that call
# collectives on one group are a bug in any order.
_TELLING = {Verb.TAKES_FROM: 1.4, Verb.REMOVES: 1.4, Verb.RENAMES: 1.4, Verb.CALLS_COLLECTIVE: 6.0}

# Factors of a conflict's promise. They only order the trials: every conflict has its turn.
_IN_A_LIBRARY = 0.6  # libraries are better tested than the code that uses them
_WEAK = 0.25  # the resource may have been mistaken for another
# Ranks share few things, so these come before anything within one. Nor are they put last for
# seeming synchronised, as all pipes count as one.
_BETWEEN_RANKS = 40.0
_NAMED_OUTSIDE = ("path", "listing", "store key")
_LOCK_INVERSION = 8.0  # the other order is a deadlock for sure
_LOCK_TURN = 0.03  # a lock is there to make either order right
_BOTH_ADD = 0.3  # both items get in, whichever is first
_ALIKE, _SAME_LINE = 0.5, 0.25  # to swap two accesses that do the same changes little
_COMMON_LOCK = 0.4  # the author has thought of this pair
_LATER_VISIT = 0.85  # a first visit is the easiest to find again
_MID_LOOP = 3.0  # a container that changes while it's walked nearly always raises
_CHECK_THEN_ACT = 2.0  # what the strand saw before may no longer hold
_SYNCHRONISED = 0.05  # a message seems to forbid the other order
_MIDWAY = 1.5  # the held strand's work is then half done
_WHOLE_SWAP = 0.6  # two copies of one actor only change places
# Factors of each way to hold a strand.
_UNTIL_ACCESS = 0.9  # after giving way, which shows how far the others can get
_TIMER_STARTS_LATE = 0.8  # it needs a sleep, which is the weaker proof
_BEFORE_STORE, _WITHIN_UPDATE = 2.0, 1.6  # inside a line that reads a resource and then changes it
_WITHIN_LINE = 0.1  # inside any other line
_ONE_OF_A_CROWD = 0.25  # another copy can stand in for the held one


class Flip(NamedTuple):
    """One pause that should make the second access of a conflict come first."""

    pause: Pause
    promise: float
    gap: float  # seconds by which the second access came later
    lines: frozenset[str]


def promise(conflict: Conflict, trace: Trace) -> float:
    """Rate a conflict. Most races are a read on the wrong side of a write, in the user's code."""
    (first, earlier), (second, later) = conflict.first, conflict.second
    value = max(interest.factor(one.event, one.access.resource, trace) for one in conflict[:2])
    for event, access in (conflict.first, conflict.second):
        value *= 1.0 if trace.point(event.site).is_own or access.is_external else _IN_A_LIBRARY
        value *= _WEAK if access.is_weak else 1.0
        value /= math.sqrt(event.visit) if event.visit > 2 else 1.0
    if earlier.mode == "lock":
        value *= _LOCK_INVERSION if _is_inversion(conflict, trace) else _LOCK_TURN
    elif (earlier.mode, earlier.verb, earlier.method) == (later.mode, later.verb, later.method):
        value *= _BOTH_ADD if earlier.verb is Verb.ADDS_TO else 1.0
        value *= _SAME_LINE if first.site == second.site and not earlier.is_external else _ALIKE
    if {lock for lock, _ in first.locks} & {lock for lock, _ in second.locks}:
        value *= _COMMON_LOCK
    value *= _BETWEEN_RANKS if is_between_ranks(conflict) else 1.0
    value *= _TELLING.get(later.verb, 1.0)
    value *= 1.0 if first.visit == 1 else _LATER_VISIT
    value *= _MID_LOOP if conflict.is_mid_loop else 1.0
    value *= _CHECK_THEN_ACT if conflict.follows_own_use else 1.0
    value *= _SYNCHRONISED if conflict.is_synchronised else 1.0
    return value / (1 + math.log1p((second.time - first.time) / _NEAR_SECONDS))


def is_between_ranks(conflict: Conflict) -> bool:
    """Whether two ranks use one file, key or port."""
    (first, earlier), (second, later) = conflict.first, conflict.second
    kind = earlier.resource[0] if type(earlier.resource) is tuple and earlier.resource else None
    ranks = {orders.rank_of(first.actor), orders.rank_of(second.actor)} - {None}
    is_named = kind in _NAMED_OUTSIDE or Verb.BINDS in (earlier.verb, later.verb)
    return is_named and len(ranks) == 2 and not (earlier.is_weak and later.is_weak)


def _is_inversion(conflict: Conflict, trace: Trace) -> bool:
    """Whether the two strands take two locks in opposite orders."""
    (first, taken), (second, _) = conflict.first, conflict.second
    held = {lock for lock, _ in first.locks}
    return (
        bool(held)
        and taken.resource not in held
        and any(
            access.mode == "lock" and access.resource in held
            for event in trace.events
            if event.strand == second.strand
            and any(lock == taken.resource for lock, _ in event.locks)
            for access in event.accesses
        )
    )


def _outside_locks(conflict: Conflict, trace: Trace) -> Place | None:
    """Where the first strand took a lock that the second needs. Held later, it would block it."""
    first, second = conflict.first.event, conflict.second.event
    if not first.locks or conflict.first.access.mode == "lock":
        return None
    needed = {
        lock
        for event in trace.events
        if event.strand == second.strand and first.time <= event.time <= second.time
        for lock, _ in event.locks
    }
    return _outermost(first, needed)


def _outermost(event: Event, locks: Container[Hashable]) -> Place | None:
    return next((place for lock, place in event.locks if lock in locks), None)


def keeping(conflict: Conflict, trace: Trace) -> Pause | None:
    """The opposite of a flip: a pause that makes the conflict come out as it did."""
    first, second = conflict.first.event, conflict.second.event
    if awaits.share_a_loop(first, second):
        if (wake := awaits.wake_before(second, first, trace)) is None:
            return None
        hold = awaits.holding(wake)
    else:
        outside = _outermost(second, dict(first.locks))
        hold = orders.giving_way(second.actor, outside or orders.place_before(second, trace))
    return orders.waiting_for(hold, second, first, trace)


def flips(conflicts: Iterable[Conflict], trace: Trace) -> Iterator[Flip]:
    if not (conflicts := list(conflicts)):
        return
    # Holding a strand at its first conflict with another only swaps the two whole.
    starts: dict[tuple[int, int], float] = {}
    for one in sorted(conflicts, key=lambda one: -one.first.event.time):
        if one.first.access.mode != "lock" and not one.first.access.is_weak:
            starts[one.first.event.strand, one.second.event.strand] = one.first.event.time

    def worth(conflict: Conflict) -> float:
        first, second = conflict.first.event, conflict.second.event
        if first.time > starts.get((first.strand, second.strand), first.time):
            return promise(conflict, trace) * (1.0 if conflict.follows_own_use else _MIDWAY)
        are_alike = orders.family(first.actor) == orders.family(second.actor)
        return promise(conflict, trace) * (_WHOLE_SWAP if are_alike else 1.0)

    ranked = sorted(((worth(one), one) for one in conflicts), key=lambda pair: -pair[0])
    crowds = trace.derived(orders.crowds)
    for value, conflict in ranked[:_MOST_CONFLICTS]:
        first, second = conflict.first.event, conflict.second.event
        for pause, share in _pauses(conflict, first, second, trace):
            flip = Flip(pause, value * share, second.time - first.time, conflict.lines)
            name = orders.family(first.actor)
            is_its_own = pause.actor == orders.literal(first.actor)
            if is_its_own and name in crowds and name != orders.family(second.actor):
                # Any one of them could stand in for the held one.
                yield flip._replace(pause=orders.for_family(pause, first.actor, trace))
                flip = flip._replace(promise=flip.promise * _ONE_OF_A_CROWD)
            yield flip


def _pauses(
    conflict: Conflict, first: Event, second: Event, trace: Trace
) -> Iterator[tuple[Pause, float]]:
    if awaits.share_a_loop(first, second):
        if (wake := awaits.wake_before(first, second, trace)) is not None:
            yield awaits.holding(wake), 1.0
            yield orders.waiting_for(awaits.holding(wake), first, second, trace), _UNTIL_ACCESS
            if late := awaits.starting_late(wake, second.time - first.time, trace):
                yield late, _TIMER_STARTS_LATE
        return
    outside = _outside_locks(conflict, trace)
    loose = orders.giving_way(first.actor, outside or orders.place_before(first, trace))
    if awaits.is_await(first.actor, loose.at, trace):
        loose = replace(loose, actor=orders.literal(tasks.thread_of(first.actor)))
    # The other strand runs on for as long as it can, or stops right after its access.
    yield loose, 1.0
    yield orders.waiting_for(loose, first, second, trace), _UNTIL_ACCESS
    if outside is None and first.phase == "start":
        # A line that reads a resource and then changes it has a window of its own.
        resource = conflict.first.access.resource
        modes = {access.mode for access in first.accesses if access.resource == resource}
        if len(modes) > 1 and conflict.first.access.is_external:
            yield replace(loose, at=sites.moment(first.site, sites.STORE)), _BEFORE_STORE
        for site in reversed(trace.point(first.site).inside[:-1][-3:]):
            yield replace(loose, at=site), _WITHIN_UPDATE if len(modes) > 1 else _WITHIN_LINE
