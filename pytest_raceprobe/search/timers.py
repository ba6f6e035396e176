"""Reads a trace's timers: who is counted on to be in time for each, and what a pause outlasted."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.tasks import thread_of
from pytest_raceprobe.model.trace import Event, Timer, Trace, Wait
from pytest_raceprobe.search import interest, orders

POLLING_ROUNDS = 3  # a timer that expires this often in a row is a loop's
_MOST_TIMERS, _MOST_VICTIMS, _CHANGES_PER_VICTIM = 24, 6, 3
# Factors of a chance's worth.
_TESTS_TIMER, _OWN_TIMER = 4.0, 1.5  # other timers than the test's are mostly housekeeping
_DIRECT = 2.0  # the test itself sleeps or waits, and not something that it calls
_MAINS_TIMER = 2.0  # the test's own thread is the one that goes on to check
TESTS_OWN_WORTH = _TESTS_TIMER * _DIRECT
_POLLING = 0.2  # the next round makes up for a missed one
_OWN_LINE = 1.5
_WAKES = 2.0  # the change ends somebody's wait
_AFTER_WAKING = 4.0  # it has said "ready", and the timer is to cover the rest
_WEAK_CHANGE = 0.5
_BEFORE_CHECKED = 3.0  # the actor has yet to write what the test's asserts read
_OWN_LATENESS = 1.2  # after an actor's own sleep or reading, where no deadline is known
_AT_START = 1.1  # beside that actor's best, since the most lateness misses all nearer deadlines


class Chance(NamedTuple):
    """A statement before which an actor could be too late."""

    event: Event
    seconds: float | None  # how late it must be, where a deadline tells
    worth: float
    is_own: bool = False  # the timer is the actor's own
    limit: str | None = None  # the key of the timer that is to run out, if it can end early
    # Keeps the timer's actor from its wait until the late one has come this far, as it had here.
    head_start: Pause | None = None

    def pause(self, seconds: float) -> Pause:
        actor, place = orders.literal(self.event.actor), self.event.place
        return Pause(actor=actor, at=place.site, visit=place.visit, ms=round(1000 * seconds, 1))


def chances(trace: Trace) -> list[Chance]:
    """List the places at which lateness may miss a timer, the likeliest first."""
    strands: dict[int, list[Event]] = {}
    for event in trace.events:
        if event.site:
            strands.setdefault(event.strand, []).append(event)
    best: dict[object, Chance] = {}
    aimed = list(_of_others(trace, strands))
    # A wait that was over before it began shows no limit until an actor is late, so all are tried.
    starts = []
    for kin, event in list(_at_starts(trace, strands).items())[: 2 * _MOST_VICTIMS]:
        worths = [one.worth for one in aimed if orders.kin(one.event.actor) == kin]
        starts.append(Chance(event, None, _AT_START * max(worths, default=1.0)))
    for chance in (*aimed, *starts, *_of_its_own(trace, strands)):
        key = (chance.event.actor, chance.event.place, chance.seconds and round(chance.seconds, 1))
        if key not in best or best[key].worth < chance.worth:
            best[key] = chance
    return sorted(best.values(), key=lambda chance: -chance.worth)


def is_own(timer: Timer, trace: Trace) -> bool:
    """Whether the user's code set it, itself or through a library."""
    return timer.via is not None or any(
        point.is_own and point.file == timer.where[0] for point in trace.points.values()
    )


def _weight(timer: Timer, trace: Trace, rounds: int) -> float:
    is_the_tests = (timer.via or timer.where)[0] in trace.test_files
    value = _TESTS_TIMER if is_the_tests else _OWN_TIMER if is_own(timer, trace) else 1.0
    value *= _DIRECT if timer.where[0] in trace.test_files else 1.0
    value *= _MAINS_TIMER if thread_of(timer.actor) == "main" else 1.0
    return value * (_POLLING if rounds >= POLLING_ROUNDS else 1.0)


def _likeliest(timers: list[Timer], trace: Trace) -> list[tuple[Timer, float]]:
    """Take the first and the last of each line's."""
    rounds = Counter((one.actor, one.key) for one in timers if one.has_expired)
    first = {(one.actor, one.key): one for one in reversed(timers)}
    last = {(one.actor, one.key): one for one in timers}
    chosen = sorted({*first.values(), *last.values()})
    weighed = [(one, _weight(one, trace, rounds[one.actor, one.key])) for one in chosen]
    return sorted(weighed, key=lambda pair: -pair[1])[:_MOST_TIMERS]


def _of_others(trace: Trace, strands: dict[int, list[Event]]) -> Iterator[Chance]:
    waits = [one for one in trace.timers if not one.is_reading]
    for timer, weight in _likeliest(waits, trace):
        deadline = timer.began + timer.seconds
        # What was done before its previous sleep ended was counted on by that one.
        earlier = (one for one in waits if one.strand == timer.strand and one.key != timer.key)
        sleeps = (one for one in earlier if one.has_expired and one.ended <= timer.began)
        since = max((one.ended for one in sleeps), default=0.0)
        victims = [
            [one for one in events if since <= one.time < min(timer.ended, deadline)]
            for strand, events in strands.items()
            if strand != timer.strand
        ]
        victims = sorted(filter(None, victims), key=lambda events: -events[-1].time)
        for events in victims[:_MOST_VICTIMS]:
            for event, value in _decisive(events, timer, trace):
                held = (one for one in trace.waits if one.strand == event.strand)
                held = (one for one in held if timer.began < one.began + one.seconds <= event.time)
                seconds = deadline - event.time + sum(one.seconds for one in held)
                value *= _BEFORE_CHECKED if interest.has_yet_to_write(event, trace) else 1.0
                chance = Chance(event, seconds, weight * value / (1 + seconds))
                if timer.kind == "limit" and (
                    pause := head_start(event.strand, event.time, timer, trace)
                ):
                    chance = chance._replace(limit=timer.key, head_start=pause)
                yield chance


def head_start(strand: int, since: float, timer: Timer, trace: Trace) -> Pause | None:
    """Hold a timer's actor before its wait, until `strand` has come as far as it had by `since`."""

    def last_statement(strand: int, before: float) -> Event | None:
        events = reversed(trace.derived(_statements).get(strand, ()))
        return next((one for one in events if one.time < before), None)

    waits, ahead = last_statement(timer.strand, timer.began), last_statement(strand, since)
    if waits is None or ahead is None:
        return None
    return orders.waiting_for(orders.giving_way(waits.actor, waits.place), waits, ahead, trace)


def _statements(trace: Trace) -> dict[int, list[Event]]:
    by_strand: dict[int, list[Event]] = {}
    for event in trace.events:
        if event.site and event.phase == "start":
            by_strand.setdefault(event.strand, []).append(event)
    return by_strand


def _decisive(events: list[Event], timer: Timer, trace: Trace) -> Iterator[tuple[Event, float]]:
    """Yield an actor's first statement, the first after its last wake-up, and its last changes."""
    starts = [one for one in events if one.phase == "start"]
    own = [one for one in starts if trace.point(one.site).is_own]
    for event in (own or starts)[:1]:
        yield event, _WAKES * (_OWN_LINE if own else 1.0)
    sends = [one for one in events if any(use.mode == "send" for use in one.accesses)]
    for woke in [one for one in sends if one.time < timer.began][-1:]:
        for event in [one for one in own or starts if one.time > woke.time][:1]:
            yield event, _AFTER_WAKING
    changes: dict[str, tuple[Event, float]] = {}
    for event in reversed(events):
        uses = [one for one in event.accesses if one.mode in ("write", "send")]
        if uses and len(changes) < 3 * _CHANGES_PER_VICTIM:
            value = _WAKES if any(one.mode == "send" for one in uses) else 1.0
            value *= _WEAK_CHANGE if all(one.is_weak for one in uses) else 1.0
            value *= _OWN_LINE if trace.point(event.site).is_own else 1.0
            changes.setdefault(event.site, (event, value * 4 / (5 + len(changes))))
    yield from sorted(changes.values(), key=lambda pair: -pair[1])[:_CHANGES_PER_VICTIM]


def _of_its_own(trace: Trace, strands: dict[int, list[Event]]) -> Iterator[Chance]:
    """A deadline that is kept by reading the clock shows only in the readings."""
    readings = [one for one in trace.timers if one.is_reading]
    last_reading = max((one.began for one in readings), default=0.0)
    timers = [one for one in trace.timers if one.kind != "limit" and one.began < last_reading]
    timers = [one for one in timers if one.is_reading or one.has_expired]
    spans = {}  # of a sleep, or from a reading to its strand's next
    for timer, weight in _likeliest([one for one in timers if is_own(one, trace)], trace):
        later = (one for one in readings if one.strand == timer.strand and one.began > timer.began)
        ended = next(later, timer).began if timer.is_reading else timer.ended
        is_measured = timer.is_reading and ended > timer.began
        spans[timer, weight] = ended - timer.began if is_measured else timer.seconds
    for (timer, weight), span in spans.items():
        since = timer.began if timer.is_reading else timer.ended
        starts = [one for one in strands.get(timer.strand, ()) if one.phase == "start"]
        own = (one for one in starts if one.time > since and trace.point(one.site).is_own)
        if (event := next(own, None)) is not None:
            # What takes long by itself has used up most of whatever limit it lies within.
            alike = (one for (other, _), one in spans.items() if other.where == timer.where)
            share = span / (max(alike) or 1.0)
            yield Chance(
                event, None, weight * _OWN_LATENESS * (1 + share + min(span, 1.0)), is_own=True
            )


def _at_starts(trace: Trace, strands: dict[int, list[Event]]) -> dict[str, Event]:
    """Find each kind of actor's first statement. To be late there is to be late for everything."""
    firsts: dict[str, Event] = {}
    for events in strands.values():
        starts = [one for one in events if one.phase == "start" and one.actor != "main"]
        own = [one for one in starts if trace.point(one.site).is_own]
        for event in (own or starts)[:1]:
            firsts.setdefault(orders.kin(event.actor), event)
    return firsts


def expired_during(wait: Wait, trace: Trace) -> list[Timer]:
    """List those that fell due during a pause. One of a loop that was stalled ends only later."""
    ended = wait.began + wait.seconds
    return [one for one in trace.timers if one.has_expired and wait.began < one.due <= ended]


def is_proof(wait: Wait, until: str | None, trace: Trace) -> bool:
    """Whether a pause that waited in vain shows that its order can't come about.

    It doesn't if some actor was only asleep, and would have gone on by itself.
    """
    if wait.ending != "idle":
        return False
    ended = wait.began + wait.seconds
    awaited = {one.strand for one in trace.events if one.site == until and one.time > ended}
    rounds = Counter((one.strand, one.key) for one in expired_during(wait, trace))
    for timer in trace.timers:
        is_asleep = timer.kind == "sleep" or timer.has_expired
        if is_asleep and timer.began < ended < timer.ended and timer.strand != wait.strand:
            same = (
                one for one in trace.timers if (one.strand, one.key) == (timer.strand, timer.key)
            )
            # A loop that really waits for the held actor ends soon after that has gone on.
            goes_on = sum(one.began > ended for one in same) > POLLING_ROUNDS
            if timer.strand in awaited and (goes_on or not rounds[timer.strand, timer.key]):
                return False
            if not rounds[timer.strand, timer.key] and timer.has_expired:
                return False
    return True
