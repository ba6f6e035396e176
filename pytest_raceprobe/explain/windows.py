"""Reads, from a failing trace, what happened while one actor was held and what it did next."""

from bisect import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import dropwhile
from math import inf

from pytest_raceprobe.model import sites, tasks
from pytest_raceprobe.model.attempt import Attempt
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.trace import STEADY_VISITS, STRAND_BITS, Event, Place, Trace, Verb, Wait
from pytest_raceprobe.search import awaits
from pytest_raceprobe.search.conflicts import Conflict, find_conflicts
from pytest_raceprobe.search.flips import is_between_ranks, promise

_MOST_STATEMENTS = 16  # past this, the runs are spent on those with a conflict


@dataclass(frozen=True)
class Window:
    """One wait, and the statements around it."""

    trace: Trace
    wait: Wait
    held: Event  # the statement that it held back, or was in the middle of
    during: list[Event]  # the others' statements
    after: list[Event]  # the held strand's, from `held` on
    overtaking: list[Conflict]  # an access during the wait, and a later one of the held strand
    overtaken: list[Conflict]  # an earlier one of the held strand, and an access during the wait
    ended: float  # when the held strand went on
    exits: list[Event]  # that had begun by then

    @classmethod
    def of(cls, attempt: Attempt, rule: int) -> "Window | None":
        trace, pause = attempt.trace, attempt.schedule.pauses[rule]
        if (wait := next(iter(telling_waits(trace, rule)), None)) is None:
            return None
        ended = wait.began + wait.seconds
        is_await = awaits.is_await(pause.actor, wait.site, trace)
        if tasks.is_task(wait.actor):
            ended = awaits.resumed(wait, is_await, trace)
        own = [event for event in trace.events if event.strand == wait.strand and event.site]
        line = Place(sites.without_moment(wait.site)[0], wait.visit)
        # The process may have died before the statement could run.
        held = next((event for event in own if event.place == line), None)
        if held is None:
            function = sites.split(wait.site)[:2]
            earlier = (one.via for one in reversed(own) if sites.split(one.site)[:2] == function)
            via = next(earlier, None)
            held = Event(ended, wait.actor, wait.strand, 0, *line, wait.intends, via=via)
            trace = replace(trace, events=sorted([*trace.events, held], key=lambda one: one.time))
        others = [event for event in trace.events if event.strand != wait.strand and event.site]
        # An order may be met before its actor arrives, and the passer has then waited instead.
        awaited = [one for one in others if one.site == pause.until and one.time <= ended]
        began = min([wait.began, *(_operation_began(one, trace) for one in awaited[-1:])])
        during = [event for event in others if began <= event.time <= ended]
        overtaking, overtaken = [], []
        for conflict in find_conflicts(trace):
            first, second = conflict.first.event, conflict.second.event
            if is_await and awaits.are_machinery(first, second):
                continue
            if second.strand == wait.strand and first.time <= ended <= second.time:
                overtaking += [conflict] if first.time >= began else []
            elif first.strand == wait.strand and first.time <= began <= second.time <= ended:
                overtaken.append(conflict)
                overtaking += [_swapped(conflict)] if first.place == line and not is_await else []
        if not during and pause.on == "host":
            # The others were blocked all along: where they stood is what came first.
            during = list({one.strand: one for one in others if one.time < began}.values())
            during = (
                sorted(during, key=lambda event: event.time)[-1:] if wait.seconds > 0.02 else []
            )
        after = [event for event in own if event.time >= ended]
        exits = [
            one
            for one in trace.endings
            if one.site in (sites.EXIT, pause.until) and one.time <= ended
        ]
        return cls(trace, wait, held, during, after, overtaking, overtaken, ended, exits)

    def promise(self, conflict: Conflict) -> float:
        if conflict.first.event.time > conflict.second.event.time:
            conflict = _swapped(conflict)
        return promise(conflict._replace(is_synchronised=False), self.trace)

    def awaited_exit(self, pause: Pause) -> Event | None:
        named = (one for one in self.exits if fnmatchcase(one.actor, pause.by or ""))
        return next((one for one in named if one.site == pause.until), None)

    def awaited(self) -> list[Event]:
        """What the wait may be needed for, in the order in which it was passed."""
        telling = [conflict.first.event for conflict in self.overtaking]
        telling += [conflict.second.event for conflict in self.overtaken]
        # Of each other strand its last line, in the user's code if it got to any.
        last = sorted(self.during, key=lambda event: self.trace.point(event.site).is_own)
        telling += {event.strand: event for event in last}.values()
        # Beside what ranks share, a line within one only shows how far that has got.
        telling = [one.first.event for one in self.overtaking if is_between_ranks(one)] or telling
        statements = self._telling(self.during, telling)
        # Where one rule holds a crowd, it's the others that they wait for.
        crowd = {
            wait.actor
            for wait in self.trace.waits
            if wait.rule == self.wait.rule and wait.kind != "hand over"
        }
        if len(crowd) > 2:
            statements = [one for one in statements if one.actor not in crowd] or statements
        # How often an actor goes round while it polls differs from run to run.
        statements = [one for one in statements if one.visit <= STEADY_VISITS] or statements
        if awaits.is_await(self.wait.actor, self.wait.site, self.trace):
            statements = self._one_of_each_step(statements)
        ends = _ends(self.trace, statements)
        # To wait for what is never passed is only to give way. The last such will do for all.
        named = {(one.first.event.strand, one.first.event.place) for one in self.overtaking}
        stuck = [one for one in statements if ends[one.strand, one.place] == float("inf")]
        stuck = [one for one in stuck if (one.strand, one.place) not in named]
        stuck.sort(key=lambda event: (event.actor != "main", event.time))
        statements = [one for one in statements if one not in stuck[:-1]]
        return sorted(statements, key=lambda event: (ends[event.strand, event.place], event.time))

    def _one_of_each_step(self, statements: list[Event]) -> list[Event]:
        """A task can't be stopped between two awaits, so its likeliest line stands for the rest."""
        worth: dict[tuple[int, Place], float] = {}
        for conflict in (*self.overtaking, *self.overtaken):
            for event in (conflict.first.event, conflict.second.event):
                key = (event.strand, event.place)
                worth[key] = max(worth.get(key, 0.0), self.promise(conflict))
        starts = [step.time for step, _ in awaits.steps(self.trace)]
        best: dict[object, Event] = {}
        # An `await` is passed only in the step after the one that it began in.
        statements = [
            one
            for one in statements
            if (one.strand, one.place) in worth or not self.trace.point(one.site).awaits
        ] or statements
        for event in sorted(statements, key=lambda one: worth.get((one.strand, one.place), 0.0)):
            is_on_loop = awaits.share_a_loop(event, self.held)
            best[(event.strand, bisect(starts, event.time)) if is_on_loop else event] = event
        return list(best.values())

    def later_holds(self, surveys: Sequence[Trace] = ()) -> list[Event]:
        """Where the held strand could wait instead, nearest first."""
        telling = [conflict.second.event for conflict in self.overtaking]
        statements = self._telling(self.after or self._as_surveyed(surveys), telling)
        # Past a collective the ranks are in step again, so there it could fail only by luck.
        meetings = (one.time for one in self.after if _meets_ranks(one))
        met = next(meetings, inf)
        if any(event.time < met for event in telling):
            statements = [one for one in statements if one.time <= met]
        if awaits.is_await(self.wait.actor, self.wait.site, self.trace):
            # An `await` that it only resumes from is the same wait, seen from further in.
            begun = [one for one in statements if one.phase == "start"]
            statements = [one for one in begun if self.trace.point(one.site).awaits]
        return [event for event in statements if event.place != self.held.place]

    def _as_surveyed(self, surveys: Sequence[Trace]) -> list[Event]:
        """What a strand that was killed while held does in a run that passes, until it waits."""
        found: list[Event] = []
        for survey in list(surveys)[:1]:
            own = (one for one in survey.events if one.actor == self.held.actor and one.site)
            for event in dropwhile(lambda one: one.place != self.held.place, own):
                if any(access.mode == "receive" for access in event.accesses):
                    break
                if event.phase == "start" and survey.point(event.site).is_own:
                    found.append(event)
        return found

    def _telling(self, events: list[Event], chosen: Iterable[Event]) -> list[Event]:
        """One event for each statement that is the user's own, or has one of `chosen`."""
        keys = {(event.strand, event.place) for event in chosen}
        found: dict[tuple[int, Place], Event] = {}
        for event in events:
            key = (event.strand, event.place)
            is_own = self.trace.point(event.site).is_own
            if key in keys or (is_own and not event.site.endswith(sites.RETURN_TEXT)):
                found.setdefault(key, event)
        if len(found) > _MOST_STATEMENTS:
            keys.update(list(found)[-_MOST_STATEMENTS // 4 :] if events is self.during else ())
            found = {key: event for key, event in found.items() if key in keys} or found
        return list(found.values())


def telling_waits(trace: Trace, rule: int) -> list[Wait]:
    """List a rule's waits, the likeliest to have mattered first."""
    waits = [one for one in trace.waits if one.rule == rule and one.kind != "hand over"]
    if not (waits and sites.split_native(waits[0].site)[0]):
        return sorted(waits[:8], key=lambda one: -one.seconds)
    own = [one for one in trace.events if one.site and trace.point(one.site).is_own]
    failing = trace.failing

    def worth(wait: Wait) -> tuple[bool, bool, int, bool, float]:
        """A native thread is held again and again, and mostly for nothing: all wait for it."""
        process, ended = wait.strand >> STRAND_BITS, wait.began + wait.seconds
        ahead = sum(one.process == process and wait.began < one.time < ended for one in own)
        exits = (one.time for one in trace.endings if one.process == process)
        is_met = wait.ending == "passed" or any(
            wait.began < time < min(ended, trace.failed_at) for time in exits
        )
        is_failing = failing is not None and failing.process == process
        return is_met, wait.began < trace.failed_at < ended, ahead, is_failing, wait.seconds

    return sorted(waits, key=worth, reverse=True)


def _operation_began(event: Event, trace: Trace) -> float:
    """A library's line may lie inside one operation, such as a collective, which is what counts."""
    own = (one for one in reversed(trace.events) if one.strand == event.strand)
    outward = (one for one in own if any(access.is_external for access in one.accesses))
    last = next((one for one in outward if one.time < event.time), event)
    is_inside = last.phase == "within" and not trace.point(event.site).is_own
    return last.time if is_inside and _meets_ranks(last) else event.time


def _meets_ranks(event: Event) -> bool:
    verbs = {access.verb for access in event.accesses}
    return Verb.CALLS_COLLECTIVE in verbs and verbs.isdisjoint((Verb.ISSUES, Verb.USES))


def _swapped(conflict: Conflict) -> Conflict:
    """For a wait in the middle of a statement, whose accesses are all recorded at its start."""
    return conflict._replace(first=conflict.second, second=conflict.first)


def _ends(trace: Trace, statements: list[Event]) -> dict[tuple[int, Place], float]:
    """When each was passed: when its frame went on to another, or else never."""
    ends = {(event.strand, event.place): float("inf") for event in statements}
    current: dict[tuple[int, int], Event] = {}
    for event in trace.events:
        if event.phase == "start":
            before = current.get((event.strand, event.frame))
            if before is not None and (before.strand, before.place) in ends:
                ends[before.strand, before.place] = event.time
            current[event.strand, event.frame] = event
            if event.site.endswith(sites.RETURN_TEXT) or not trace.point(event.site).file:
                ends[event.strand, event.place] = event.time
    if (failing := trace.failing) is not None:  # which was passed as it raised
        own = (one.time for one in trace.events if one.strand == failing.strand and one.site)
        ends[failing.strand, failing.place] = max(own)
    return ends
