"""Finds the resource that a failure is about, from what the failing statement read."""

from collections.abc import Hashable, Iterator, Sequence

from pytest_raceprobe.explain import places
from pytest_raceprobe.model.trace import STRAND_BITS, Access, Event, Trace, Verb
from pytest_raceprobe.search.conflicts import Conflict, Touching, find_conflicts
from pytest_raceprobe.search.flips import promise

_OF_PRIMITIVES = (Verb.CALLS, Verb.LOOKS_AT, Verb.CALLS_MOCK)


def checked(trace: Trace) -> set[Hashable]:
    """Return the resources that the failing statement used, itself or through its calls."""
    return trace.derived(_checked)


def _checked(trace: Trace) -> set[Hashable]:
    uses = (access for event in _within_failing(trace) for access in event.accesses)
    return {one.resource for one in uses if one.mode in ("read", "write") and not one.is_weak}


def _within_failing(trace: Trace) -> Iterator[Event]:
    """That includes the jobs and tasks that it started."""
    failing = trace.failing
    strands = {failing.strand} if failing else set()
    for event in trace.events if failing else ():
        if failing and event.time >= failing.time:
            if not event.site and any(
                one.mode == "follow" and one.resource in strands for one in event.accesses
            ):
                strands.add(event.strand)
            elif event.strand in strands and event.site:
                yield event


def is_checked(conflict: Conflict, trace: Trace) -> bool:
    is_weak = conflict.first.access.is_weak or conflict.second.access.is_weak
    return conflict.first.access.resource in checked(trace) and not is_weak


def is_in_plumbing(conflict: Conflict, trace: Trace) -> bool:
    """Whether it's over a field of the standard library's, which is seldom where a race is."""
    return all(
        places.is_plumbing(event, trace)
        and not (access.is_external or access.verb in _OF_PRIMITIVES)
        for event, access in (conflict.first, conflict.second)
    )


def too_early(trace: Trace, surveys: Sequence[Trace]) -> tuple[Conflict, Trace] | None:
    """Find a read of the failing statement's that came before the write that it needed.

    Returns the pair, and the trace that has the write. That is a passing one's if the failure
    ended the trial first.
    """
    held = {wait.strand for wait in trace.waits}
    # All that another process goes on to do waits with it, in any thread or task.
    held_processes = {strand >> STRAND_BITS for strand in held}
    held_processes -= {trace.failing.process} if trace.failing else set()
    within = set(_within_failing(trace))
    conflicts = [
        one
        for one in find_conflicts(trace)
        if one.first.event in within
        if one.second.event.strand in held or one.second.event.process in held_processes
        if one.first.access.mode == "read" and is_checked(one, trace)
    ]
    if conflicts:
        return max(conflicts, key=lambda one: _rank(one, trace)), trace
    reads = {
        key: Touching(event, access)
        for event in sorted(within, key=lambda event: event.time)
        for access in event.accesses
        if access.mode == "read" and not access.is_weak
        for key in _keys(event, access)
    }
    done = {
        key
        for event in trace.events
        for access in event.accesses
        if access.mode == "write"
        for key in _keys(event, access)
    }
    missed = [
        (one._replace(first=read, second=one.first), survey)
        for survey in surveys
        for one in find_conflicts(survey)
        for (event, write), later in [(one.first, one.second)]
        for read in [reads[key] for key in _keys(*later) if key in reads][:1]
        if write.mode == "write" and not write.is_weak and event.actor != read.event.actor
        if done.isdisjoint(_keys(event, write))
    ]
    held_actors = {wait.actor.partition("/")[0] for wait in trace.waits}

    def worth(pair: tuple[Conflict, Trace]) -> tuple[bool, bool, float]:
        read, write = pair[0].first.event, pair[0].second.event
        return not is_in_plumbing(*pair), write.actor.partition("/")[0] in held_actors, read.time

    sound = [pair for pair in missed if not is_in_plumbing(*pair)]
    unfinished = None if sound else _half_written(trace, within, held_processes)
    return (unfinished, trace) if unfinished else max(missed, key=worth, default=None)


def _half_written(trace: Trace, within: set[Event], held: set[int]) -> Conflict | None:
    """Find a file that a process had just opened when it was held. Native code may write it."""
    for conflict in find_conflicts(trace):
        (opening, write), (reading, read) = conflict.first, conflict.second
        is_pair = write.verb is Verb.WRITES_FILE and read.mode == "read" and not read.is_weak
        if not (is_pair and reading in within and opening.process in held):
            continue
        meanwhile = (
            access
            for event in trace.events
            if event.process == opening.process and opening.time < event.time < reading.time
            for access in event.accesses
        )
        waits = (one for one in trace.waits if one.strand >> STRAND_BITS == opening.process)
        is_held = any(opening.time < one.began < reading.time for one in waits)
        if is_held and not any(access.is_external for access in meanwhile):
            return conflict._replace(first=conflict.second, second=conflict.first)
    return None


def as_surveyed(side: Touching, trace: Trace, surveys: Sequence[Trace]) -> tuple[Touching, Trace]:
    """Find the same access in a survey, which has the calls that a lighter recording leaves out."""
    keys = set(_keys(*side))
    alike = (
        (Touching(event, access), survey)
        for survey in surveys
        for event in survey.events
        if event.place == side.event.place
        for access in event.accesses
        if (access.mode, access.is_weak) == (side.access.mode, side.access.is_weak)
        if keys.intersection(_keys(event, access))
    )
    return next(alike, (side, trace))


def _keys(event: Event, access: Access) -> list[Hashable]:
    """How an access is known in another run. A file may have a new name in each."""
    by_name = (event.actor, event.site, access.label)
    return [by_name, (event.actor, event.place, access.verb)] if access.is_external else [by_name]


def turned_round(trace: Trace, surveys: Sequence[Trace]) -> Conflict | None:
    """Find a conflict that came the other way in passing runs. Neither side need be held."""

    def sides(conflict: Conflict) -> list[tuple[str, str, int, str]]:
        return [
            (event.actor, event.site, event.visit, access.label) for event, access in conflict[:2]
        ]

    usual = {tuple(sides(one)) for survey in surveys for one in find_conflicts(survey)}
    began = min((wait.began for wait in trace.waits), default=0.0)
    turned = [
        one
        for one in find_conflicts(trace)
        if tuple(reversed(sides(one))) in usual and tuple(sides(one)) not in usual
        if one.second.event.time > began and one.first.access.mode != "lock"
        if not (one.first.access.is_weak or one.second.access.is_weak or is_in_plumbing(one, trace))
    ]
    return max(turned, key=lambda one: (is_checked(one, trace), promise(one, trace)), default=None)


def _rank(conflict: Conflict, trace: Trace) -> tuple[bool, float]:
    return not is_in_plumbing(conflict, trace), promise(conflict, trace)
