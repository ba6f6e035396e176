"""Reads the cause from a simplified failing trace: which lines came in which order, over what.

An order of two uses is named only if `contested` finds one that passing runs lack. Otherwise the
story is who was late, where, and what another actor did meanwhile.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from math import inf

from pytest_raceprobe.explain import between_ranks, contested, deadlock, places
from pytest_raceprobe.explain.contested import Candidate
from pytest_raceprobe.explain.windows import Window
from pytest_raceprobe.model.attempt import Attempt
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.sites import ENDINGS, EXIT, RETURN_TEXT, split_native
from pytest_raceprobe.model.trace import Event, Trace, Verb
from pytest_raceprobe.report.causes import (
    Deadlock,
    EarlyExit,
    EarlyUse,
    Late,
    LateNative,
    LockWait,
    Order,
    Told,
    Use,
)
from pytest_raceprobe.search import awaits, native_work
from pytest_raceprobe.search.conflicts import Touching
from pytest_raceprobe.search.labels import shown_label
from pytest_raceprobe.system.source import PROGRAM

_MOST_STEPS = 6
_OF_FIELDS = (Verb.PLAIN, Verb.ITERATES, Verb.ADDS_TO, Verb.TAKES_FROM)
_NEVER = 1e9  # seconds, to put a step of another trace last

Steps = list[tuple[Event, Trace]]


@dataclass(frozen=True)
class Story:
    """What makes a test fail, and its steps, first to last, each with the trace that it's from."""

    causes: tuple[Told, ...] = ()
    steps: tuple[tuple[Event, Trace], ...] = ()
    resource: str | None = None


@dataclass
class _Part:
    """What one pause, or one order that no pause spans, adds to a story."""

    cause: Told
    steps: Steps
    context: Steps = field(default_factory=list)  # shown if there is room
    candidate: Candidate | None = None


def tell(attempt: Attempt, passing: Sequence[Trace] = ()) -> Story:
    """`passing` are traces of runs that passed. They show what is usual, and what never came."""
    attempt = _with_threads_apart(attempt)
    trace, parts = attempt.trace, list[_Part]()
    for rule, pause in enumerate(attempt.schedule.pauses):
        if (window := Window.of(attempt, rule)) is None:
            continue
        awaited = _awaited(window, pause)
        if pause.is_native:
            parts.append(_of_native(window, pause, awaited, passing))
        elif awaited is not None and awaited.site in ENDINGS:
            parts.append(_of_exit(window, awaited))
        elif pause.on == "collective":
            parts.append(_early_use(window))
        elif awaited is not None or pause.on != "host" or not parts:
            parts.append(_of_pause(window, pause, awaited, trace, passing))
    if parts and not any(isinstance(part.cause, EarlyUse | EarlyExit) for part in parts):
        found = [part.candidate for part in parts if part.candidate]
        best = contested.best([*found, *contested.elsewhere(trace, passing)], trace, passing)
        if any(isinstance(part.cause, LateNative) for part in parts):
            # It may only have made one side of a race late, which the trace then shows.
            parts = [_of_order(best, trace, passing)] if best and best.is_needed else parts
        elif best is not None and best.window is None:
            # A rank is as late wherever it's held, so the lines of its pause tell nothing.
            is_of_ranks = between_ranks.ranks(best.conflict.first.event, best.conflict.second.event)
            kept = (
                []
                if is_of_ranks and best.is_needed
                else [step for part in parts for step in part.steps]
            )
            late = [part.cause for part in parts if not (part.candidate or best.is_needed)]
            part = _of_order(best, trace, passing)
            part.steps[:0] = [step for step in kept if _is_telling(*step)]
            parts = [*(_Part(cause, []) for cause in late), part]
    return _joined(parts)


def _joined(parts: Sequence[_Part]) -> Story:
    steps: dict[object, tuple[Event, Trace]] = {}
    for group in (*(part.steps for part in parts), *(part.context for part in parts)):
        for event, trace in group:
            steps.setdefault((event.actor, trace.point(event.site)[:3]), (event, trace))
    ordered = sorted(list(steps.values())[:_MOST_STEPS], key=lambda step: step[0].time)
    races = [part.cause for part in parts if not isinstance(part.cause, Late)]
    is_about_the_failure = any(part.candidate and part.candidate.is_needed for part in parts)
    late = [
        part.cause for part in parts if isinstance(part.cause, Late) and not is_about_the_failure
    ]
    resources = (race.resource for race in reversed(races) if isinstance(race, Order | EarlyUse))
    resource = next(filter(None, resources), None)
    return Story((*late, *races), tuple(ordered), resource)


def _of_pause(
    window: Window, pause: Pause, awaited: Event | None, trace: Trace, passing: Sequence[Trace]
) -> _Part:
    held = window.held._replace(time=window.ended)
    best = contested.best(contested.across(window, window.overtaking, awaited), trace, passing)
    if best is None:
        if awaited and (caller := between_ranks.as_caller(awaited, window.trace)) != awaited:
            window, awaited = replace(window, overtaken=[]), caller
        part = _of_lateness(window, pause, held, awaited, trace)
    else:
        part, sides = _of_order(best, trace, passing), best.conflict[:2]
        if awaited is not None and awaited.strand != best.conflict.first.event.strand:
            awaited = None
        # The pause's own lines are steps only if the race is in them, or they are all we have.
        part.steps[:0] = [
            (line, trace)
            for line in (awaited, held)
            if line and _is_telling(line, trace)
            if not best.is_needed or any(contested.is_part_of(side.event, line) for side in sides)
        ]
    # What the held actor had done before, and another then undid, is usual and so no claim.
    undone = contested.best(contested.across(window, window.overtaken, awaited), trace, ())
    is_beside = undone is not None and best is not None and best.is_needed and not undone.is_needed
    if undone is not None and not (undone.is_weak or undone.is_in_plumbing or is_beside):
        part.context += [(_shown(side, trace), trace) for side in undone.conflict[:2]]
    return part


def _of_order(candidate: Candidate, trace: Trace, passing: Sequence[Trace]) -> _Part:
    conflict, later_trace = candidate.conflict, candidate.later_trace
    first, second = conflict.first, conflict.second
    has_come = later_trace.points is trace.points
    times = (first.event.time, second.event.time + (0 if has_come else _NEVER))
    sides = [(first, trace), (second, later_trace)]
    uses, resource = [_use(first), _use(second)], shown_label(first.access)
    events = [_shown(*side) for side in sides]
    if (ranks := between_ranks.ranks(first.event, second.event)) is not None:
        sides = [contested.as_surveyed(*side, passing) for side in sides]
        events = [between_ranks.in_project(_shown(*side), side[1]) for side in sides]
        uses = [replace(use, actor=rank) for use, rank in zip(uses, ranks, strict=True)]
    elif candidate.is_in_plumbing and awaits.share_a_loop(first.event, second.event):
        # Tasks can't race inside a stream or a queue, only in who uses it first.
        resource = f"the {trace.point(first.event.site).function.partition('.')[0]}"
        uses = [replace(use, verb=Verb.USES) for use in uses]
        events = [
            places.out_of_plumbing(event, side[1])
            for event, side in zip(events, sides, strict=True)
        ]
    early, late = ((side.event, its_trace) for side, its_trace in sides)
    before = candidate.interrupted
    order = Order(
        *(uses[0], uses[1], resource),
        is_variable=not (uses[0].verb or uses[1].verb or first.access.is_external),
        is_half_done=second.access.verb is Verb.WRITES_FILE
        and first.access.mode == "read"
        and times[1] < times[0],
        interrupted=before and _use(before),
        is_only_between=candidate.is_only_between,
        ranks=between_ranks.who_is_ahead(early, late),
    )
    steps = [
        (event._replace(time=time), side[1])
        for event, time, side in zip(events, times, sides, strict=True)
    ]
    is_shown = before is not None and (before.access.mode == "read" or candidate.is_only_between)
    return _Part(
        order, steps, [(_shown(before, trace), trace)] if before and is_shown else [], candidate
    )


def _of_lateness(
    window: Window, pause: Pause, held: Event, awaited: Event | None, trace: Trace
) -> _Part:
    if awaited is not None and awaited.site.endswith(RETURN_TEXT):
        lines = (one for one in reversed(window.during) if one.strand == awaited.strand)
        awaited = next(
            (one for one in lines if one.time <= awaited.time and _is_telling(one, trace)), awaited
        )
    # What matters most of all that was done meanwhile is the statement that failed.
    failing = window.trace.failing
    has_failed = (
        failing is not None and failing.strand != held.strand and failing.time < window.ended
    )
    went_on = failing if has_failed else awaited
    shown = [places.out_of_plumbing(one, window.trace) for one in (went_on, awaited, held) if one]
    late = Late(held.actor, _line(shown[-1], window.trace))
    if pause.on == "cuda":
        late = replace(late, to="run on the GPU")
    elif any(access.verb is Verb.RETAKES for access in held.accesses):
        late = replace(late, to="retake a lock")
    elif awaited and (call := between_ranks.call_served(window.held, window.trace)):
        late = replace(late, to="reply", call=call)
    elif awaits.is_await(pause.actor, pause.at, window.trace):
        late = replace(late, to="resume")
    if went_on is not None:
        ranks = between_ranks.who_is_ahead((went_on, window.trace), (held, window.trace))
        late = replace(
            late, other=went_on.actor, other_place=_line(shown[0], window.trace), ranks=ranks
        )
    return _Part(late, [(event, trace) for event in shown])


def _of_native(
    window: Window, pause: Pause, awaited: Event | None, passing: Sequence[Trace]
) -> _Part:
    trace, wait = window.trace, window.wait
    moment, line = split_native(wait.site)
    before = native_work.statements_before(wait.began, wait.strand, trace)
    work = next(
        (one for one in before if one.site == line and pause.visit in (None, one.visit)), None
    )
    if awaited is not None and awaited.site not in ENDINGS:
        awaited = places.out_of_plumbing(awaited, trace)
    exits = awaited is not None and awaited.site in ENDINGS
    name = native_work.later_name(wait.actor, wait.strand, trace, passing)
    is_starting = moment == "start" or name != wait.actor
    late = LateNative(
        name,
        "starting" if is_starting else "woken" if moment == "woken" else "at work",
        work=_line(work, trace) if work else "",
        other=awaited.actor if awaited else "",
        other_place=_line(awaited, trace) if awaited and not exits else "",
        exits=exits,
    )
    going_on = Event(window.ended, name, wait.strand, 0, wait.site, wait.visit)
    is_cut_off = awaited is not None and awaited.site == EXIT
    steps = (work, awaited, None if is_cut_off else going_on)
    return _Part(late, [(event, trace) for event in steps if event])


def _of_exit(window: Window, ending: Event) -> _Part:
    """Name the statement that failed, if it's the held actor's, and else the one that was held."""
    trace, failing = window.trace, window.trace.failing
    held = window.held._replace(time=window.ended)
    needing = (
        failing if failing and failing.strand == held.strand and failing.time >= held.time else held
    )
    needing = places.out_of_plumbing(needing, trace)
    last = native_work.statements_before(ending.time, ending.strand, trace)[:1]
    cause = EarlyExit(ending.actor, held.actor, _line(needing, trace))
    steps = (*last, ending, places.out_of_plumbing(held, trace), needing)
    return _Part(cause, [(event, trace) for event in steps])


def _early_use(window: Window) -> _Part:
    """Find the first later line that touches a tensor which the held line lent to a collective."""
    held, trace = window.held, window.trace
    given = {access.resource for access in held.accesses if not access.is_external}
    for event in window.after:
        lent = {one.label for one in event.accesses if one.is_external and not one.verb}
        for access in event.accesses if held.place not in (event.place, event.via) else ():
            if access.resource in given and access.label in lent:
                steps = [(event, trace), (held._replace(time=inf), trace)]
                return _Part(EarlyUse(held.actor, shown_label(access)), steps)
    return _Part(EarlyUse(held.actor, None), [(held._replace(time=window.ended), trace)])


def tell_deadlock(trace: Trace, is_stuck_at: Callable[[Event], bool]) -> Story | None:
    """Say who holds which lock, from which line, and waits for which."""
    chain = deadlock.waiters(trace, is_stuck_at)[: _MOST_STEPS // 2]
    if not chain:
        return None
    names = {one.wanted.resource: one.label for one in chain}
    if len(set(names.values())) < len(names):
        names = {lock: f"{name} (lock {n})" for n, (lock, name) in enumerate(names.items(), 1)}
    waits = tuple(
        LockWait(
            *(one.event.actor, _line(one.event, trace), names[one.wanted.resource]),
            holder=None if one.taken.strand == one.event.strand else one.taken.actor,
            taken_at=_line(one.taken, trace),
        )
        for one in chain
    )
    events = {*(one.taken for one in chain), *(one.event for one in chain)}
    steps = tuple((one, trace) for one in sorted(events, key=lambda one: one.time))
    return Story((Deadlock(waits, deadlock.is_cycle(chain)),), steps, " and ".join(names.values()))


def _use(side: Touching) -> Use:
    return Use(side.event.actor, side.access.mode, side.access.verb, side.access.method)


def _shown(side: Touching, trace: Trace) -> Event:
    """Only a field of the standard library's is raced for at a line of that library."""
    is_field = side.access.verb in _OF_FIELDS and not side.access.is_external
    return side.event if is_field else places.out_of_plumbing(side.event, trace)


def _is_telling(event: Event, trace: Trace) -> bool:
    return places.is_by_user(event, trace) and not event.site.endswith(RETURN_TEXT)


def _with_threads_apart(attempt: Attempt) -> Attempt:
    """A pool's threads share one name, which won't do for the two sides of a race."""
    trace = attempt.trace
    strands: dict[str, list[int]] = {}

    def name(actor: str, strand: int) -> str:
        number = strands[actor].index(strand) + 1 if strand in strands.get(actor, ()) else 1
        return actor if number == 1 else f"{actor} (thread {number})"

    held = {wait.strand for wait in trace.waits}
    actors = {wait.actor for wait in trace.waits}
    for event in sorted(trace.events, key=lambda event: event.strand not in held):
        is_part = event.actor in actors and event.site and event.frame
        if is_part and event.strand not in strands.setdefault(event.actor, []):
            strands[event.actor].append(event.strand)
    events = [event._replace(actor=name(event.actor, event.strand)) for event in trace.events]
    waits = [wait._replace(actor=name(wait.actor, wait.strand)) for wait in trace.waits]
    if (failing := trace.failing) is not None:
        failing = failing._replace(actor=name(failing.actor, failing.strand))
    return replace(attempt, trace=replace(trace, events=events, waits=waits, failing=failing))


def _awaited(window: Window, pause: Pause) -> Event | None:
    if pause.on != "host":
        return None
    named = [event for event in window.during if event.site == pause.until]
    if (ending := window.awaited_exit(pause)) is not None:
        return ending
    others = window.awaited()
    if not named and window.overtaking:
        strand = max(window.overtaking, key=window.promise).first.event.strand
        others = [event for event in others if event.strand == strand]
    # It may have been held only once the other had failed.
    failing = window.trace.failing
    if failing and failing.strand != window.held.strand and failing.time < window.ended:
        others = others or [failing]
    return next(iter(named), None) or next(reversed(others), None)


def _line(event: Event, trace: Trace) -> str:
    point = trace.point(event.site)
    name = "python -c" if point.file.startswith(PROGRAM) else point.file.rpartition("/")[2]
    return f"{name}:{point.line}" if point.file else repr(event.site)
