"""Picks the two uses of a resource that a failure is about.

Each source only proposes candidates. One is dropped if passing runs have its order too, or if it
can't have reached the failure. The rest stand under one ranking, `_rank`, which
benchmarks/stories.py scores on recorded traces.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from math import inf
from typing import NamedTuple

from pytest_raceprobe.explain import places
from pytest_raceprobe.explain.passing_runs import came_in_order
from pytest_raceprobe.explain.windows import Window
from pytest_raceprobe.model.trace import STRAND_BITS, Access, Event, Trace, Verb
from pytest_raceprobe.search import awaits
from pytest_raceprobe.search.conflicts import Conflict, Touching, find_conflicts
from pytest_raceprobe.search.failing_statement import events_within, resources_checked
from pytest_raceprobe.search.flips import promise

_OF_PRIMITIVES = (Verb.CALLS, Verb.LOOKS_AT, Verb.CALLS_MOCK)
_MOST_CHECKED = 40  # of the best candidates, against the passing runs


class Candidate(NamedTuple):
    """Two uses, in the order in which the failing run had them."""

    conflict: Conflict
    later_trace: Trace  # which has the second: a passing one, if the failure ended the trial first
    window: Window | None = None  # the pause across which they came
    awaited: Event | None = None  # what that pause waited for
    is_needed: bool = False  # the failing statement used the resource
    is_of_the_held: bool = True  # the second was held, or its process was
    interrupted: Touching | None = None  # the second's own use of it just before the first
    is_only_between: bool = False  # passing runs have the two in this order, but not all three

    @property
    def is_weak(self) -> bool:
        is_weak = self.conflict.first.access.is_weak or self.conflict.second.access.is_weak
        return is_weak and not _takes_folder_away(self.conflict)

    @property
    def is_in_plumbing(self) -> bool:
        return is_in_plumbing(self.conflict, self.later_trace)

    @property
    def pauses_lines(self) -> int:
        """How many of the two lines of its pause it's part of."""
        statements = (self.awaited, self.window.held) if self.window else ()
        sides = (self.conflict.first.event, self.conflict.second.event)
        return sum(any(is_part_of(side, one) for side in sides) for one in statements)

    @property
    def is_sound(self) -> bool:
        """Whether there is a reason to name it, other than that the failing statement used it."""
        if self.is_in_plumbing or self.window is None:
            return not (self.is_in_plumbing or self.is_weak)
        # All that a task does up to its next `await` follows from the one at which it was held.
        wait = self.window.wait
        is_at_await = awaits.is_await(wait.actor, wait.site, self.window.trace)
        return self.pauses_lines > self.is_weak or (is_at_await and not self.is_weak)


def _rank(one: Candidate) -> tuple[float, ...]:
    conflict = one.conflict
    if one.window is not None:
        likelihood = one.window.promise(conflict)
    else:  # of two writes that never came, the one for the later read is the nearer to the failure
        is_whole = conflict.first.event.time < conflict.second.event.time
        is_whole &= one.later_trace.failing is not None
        likelihood = (
            promise(conflict, one.later_trace) if is_whole else -1 / conflict.first.event.time
        )
    return (
        one.is_needed and not one.is_in_plumbing,
        one.is_sound,
        one.window is not None,
        one.pauses_lines - one.is_weak,
        one.is_of_the_held,
        likelihood,
    )


def best(
    candidates: Iterable[Candidate], failed: Trace, passing: Sequence[Trace]
) -> Candidate | None:
    worthy = [one for one in candidates if _is_worth_naming(one, failed)]
    for one in sorted(worthy, key=_rank, reverse=True)[:_MOST_CHECKED]:
        first, second = one.conflict.first.event, one.conflict.second.event
        is_whole = one.later_trace.points is failed.points
        before = _own_earlier_use(one.conflict, one.later_trace) if is_whole else None
        if not came_in_order((first, second), passing):
            return one._replace(interrupted=before)
        if before is not None and not came_in_order((before.event, first, second), passing):
            return one._replace(interrupted=before, is_only_between=True)
    return None


def _is_worth_naming(one: Candidate, failed: Trace) -> bool:
    (first, earlier), (second, later) = one.conflict.first, one.conflict.second
    if "write" not in (earlier.mode, later.mode) and (earlier.mode, later.mode) != ("lock", "lock"):
        return False
    if failed.failing is not None and not one.is_needed:
        # An order changes what is read, so nothing comes of one that is read after the failure.
        ended = max(event.time for event in events_within(failed) or [failed.failing])
        if (second if later.mode == "read" and not later.is_weak else first).time > ended:
            return False
    is_near = one.pauses_lines > one.is_weak
    return one.is_sound or is_near or (one.is_needed and not one.is_in_plumbing)


def _own_earlier_use(conflict: Conflict, trace: Trace) -> Touching | None:
    """Find where the overtaken strand had used the resource earlier in the same call."""
    event, change = conflict.second
    uses = [
        Touching(one, access)
        for one in reversed(trace.events if not change.is_weak else ())
        if one.strand == event.strand and one.time < min(event.time, conflict.first.event.time)
        if one.frame == event.frame and one.site
        for access in one.accesses
        if access.resource == change.resource and access.mode in ("read", "write")
    ]
    return min(uses, key=lambda use: use.access.mode != "read", default=None)


def is_part_of(event: Event, statement: Event | None) -> bool:
    if statement is None:
        return False
    return event.strand == statement.strand and statement.place in (event.place, event.via)


def _takes_folder_away(conflict: Conflict) -> bool:
    """Whether a folder is removed or moved, and a path in it is then used."""
    first, second = conflict.first.access, conflict.second.access
    return first.verb in (Verb.REMOVES, Verb.RENAMES) and second.verb is Verb.USES


def is_checked(conflict: Conflict, trace: Trace) -> bool:
    if _takes_folder_away(conflict):
        used = (access.resource for event in events_within(trace) for access in event.accesses)
        return conflict.first.access.resource in used
    is_weak = conflict.first.access.is_weak or conflict.second.access.is_weak
    return conflict.first.access.resource in resources_checked(trace) and not is_weak


def is_in_plumbing(conflict: Conflict, trace: Trace) -> bool:
    """Whether it's over a field of the standard library's, which is seldom where a race is."""
    return all(
        places.is_plumbing(event, trace)
        and not (access.is_external or access.verb in _OF_PRIMITIVES)
        for event, access in (conflict.first, conflict.second)
    )


def across(window: Window, conflicts: Iterable[Conflict], awaited: Event | None) -> list[Candidate]:
    """Propose conflicts that have one side within a pause."""
    trace = window.trace
    return [Candidate(one, trace, window, awaited, is_checked(one, trace)) for one in conflicts]


def elsewhere(trace: Trace, passing: Sequence[Trace]) -> Iterator[Candidate]:
    """Propose orders that a pause led to in some other strand, or later on."""
    held = {wait.strand for wait in trace.waits}
    # All that another process goes on to do waits with it, in any thread or task.
    held_processes = {strand >> STRAND_BITS for strand in held}
    held_processes -= {trace.failing.process} if trace.failing else set()
    within = set(events_within(trace))
    began = min((wait.began for wait in trace.waits), default=inf)
    for one in find_conflicts(trace):
        (first, earlier), (second, _) = one.first, one.second
        is_of_the_held = second.strand in held or second.process in held_processes
        is_too_early = first in within and earlier.mode == "read" and is_of_the_held
        is_too_late = second in within and _takes_folder_away(one)
        if is_too_late or (is_too_early and is_checked(one, trace)):
            yield Candidate(one, trace, is_needed=True)
        elif _is_half_written(one, trace, within, held_processes):
            yield Candidate(one._replace(first=one.second, second=one.first), trace, is_needed=True)
        elif second.time > began and earlier.mode != "lock":
            turned = _sides(one)[::-1]
            if any(turned in survey.derived(_orders_in) for survey in passing):
                yield Candidate(one, trace, is_of_the_held=is_checked(one, trace))
    yield from _writes_that_never_came(trace, passing, within)


def _sides(conflict: Conflict) -> tuple[tuple[str, str, int, str], ...]:
    return tuple((event.actor, event.site, event.visit, use.label) for event, use in conflict[:2])


def _orders_in(trace: Trace) -> set[Hashable]:
    return set(map(_sides, find_conflicts(trace)))


def _writes_that_never_came(
    trace: Trace, passing: Sequence[Trace], within: set[Event]
) -> Iterator[Candidate]:
    """Pair the failing statement's reads with the writes that they follow in a passing run."""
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
    held = {wait.actor.partition("/")[0] for wait in trace.waits}
    for survey in passing if reads else ():
        for one in find_conflicts(survey):
            event, write = one.first
            read = next((reads[key] for key in _keys(*one.second) if key in reads), None)
            if read is None or write.mode != "write" or write.is_weak:
                continue
            if event.actor != read.event.actor and done.isdisjoint(_keys(event, write)):
                conflict, is_held = (
                    one._replace(first=read, second=one.first),
                    event.actor.partition("/")[0] in held,
                )
                yield Candidate(conflict, survey, is_needed=True, is_of_the_held=is_held)


def _is_half_written(conflict: Conflict, trace: Trace, within: set[Event], held: set[int]) -> bool:
    """Whether a process had just opened this file when it was held. Native code may write it."""
    (opening, write), (reading, read) = conflict.first, conflict.second
    is_pair = write.verb is Verb.WRITES_FILE and read.mode == "read" and not read.is_weak
    if not (is_pair and reading in within and opening.process in held):
        return False
    meanwhile = (
        access
        for event in trace.events
        if event.process == opening.process and opening.time < event.time < reading.time
        for access in event.accesses
    )
    waits = (one for one in trace.waits if one.strand >> STRAND_BITS == opening.process)
    is_held = any(opening.time < one.began < reading.time for one in waits)
    return is_held and not any(access.is_external for access in meanwhile)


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
