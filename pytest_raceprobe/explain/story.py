"""Tells what a simplified failing trace shows: which lines came in which order, over what."""

from dataclasses import dataclass, replace

from pytest_raceprobe.explain.windows import Window
from pytest_raceprobe.model.attempt import Attempt
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.trace import Access, Event, Trace, Verb
from pytest_raceprobe.search import awaits
from pytest_raceprobe.search.conflicts import Conflict, find_conflicts
from pytest_raceprobe.search.flips import promise

_MOST_STEPS = 6
_MODES = {"read": "reads", "write": "writes", "lock": "takes"}
_VERBS = {
    Verb.ITERATES: "iterates over",
    Verb.ADDS_TO: "adds to",
    Verb.TAKES_FROM: "takes from",
    Verb.LOOKS_AT: "looks at",
    Verb.CALLS: "calls {method}() on",
    Verb.USES: "uses",
    Verb.LOOKS_FOR: "looks for",
    Verb.LISTS: "lists",
    Verb.CHANGES: "changes",
    Verb.CREATES: "creates",
    Verb.RENAMES: "renames",
    Verb.REPLACES: "replaces",
    Verb.REMOVES: "removes",
    Verb.LOCKS: "locks",
    Verb.SIGNALS: "sends",
    Verb.SETS_HANDLER: "sets a handler for",
    Verb.BINDS: "binds",
    Verb.CONNECTS: "connects to",
    Verb.SENDS_TO: "sends to",
    Verb.CALLS_COLLECTIVE: "calls a collective on",
    Verb.ISSUES: "uses",
    Verb.CANCELS: "cancels",
    Verb.COMPLETES: "completes",
    Verb.RESUMES: "resumes",
}
_NOUNS = {"read": "read", "write": "store"}


@dataclass(frozen=True)
class Story:
    """The steps that make a test fail, first to last."""

    steps: tuple[Event, ...] = ()
    resource: str | None = None
    sentence: str = ""


def tell(attempt: Attempt) -> Story:
    attempt = _with_threads_apart(attempt)
    needed: list[Event] = []
    context: list[Event] = []
    told: list[tuple[str | None, str]] = []
    for rule, pause in enumerate(attempt.schedule.pauses):
        if (window := Window.of(attempt, rule)) is None:
            continue
        held = window.held._replace(time=window.ended)
        if pause.on == "collective":
            use, label = _early_use(window)
            needed += [use, held._replace(time=float("inf"))] if use else [held]
            what = f"uses {label}" if use else "goes on"
            told.append((label, f"{held.actor} {what} before its collective has finished"))
            continue
        awaited = _awaited(window, pause)
        if awaited is None and told and pause.on == "host":
            continue
        conflict = _deciding(window, window.overtaking, awaited)
        if conflict is not None and awaited is not None:
            # Only the two sides of the race are worth a step.
            awaited = awaited if awaited.strand == conflict.first.event.strand else None
        needed += [held] if awaited is None else [awaited, held]
        if conflict is not None:
            needed += [conflict.first.event, conflict.second.event]
            told.append((conflict.first.access.label, _sentence(conflict)))
        else:
            told.append((None, _plain_sentence(window, pause, awaited)))
        undone = _deciding(window, window.overtaken, awaited)
        if undone is not None and not (undone.first.access.is_weak or undone.second.access.is_weak):
            context += [undone.first.event, undone.second.event]
    if told and (early := _too_early(attempt.trace, needed)) is not None:
        needed += [early.first.event, early.second.event]
        told.append((early.first.access.label, _sentence(early)))
    steps: dict[object, Event] = {}
    for event in (*needed, *context):
        steps.setdefault((event.strand, attempt.trace.point(event.site)[:3]), event)
    ordered = sorted(list(steps.values())[:_MOST_STEPS], key=lambda event: event.time)
    resource = next((label for label, _ in reversed(told) if label), None)
    sentences = dict.fromkeys(sentence for _, sentence in told[:3])
    return Story(tuple(ordered), resource, ", and ".join(sentences))


def _too_early(trace: Trace, needed: list[Event]) -> Conflict | None:
    """The failing line's own race, if it read what a held actor had yet to write."""
    failing = trace.failing
    if failing is None or any(_is_part_of(event, failing) for event in needed):
        return None
    held = {wait.strand for wait in trace.waits}
    conflicts = [
        one
        for one in find_conflicts(trace)
        if one.first.event == failing and one.second.event.strand in held
        if one.first.access.mode == "read" and not one.second.access.is_weak
    ]
    return max(conflicts, key=lambda one: promise(one, trace), default=None)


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
    others = window.awaited()
    if not named and window.overtaking:
        strand = max(window.overtaking, key=window.promise).first.event.strand
        others = [event for event in others if event.strand == strand]
    # It may have been held only once the other had failed.
    failing = window.trace.failing
    if failing and failing.strand != window.held.strand and failing.time < window.ended:
        others = others or [failing]
    return next(iter(named), None) or next(reversed(others), None)


def _early_use(window: Window) -> tuple[Event | None, str | None]:
    """The first later line that touches a tensor which the held line lent to a collective."""
    given = {access.resource for access in window.held.accesses if not access.is_external}
    for event in window.after:
        lent = {one.label for one in event.accesses if one.is_external and not one.verb}
        for access in event.accesses if window.held.place not in (event.place, event.via) else ():
            if access.resource in given and access.label in lent:
                return event, access.label
    return None, None


def _is_part_of(event: Event, statement: Event | None) -> bool:
    if statement is None:
        return False
    return event.strand == statement.strand and statement.place in (event.place, event.via)


def _deciding(window: Window, conflicts: list[Conflict], awaited: Event | None) -> Conflict | None:
    """The conflict that lies nearest to the two statements whose swap decides the outcome."""

    def nearness(conflict: Conflict) -> tuple[int, int, float]:
        events = (conflict.first.event, conflict.second.event)
        sides = sum(
            any(_is_part_of(event, statement) for event in events)
            for statement in (awaited, window.held)
        )
        is_weak = conflict.first.access.is_weak or conflict.second.access.is_weak
        return sides - is_weak, sides, window.promise(conflict)

    best = max(conflicts, key=nearness, default=None)
    return best if best is not None and nearness(best)[0] > 0 else None


def _verb(access: Access) -> str:
    words = _VERBS.get(access.verb) or _MODES[access.mode]
    return words.format(method=access.method)


def _sentence(conflict: Conflict) -> str:
    (first, earlier), (second, later) = conflict.first, conflict.second
    sentence = (
        f"{first.actor} {_verb(earlier)} {earlier.label} before {second.actor} {_verb(later)} it"
    )
    is_plain = not (earlier.verb or later.verb or earlier.is_external)
    if is_plain and {earlier.mode, later.mode} == set(_NOUNS):
        return f"the {_NOUNS[earlier.mode]} comes before the {_NOUNS[later.mode]}: {sentence}"
    return sentence


def _plain_sentence(window: Window, pause: Pause, awaited: Event | None) -> str:
    def line(event: Event) -> str:
        point = window.trace.point(event.site)
        return f"{point.file.rpartition('/')[2]}:{point.line}" if point.file else repr(event.site)

    held = window.held
    if pause.on == "cuda":
        return f"the stream of {held.actor} is late at {line(held)}"
    is_await = awaits.is_await(pause.actor, pause.at, window.trace)
    if awaited is None:
        return f"{held.actor} is late to {'resume from' if is_await else 'reach'} {line(held)}"
    verb = "resumes from" if is_await else "reaches"
    return f"{awaited.actor} reaches {line(awaited)} before {held.actor} {verb} {line(held)}"
