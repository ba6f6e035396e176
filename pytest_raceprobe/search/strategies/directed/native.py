"""Makes one native thread as late as it can be: for the other threads, or for its process's exit.

What such a thread touches can't be seen. So it's held at each of its moments, until nobody else can
go on, and the explaining finds out which hold mattered.
"""

from collections import Counter
from collections.abc import Iterator
from random import Random

from pytest_raceprobe.model import sites
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.trace import NativeEvent, Trace
from pytest_raceprobe.search import native_work, orders
from pytest_raceprobe.search.knowledge import Knowledge, Lesson
from pytest_raceprobe.search.strategy import Strategy

# A hold takes some 20 ms to end, so one trial has time for about this many.
_HOLDS_IN_A_TRIAL = 30
_MOST_STRETCHES = 8  # of one thread's work: its first and its last ones
_NAP_SECONDS = 0.05  # the others are still on their way while they sleep this long
_LATER_SHARE = 1.0


class Native(Strategy):
    """Surveys the native threads, if a process has any. Then it tries each kind of thread in all
    processes at once, and only after that each thread by itself, at one kind of moment."""

    name, share = "native", 10.0

    def __init__(self, knowledge: Knowledge) -> None:
        super().__init__(knowledge)
        self._has_threads = self._has_surveyed = False
        self._first: list[Pause] = []
        self._later: list[Pause] = []

    def observe(self, lesson: Lesson) -> None:
        trace = lesson.attempt.trace
        self._has_threads |= trace.has_native_threads
        if lesson.attempt.schedule.records == "native":
            first, later = _candidates(trace)
            self._first, self._later = first, [pause for pause in later if pause not in first]

    def propose(self, rng: Random) -> Schedule | None:
        if self._has_threads and not self._has_surveyed:
            self._has_surveyed = True
            return Schedule(records="native")
        if self._first:
            pause = self._first.pop(0)
        elif self._later:
            self.share = _LATER_SHARE
            pause = self._later.pop(rng.randrange(len(self._later)))
        else:
            return None
        # An exit takes as long as it takes, so it has the time of a pinned pause.
        is_for_exit = pause.until in sites.ENDINGS
        return (
            Schedule((pause,)) if is_for_exit else self.knowledge.schedule(pause, gap=_NAP_SECONDS)
        )


def _candidates(trace: Trace) -> tuple[list[Pause], list[Pause]]:
    by_actor: dict[str, list[NativeEvent]] = {}
    counts = Counter((event.strand, event.actor) for event in trace.native)
    names = {event.strand: event.actor for event in trace.native}
    for event in trace.native:
        # Most threads name themselves first of all, and can as well be held then.
        is_named_at_once = (
            event.actor != names[event.strand] and counts[event.strand, event.actor] == 1
        )
        if event.moment in sites.NATIVE_MOMENTS and not is_named_at_once:
            by_actor.setdefault(event.actor, []).append(event)
    kinds: dict[str, list[NativeEvent]] = {}  # each with the events of its busiest thread
    for actor, events in sorted(by_actor.items(), key=lambda item: -len(item[1])):
        kinds.setdefault(_kind(actor), events)
    # A thread that takes its work straight from Python is the likeliest to race with it.
    ranked = sorted(kinds.items(), key=lambda item: -_share_of_new_work(item[1]))
    first = [
        pause
        for kind, events in ranked
        for pause in (
            *list(_giving_way(f"*/{kind}*", sites.ANY_MOMENT, events, trace))[:1],
            *_outliving(sites.ANY_MOMENT, events, trace),
        )
    ]
    first += [
        pause
        for kind, events in ranked
        for pause in list(_giving_way(f"*/{kind}*", sites.ANY_MOMENT, events, trace))[1:]
    ]
    later: list[Pause] = []
    for actor, events in by_actor.items():
        for moment in dict.fromkeys(event.moment for event in events):
            alike = [event for event in events if event.moment == moment]
            later += _giving_way(orders.literal(actor), moment, alike, trace)
            later += _outliving(moment, alike, trace)
    return first, later


def _kind(actor: str) -> str:
    """A glob's beginning for the name that a pool's threads share, without their numbers."""
    name = actor.rpartition("/")[2]
    return orders.literal(name.rstrip("0123456789") or name)


def _share_of_new_work(events: list[NativeEvent]) -> float:
    return sum(event.is_new_work for event in events) / len(events)


def _from(
    index: int, moment: str, events: list[NativeEvent], trace: Trace
) -> tuple[str, int | None]:
    """Return a site and a visit that take in the events from this one on."""
    event = events[max(0, index)]
    # It's seen a little late, by when its process may have gone on to the next line.
    lines = native_work.statements_before(event.time, event.strand, trace)[1:2] if index > 0 else []
    return (
        (sites.native(moment, lines[0].site), lines[0].visit)
        if lines
        else (sites.native(moment), None)
    )


def _giving_way(
    actor: str, moment: str, events: list[NativeEvent], trace: Trace
) -> Iterator[Pause]:
    starts = list(range(0, len(events), _HOLDS_IN_A_TRIAL))
    del starts[_MOST_STRETCHES // 2 : -_MOST_STRETCHES // 2]
    for at, visit in dict.fromkeys(_from(index, moment, events, trace) for index in starts):
        yield Pause(actor=actor, at=at, visit=visit, until=sites.IDLE)


def _outliving(moment: str, events: list[NativeEvent], trace: Trace) -> Iterator[Pause]:
    """Yield holds of a thread's last work until its process's end, if nothing ends it before."""
    last = events[-1]
    ended = next(
        (one.time for one in trace.native if (one.strand, one.moment) == (last.strand, "end")), None
    )
    for ending in trace.endings:
        if ending.process == last.process and (ended is None or ended > ending.time):
            at, visit = _from(len(events) - _HOLDS_IN_A_TRIAL, moment, events, trace)
            actor, by = orders.literal(last.actor), orders.literal(ending.actor)
            yield Pause(actor=actor, at=at, visit=visit, until=ending.site, by=by)
