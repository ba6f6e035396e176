"""Puts a confirmed cause into the terms of the report."""

from collections.abc import Sequence
from dataclasses import replace

from pytest_raceprobe.diagnose.evidence import Incident
from pytest_raceprobe.diagnose.stacks import Locator
from pytest_raceprobe.engine import causes
from pytest_raceprobe.explain import places
from pytest_raceprobe.explain.confirmation import Confirmation
from pytest_raceprobe.explain.lateness import Lateness, span_of
from pytest_raceprobe.explain.passes import longest_waits
from pytest_raceprobe.explain.settling import DELAY_MS, Settling
from pytest_raceprobe.explain.story import tell, tell_deadlock
from pytest_raceprobe.model import sites
from pytest_raceprobe.model.attempt import Attempt
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import SEED_KINDS, Schedule
from pytest_raceprobe.model.sites import RETURN_TEXT
from pytest_raceprobe.model.trace import Event, Line, Place, Timer, Trace
from pytest_raceprobe.report import words
from pytest_raceprobe.report.model import BlamedPause, Finding, Margin, OutlastedTimer, Step, Via
from pytest_raceprobe.system import source


def with_cause(
    finding: Finding,
    result: Confirmation,
    failure: Incident | None,
    locator: Locator,
    surveys: Sequence[Trace],
) -> Finding:
    trace, schedule = result.attempt.trace, result.schedule
    pauses = [_blame(pause, trace, locator) for pause in schedule.pauses]
    sleeps = [
        pause.ms
        for pause in schedule.pauses
        if pause.ms and pause.until is None and pause.on != "collective"
    ]
    finding = replace(
        with_story(finding, result.attempt, locator, surveys),
        pauses=tuple(pauses),
        shortest_ms=round(sum(sleeps), 1) if sleeps else None,
    )
    seeds = {kind: value for kind, value in schedule.conditions.items() if kind in SEED_KINDS}
    return causes.with_seeds(causes.with_fault(finding, trace, failure, locator), seeds)


def with_story(
    finding: Finding, attempt: Attempt, locator: Locator, surveys: Sequence[Trace]
) -> Finding:
    """Say what came in which order in a failing run."""
    stuck = {
        (actor, frame.file, frame.line)
        for stack in finding.stacks
        for actor in stack.actors
        for frame in stack.frames
    }

    def is_stuck_at(event: Event) -> bool:
        point = attempt.trace.point(event.site)
        return (event.actor, locator.short(point.file), point.line) in stuck

    story = tell(attempt, surveys)
    if (locked := tell_deadlock(attempt.trace, is_stuck_at)) is not None:
        if locked.fix:
            story = locked
        elif finding.kind == "hang":
            story = replace(
                story, sentence=". Then ".join(filter(None, (story.sentence, locked.sentence)))
            )
    steps = tuple(dict.fromkeys(_step(*step, locator) for step in story.steps))
    return replace(
        finding, cause=story.sentence, order=steps, resource=story.resource, fix=story.fix
    )


def with_unconfirmed(
    finding: Finding, sample: Attempt, locator: Locator, surveys: Sequence[Trace]
) -> Finding:
    """Put a schedule into words that failed a trial, though nothing shows that it was the cause."""
    told = with_story(finding, longest_waits(sample), locator, surveys)
    return (
        replace(told, cause=f"unconfirmed, from one failing run: {told.cause}")
        if told.cause
        else finding
    )


def with_settling(finding: Finding, found: Settling, locator: Locator) -> Finding:
    """Name the line whose work goes on where it can't be seen."""
    step = _step(found.line, found.trace, locator)
    moves = "ends" if found.is_last else "goes on"
    cause = (
        f"{step.actor} {moves} before something that {step.file}:{step.line} has set off outside "
        f"Python, such as a native thread, is ready: {DELAY_MS} ms more after that line prevents it"
    )
    fix = "wait for what that line starts, or use a call that does. A sleep only makes it rarer"
    return replace(finding, cause=cause, order=(step,), fix=fix)


def _step(event: Event, trace: Trace, locator: Locator) -> Step:
    point, via = trace.point(event.site), None
    place = event.via if places.is_by_user(event, trace) else None  # as the story has chosen it
    place = place or _tests_line(event, trace) or places.users_line(event, trace)
    if (starter := locator.starters.get(point.file)) is not None:
        via = Via(locator.short(starter[0]), starter[1], source.line_text(*starter))
    elif place is not None and (own := trace.point(place.site)).file:
        via = Via(locator.short(own.file), own.line, own.text)
    file = point.file and locator.short(point.file)
    text = point.text if file else f"jitter({event.site!r})"
    return Step(event.actor, file, point.line, point.function, text, via)


def _tests_line(event: Event, trace: Trace) -> Place | None:
    """Find the line of the test's own file that led to an event, and tells it from its likes."""
    callers: dict[int, Place] = {}  # by frame, innermost first
    returned = {event.frame}
    for one in reversed(trace.events):
        if one.strand == event.strand and one.time < event.time and one.site:
            if (
                one.site.endswith(RETURN_TEXT)
                or sites.split(one.site)[1] == sites.split(event.site)[1]
            ):
                returned.add(one.frame)
            elif one.frame not in returned and trace.point(one.site).file in trace.test_files:
                callers.setdefault(one.frame, one.place)
    if trace.point(event.site).file in trace.test_files and event.visit == 1:
        return None
    places = list(callers.values())
    return next((place for place in places if place.visit == 1), places[0] if places else None)


def _blame(pause: Pause, trace: Trace, locator: Locator) -> BlamedPause:
    point = trace.point(pause.at)
    waits = [wait.seconds for wait in trace.waits if wait.site == pause.at]
    ms = round(1000 * max(waits, default=0.0), 1) if pause.ms is None else pause.ms
    file = point.file and locator.short(point.file)
    return BlamedPause(
        pause.actor, pause.at, ms, file, point.line, point.text, pause.visit, pause.until, pause.on
    )


def describe_settings(schedule: Schedule) -> str:
    settings = ["one CPU"] if schedule.one_cpu else []
    if schedule.switch_interval:
        settings.append(f"a thread switch interval of {schedule.switch_interval:g} s")
    if schedule.scatter is not None:
        settings.append("pauses scattered over the test's own code")
    return f"it shows with {' and '.join(settings)}" if settings else ""


def earlier_trial(earlier_runs: int) -> str:
    if earlier_runs == 1:
        return "it can't run twice in one process: its first run passes, and its second fails"
    return (
        "an earlier trial leaves something behind in its process: it fails after "
        f"{earlier_runs} runs there, with or without pauses"
    )


def margin(actor: str, site: str, seconds: float, trace: Trace, locator: Locator) -> Margin:
    held = next((one for one in trace.events if (one.actor, one.site) == (actor, site)), None)
    point = trace.point(places.out_of_plumbing(held, trace).site if held else site)
    file, text = point.file and locator.short(point.file), point.text or f"jitter({site!r})"
    return Margin(float(f"{1000 * seconds:.3g}"), actor, file, point.line, text)


def with_timer(finding: Finding, late: Lateness, locator: Locator, *, is_timing: bool) -> Finding:
    """Say which timer counted on whom, by how much it may be missed, and the usual fix."""
    timer, trace = late.timer, late.trace
    least = margin(late.wait.actor, late.wait.site, late.seconds, trace, locator)
    who, seconds = least.actor, float(f"{span_of(late):.3g}")
    length, place = words.milliseconds(1000 * seconds), f"{least.file}:{least.line}"
    place = place if least.file else least.text
    counting = f"and counts on {who} having got past {place} by then"
    if timer.is_reading:
        counted = "itself" if who == timer.actor else who
        sentence = (
            f"{timer.actor} reads the clock, and counts on {counted} not being slow at {place}"
        )
        fix = "allow more time, or give the code a clock that the test controls"
    elif timer.kind == "sleep":
        sentence = f"{timer.actor} sleeps {length} {counting}"
        fix = f"wait for {who}, with an event or a join, in place of the sleep"
    elif not is_timing:
        sentence = f"{timer.actor} waits up to {length} {counting}"
        fix = f"wait for {who} itself, or go no further when that limit runs out"
    else:
        sentence = f"{timer.actor} waits up to {length} {counting}"
        fix = (
            "raise the limit, which costs nothing while the test passes, or handle its running out"
        )
    if finding.fix and finding.resource:
        fix = finding.fix  # more time would only make the race rarer
    elif len(finding.order) > 2 and finding.resource and not _is_at_lock(late):
        fix += f". If the two may overlap, put a lock around their use of {finding.resource}"
    sentence += f". It fails if {who} is {words.milliseconds(least.ms)} late"
    has_order = finding.resource or finding.conditions or late.wait.kind == "order"
    (file, line), via = _place_of(timer, trace)
    return replace(
        finding,
        cause=f"{finding.cause}. {sentence}"
        if finding.resource or finding.conditions
        else sentence,
        fix=fix,
        order=_with_both_sides(finding.order if has_order else (), late, locator),
        shortest_ms=least.ms,
        timer=OutlastedTimer(
            *(timer.actor, locator.short(file), line, source.line_text(file, line), seconds),
            via and Via(locator.short(via[0]), via[1], source.line_text(*via)),
            "clock" if timer.is_reading else "sleep" if timer.kind == "sleep" else "limit",
        ),
    )


def _is_at_lock(late: Lateness) -> bool:
    held = (one for one in late.trace.events if one.site == late.wait.site)
    return any(access.mode == "lock" for event in held for access in event.accesses)


def _place_of(timer: Timer, trace: Trace) -> tuple[Line, Line | None]:
    """A thread that waits before it runs any line, as a Timer does, is known by its start."""
    if timer.via is None and source.is_standard(timer.where[0]):
        waiting = Event(timer.began, timer.actor, timer.strand, 0, "", 0)
        if (starter := places.starter(waiting, trace)) is not None:
            return trace.point(starter.site)[:2], None
    return timer.where, timer.via


def _with_both_sides(order: tuple[Step, ...], late: Lateness, locator: Locator) -> tuple[Step, ...]:
    """Add the late line and the failing one, if the order lacks their actors."""
    trace, wait = late.trace, late.wait
    if not order:
        held = Event(wait.began, wait.actor, wait.strand, 0, wait.site, wait.visit)
        order = (_step(places.out_of_plumbing(held, trace), trace, locator),)
    if trace.failing is None or (failing := _step(trace.failing, trace, locator)) in order:
        return order
    is_first = trace.failing.time < wait.began + wait.seconds
    if len({step.actor for step in order}) > 1:
        return order
    return (failing, *order) if is_first else (*order, failing)
