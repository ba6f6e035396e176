"""Tells what a simplified failing trace shows: which lines came in which order, over what."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf

from pytest_raceprobe.explain import between_ranks, contested, deadlock, places
from pytest_raceprobe.explain.windows import Window
from pytest_raceprobe.model.attempt import Attempt
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.sites import RETURN_TEXT, split
from pytest_raceprobe.model.trace import Access, Event, Trace, Verb
from pytest_raceprobe.search import awaits
from pytest_raceprobe.search.conflicts import Conflict, Touching
from pytest_raceprobe.search.labels import shown_label
from pytest_raceprobe.system.source import PROGRAM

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
    Verb.RETAKES: "retakes",
    Verb.UNLOCKS: "unlocks",
    Verb.KILLS: "signals",
    Verb.ENDS: "ends",
    Verb.WAITS_FOR: "waits for",
    Verb.LETS_GO: "lets go of",
    Verb.CALLS_MOCK: "calls",
    Verb.PATCHES: "patches",
    Verb.RESTORES: "restores",
}
_OF_FIELDS = (Verb.PLAIN, Verb.ITERATES, Verb.ADDS_TO, Verb.TAKES_FROM)
_ONE_STEP = "hold one lock from the look at {} to the change, or use one call that does both"
_NEVER = 1e9  # seconds, to put a step of another trace last
_NOUNS = {"read": "read", "write": "store"}


@dataclass(frozen=True)
class Story:
    """The steps that make a test fail, first to last, each with the trace that it's from."""

    steps: tuple[tuple[Event, Trace], ...] = ()
    resource: str | None = None
    sentence: str = ""
    fix: str = ""  # the usual one, where the story itself tells it


class _Telling:
    """Gathers the steps and sentences of one failing attempt."""

    def __init__(self, trace: Trace, surveys: Sequence[Trace]) -> None:
        self.trace, self.surveys = trace, surveys
        self.needed: list[tuple[Event, Trace]] = []
        self.context: list[tuple[Event, Trace]] = []
        self.races: list[tuple[str | None, str]] = []  # each resource, and what is said of it
        self.plain: list[str] = []  # of the pauses that no conflict explains
        self.has_checked_race = self.has_sound_race = False
        self.fix = ""
        self.cure = ""  # for an order between ranks, where nothing better is known

    def add_window(self, window: Window, pause: Pause) -> None:
        held = window.held._replace(time=window.ended)
        if pause.on == "collective":
            use, label = _early_use(window)
            self._add_steps(*((use, held._replace(time=inf)) if use else (held,)))
            self.has_checked_race = True
            what = f"uses {label}" if use else "goes on"
            self.races.append((label, f"{held.actor} {what} before its collective has finished"))
            return
        awaited = _awaited(window, pause)
        if awaited is None and (self.races or self.plain) and pause.on == "host":
            return
        if (conflict := _deciding(window, window.overtaking, awaited)) is None:
            if awaited and (caller := between_ranks.as_caller(awaited, window.trace)) != awaited:
                window, awaited = replace(window, overtaken=[]), caller
            shown = [places.out_of_plumbing(one, window.trace) for one in (awaited, held) if one]
            self._add_steps(*shown)
            if awaited is not None:
                self.cure = between_ranks.fix((awaited, window.trace), (held, window.trace))
            self.plain.append(
                _plain_sentence(window, pause, shown[-1], shown[0] if awaited else None)
            )
        else:
            if awaited is not None and awaited.strand != conflict.first.event.strand:
                awaited = None
            # The pause's own lines are steps only if the race is in them, or they are all we have.
            is_plain = contested.is_checked(conflict, self.trace)
            self._add_steps(
                *(
                    one
                    for one in (awaited, held)
                    if one and self._is_telling(one)
                    if not is_plain or any(_is_part_of(side.event, one) for side in conflict[:2])
                )
            )
            self.add_race(conflict, window.trace)
            if (check := _own_check(conflict, window.trace)) is not None:
                self.context.append((self._shown(check, self.trace), self.trace))
                self.fix = _ONE_STEP.format(shown_label(check.access))
        undone = _deciding(window, window.overtaken, awaited)
        if undone is not None and not (undone.first.access.is_weak or undone.second.access.is_weak):
            is_beside = self.has_checked_race and not contested.is_checked(undone, self.trace)
            if not (is_beside or contested.is_in_plumbing(undone, self.trace)):
                self.context += [(self._shown(side, self.trace), self.trace) for side in undone[:2]]

    def add_race(self, conflict: Conflict, later_trace: Trace) -> None:
        first, second = conflict.first, conflict.second
        if later_trace.points is not self.trace.points:  # it never came in the failing run
            second = second._replace(event=second.event._replace(time=second.event.time + _NEVER))
        is_begun = first.access.mode == "read" and second.event.time < first.event.time
        label, sentence = shown_label(first.access), _sentence(conflict, is_begun=is_begun)
        sides = [(first, self.trace), (second, later_trace)]
        events = [(self._shown(side, trace), trace) for side, trace in sides]
        if contested.is_in_plumbing(conflict, later_trace) and awaits.share_a_loop(
            first.event, second.event
        ):
            # Tasks can't race inside a stream or a queue, only in who uses it first.
            label = f"the {self.trace.point(first.event.site).function.partition('.')[0]}"
            sentence = f"{first.event.actor} uses {label} before {second.event.actor} does"
            events = [(places.out_of_plumbing(*pair), pair[1]) for pair in events]
        early, late = (first.event, self.trace), (conflict.second.event, later_trace)
        if between_ranks.ranks(first.event, second.event):
            surveyed = [
                contested.as_surveyed(*side, self.surveys)
                for side in ((first, self.trace), (conflict.second, later_trace))
            ]
            early, late = ((side.event, trace) for side, trace in surveyed)
            events = [
                (between_ranks.in_project(self._shown(*side), side[1])._replace(time=time), side[1])
                for side, time in zip(surveyed, (first.event.time, second.event.time), strict=True)
            ]
        self.cure = between_ranks.fix(early, late)
        self.needed += events
        self.races.append((label, sentence))
        is_weak = first.access.is_weak or second.access.is_weak
        self.has_sound_race |= not (is_weak or contested.is_in_plumbing(conflict, later_trace))
        self.has_checked_race |= contested.is_checked(conflict, self.trace)

    @staticmethod
    def _shown(side: Touching, trace: Trace) -> Event:
        """Only a field of the standard library's is raced for at a line of that library."""
        is_field = side.access.verb in _OF_FIELDS and not side.access.is_external
        return side.event if is_field else places.out_of_plumbing(side.event, trace)

    def keep_only_users_lines(self) -> None:
        """Forget the races that the failure turns out not to be about."""
        self.needed = [step for step in self.needed if self._is_telling(step[0])]
        self.context, self.races, self.fix = [], [], ""

    def _is_telling(self, event: Event) -> bool:
        return places.is_by_user(event, self.trace) and not event.site.endswith(RETURN_TEXT)

    def _add_steps(self, *events: Event) -> None:
        self.needed += [(event, self.trace) for event in events]

    def story(self) -> Story:
        steps: dict[object, tuple[Event, Trace]] = {}
        for event, trace in (*self.needed, *self.context):
            steps.setdefault((event.actor, trace.point(event.site)[:3]), (event, trace))
        ordered = sorted(list(steps.values())[:_MOST_STEPS], key=lambda step: step[0].time)
        resource = next((label for label, _ in reversed(self.races) if label), None)
        sentences = [sentence for _, sentence in self.races]
        sentences = sentences if self.has_checked_race else [*self.plain, *sentences]
        sentence = ", and ".join(list(dict.fromkeys(sentences))[:3])
        return Story(tuple(ordered), resource, sentence, self.fix or self.cure)


def tell(attempt: Attempt, surveys: Sequence[Trace] = ()) -> Story:
    """`surveys` are passing runs, which show what the failure kept from happening."""
    attempt = _with_threads_apart(attempt)
    telling = _Telling(attempt.trace, surveys)
    for rule, pause in enumerate(attempt.schedule.pauses):
        if (window := Window.of(attempt, rule)) is not None:
            telling.add_window(window, pause)
    is_open = (telling.races or telling.plain) and not telling.has_checked_race
    early = contested.too_early(attempt.trace, surveys) if is_open else None
    if early is not None and not contested.is_in_plumbing(*early):
        telling.keep_only_users_lines()
        if between_ranks.ranks(early[0].first.event, early[0].second.event):
            telling.needed.clear()  # a rank is as late wherever it's held
        telling.add_race(*early)
    elif (
        is_open
        and not telling.has_sound_race
        and (turned := contested.turned_round(attempt.trace, surveys))
    ):
        telling.keep_only_users_lines()
        telling.add_race(turned, attempt.trace)
    return telling.story()


def tell_deadlock(trace: Trace, is_stuck_at: Callable[[Event], bool]) -> Story | None:
    """Say who holds which lock, from which line, and waits for which."""
    chain = deadlock.waiters(trace, is_stuck_at)[: _MOST_STEPS // 2]
    if not chain:
        return None
    names = {one.wanted.resource: one.label for one in chain}
    if len(set(names.values())) < len(names):
        names = {lock: f"{name} (lock {n})" for n, (lock, name) in enumerate(names.items(), 1)}
    parts = []
    for one in chain:
        holder = (
            "it holds already"
            if one.taken.strand == one.event.strand
            else f"{one.taken.actor} holds"
        )
        parts.append(
            f"{one.event.actor} waits at {_line(one.event, trace)} "
            f"for {names[one.wanted.resource]}, "
            f"which {holder} since {_line(one.taken, trace)}"
        )
    events = sorted(
        {*(one.taken for one in chain), *(one.event for one in chain)}, key=lambda one: one.time
    )
    story = Story(
        tuple((one, trace) for one in events), " and ".join(names.values()), "; ".join(parts)
    )
    if not deadlock.is_cycle(chain):
        return story
    fix = "take the locks in one order everywhere, or let go of one before taking the next"
    fix = fix if len(chain) > 1 else "let go of the lock first, or use an RLock"
    return replace(story, sentence=f"deadlock: {story.sentence}", fix=fix)


def _own_check(conflict: Conflict, trace: Trace) -> Touching | None:
    """Find where the overtaken strand had just looked at what it then went on to change."""
    event, change = conflict.second
    if change.mode != "write" or change.verb in (Verb.CALLS, Verb.CALLS_MOCK) or change.is_weak:
        return None
    looks = (
        Touching(one, access)
        for one in reversed(trace.events)
        if one.strand == event.strand and one.time < min(event.time, conflict.first.event.time)
        if one.frame == event.frame and one.site
        for access in one.accesses
        if access.resource == change.resource and access.mode == "read"
    )
    return next(looks, None)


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
                return event, shown_label(access)
    return None, None


def _is_part_of(event: Event, statement: Event | None) -> bool:
    if statement is None:
        return False
    return event.strand == statement.strand and statement.place in (event.place, event.via)


def _deciding(window: Window, conflicts: list[Conflict], awaited: Event | None) -> Conflict | None:
    """Pick the conflict over what the failure read, or else the nearest to the pause's lines."""

    def nearness(conflict: Conflict) -> tuple[bool, bool, int, int, float]:
        events = (conflict.first.event, conflict.second.event)
        sides = sum(
            any(_is_part_of(event, statement) for event in events)
            for statement in (awaited, window.held)
        )
        is_weak = conflict.first.access.is_weak or conflict.second.access.is_weak
        is_near = sides > is_weak
        is_in_plumbing = contested.is_in_plumbing(conflict, window.trace)
        is_checked = contested.is_checked(conflict, window.trace) and not is_in_plumbing
        is_sound = not is_in_plumbing and (is_near or (is_at_await and not is_weak))
        return is_checked, is_sound, sides - is_weak, sides, window.promise(conflict)

    # All that a task does up to its next `await` follows from the one at which it was held.
    is_at_await = awaits.is_await(window.wait.actor, window.wait.site, window.trace)
    best = max(conflicts, key=nearness, default=None)
    return best if best is not None and max(nearness(best)[:3]) > 0 else None


def _verb(access: Access) -> str:
    words = _VERBS.get(access.verb) or _MODES[access.mode]
    return words.format(method=access.method)


def _released_lock(event: Event) -> str | None:
    """Name the class of a lock that is written in Python, if this is a line of its release."""
    owner, _, method = split(event.site)[1].rpartition(".")
    return owner if method == "release" and owner.endswith(("Lock", "Semaphore")) else None


def _sentence(conflict: Conflict, *, is_begun: bool) -> str:
    (first, earlier), (second, later) = conflict.first, conflict.second
    for event, other, way in ((first, second, "before"), (second, first, "after")):
        if (lock := _released_lock(event)) is not None:
            return f"{event.actor} releases the {lock} {way} {other.actor} comes to it"
    if (ranks := between_ranks.ranks(first, second)) is not None:
        first, second = first._replace(actor=ranks[0]), second._replace(actor=ranks[1])
    label = shown_label(earlier)
    if later.verb is Verb.WRITES_FILE and is_begun:
        return f"{first.actor} reads {label} while {second.actor} is still writing it"
    if later.verb is Verb.ENDS:
        return f"{first.actor} {_verb(earlier)} {second.actor} while that is still running"
    sentence = f"{first.actor} {_verb(earlier)} {label} before {second.actor} {_verb(later)} it"
    is_plain = not (earlier.verb or later.verb or earlier.is_external)
    if is_plain and {earlier.mode, later.mode} == set(_NOUNS):
        return f"the {_NOUNS[earlier.mode]} comes before the {_NOUNS[later.mode]}: {sentence}"
    return sentence


def _line(event: Event, trace: Trace) -> str:
    point = trace.point(event.site)
    name = "python -c" if point.file.startswith(PROGRAM) else point.file.rpartition("/")[2]
    return f"{name}:{point.line}" if point.file else repr(event.site)


def _plain_sentence(window: Window, pause: Pause, held: Event, awaited: Event | None) -> str:
    line = partial(_line, trace=window.trace)
    if pause.on == "cuda":
        return f"the stream of {held.actor} is late at {line(held)}"
    is_await = awaits.is_await(pause.actor, pause.at, window.trace)
    if awaited and any(access.verb is Verb.RETAKES for access in window.held.accesses):
        return (
            f"{held.actor} has been woken at {line(held)}, but has yet to retake the lock when "
            f"{awaited.actor} reaches {line(awaited)}"
        )
    if awaited is None:
        return f"{held.actor} is late to {'resume from' if is_await else 'reach'} {line(held)}"
    if call := between_ranks.call_served(window.held, window.trace):
        return (
            f"{awaited.actor} reaches {line(awaited)} before {held.actor} has replied to a peer's "
            f"call of {call}()"
        )
    verb = "resumes from" if is_await else "reaches"
    return f"{awaited.actor} reaches {line(awaited)} before {held.actor} {verb} {line(held)}"
