"""Fills a finding in from a failing run: its causes as types, and its steps as they're shown."""

import errno
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

from pytest_raceprobe.diagnose.evidence import Frames, Incident
from pytest_raceprobe.diagnose.stacks import Locator, test_frames
from pytest_raceprobe.explain import places
from pytest_raceprobe.explain.lateness import Lateness, span_of
from pytest_raceprobe.explain.passing_runs import as_passed
from pytest_raceprobe.explain.story import tell, tell_deadlock
from pytest_raceprobe.model import sites
from pytest_raceprobe.model.attempt import Attempt
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import SEED_KINDS, Schedule
from pytest_raceprobe.model.sites import RETURN_TEXT
from pytest_raceprobe.model.trace import Event, Fault, Line, Place, Timer, Trace
from pytest_raceprobe.model.wall_clock import UNITS
from pytest_raceprobe.report.causes import (
    Cause,
    Deadlock,
    EarlyExit,
    Late,
    LateNative,
    Outlasted,
    PortInUse,
    Told,
    UnderCondition,
)
from pytest_raceprobe.report.model import (
    BlamedPause,
    Condition,
    ConditionKind,
    Finding,
    Margin,
    OutlastedTimer,
    Step,
    Via,
)
from pytest_raceprobe.report.text import causes
from pytest_raceprobe.system import source

_FAULTS = ("port_taken", "wall_clock", "short_read", "killed")
_IN_USE = os.strerror(errno.EADDRINUSE).lower()


class Explained(NamedTuple):
    """A finding with its steps and conditions, and the causes that are yet to be put into words."""

    finding: Finding
    causes: tuple[Cause, ...] = ()
    remarks: tuple[str, ...] = ()

    def in_words(self) -> Finding:
        return causes.told(self.finding, self.causes, self.remarks)


def of_replay(
    finding: Finding,
    schedule: Schedule,
    attempt: Attempt,
    failure: Incident | None,
    locator: Locator,
    passing: Sequence[Trace],
) -> Explained:
    """Explain a finding by a confirmed schedule. `attempt` failed under it, or under its like."""
    pauses = tuple(_blame(pause, attempt.trace, locator) for pause in schedule.pauses)
    sleeps = [
        one.ms for one in schedule.pauses if one.ms and not one.until and one.on != "collective"
    ]
    finding = replace(finding, pauses=pauses, shortest_ms=round(sum(sleeps), 1) if sleeps else None)
    explained = _of_fault(finding, attempt.trace, failure, locator)
    return with_seeds(explained or of_story(finding, attempt, locator, passing), schedule)


def of_story(
    finding: Finding, attempt: Attempt, locator: Locator, passing: Sequence[Trace]
) -> Explained:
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

    story = tell(attempt, passing)
    if (locked := tell_deadlock(attempt.trace, is_stuck_at)) is not None:
        if any(isinstance(cause, Deadlock) and cause.is_cycle for cause in locked.causes):
            story = locked
        elif finding.kind == "hang":
            story = replace(story, causes=(*story.causes, *locked.causes))
    events = {_step(*step, locator): step[0] for step in story.steps}
    steps = tuple(events)
    passed = tuple(steps[number] for number in as_passed(list(events.values()), passing))
    finding = replace(finding, order=steps, passing_order=passed, resource=story.resource)
    return Explained(finding, story.causes)


def with_seeds(explained: Explained, schedule: Schedule) -> Explained:
    seeds = [
        Condition(cast(ConditionKind, kind), cast(Any, value))
        for kind, value in schedule.conditions.items()
        if kind in SEED_KINDS
    ]
    finding = replace(explained.finding, conditions=(*explained.finding.conditions, *seeds))
    added = (UnderCondition(seed.kind) for seed in seeds)
    return explained._replace(finding=finding, causes=(*explained.causes, *added))


def _of_fault(
    finding: Finding, trace: Trace, failure: Incident | None, locator: Locator
) -> Explained | None:
    """Name the line at which a fault struck, and the one that then failed."""
    faults = [fault for fault in trace.faults if fault.kind in _FAULTS]
    if not faults:
        return None
    fault, value = faults[0], cast(int | str, faults[0].actor)
    sides: Sequence[Fault | Incident | None]
    if fault.kind == "wall_clock":
        sides = readings = [
            one for one in trace.faults if one.kind in ("before the turn", "wall_clock")
        ]
        fault = fault._replace(resource=UNITS[int(readings[-1].resource)])
        value = fault.resource
    elif fault.kind == "short_read":
        fault = max(faults, key=lambda cut: _suspicion(cut, failure))
        sides, value = (fault, failure), fault.resource
    else:
        refusals = {one.resource: one for one in reversed(trace.faults) if one.kind == "refused"}
        fault = next((one for one in faults if one.resource in refusals), fault)
        sides = (fault, refusals.get(fault.resource, failure))
        value = fault.actor if fault.kind == "killed" else int(fault.resource.split()[-1])
    kind = cast(ConditionKind, fault.kind)
    steps = [_step_in(one.actor, one.frames, locator) for one in sides if one is not None]
    finding = replace(
        finding,
        order=tuple(filter(None, dict.fromkeys(steps) if kind == "short_read" else steps)),
        resource=fault.resource if kind == "killed" else None,
        conditions=(Condition(kind, value),),
    )
    return Explained(finding, (UnderCondition(kind, fault.actor, fault.resource),))


def _suspicion(cut: Fault, failure: Incident | None) -> tuple[bool, bool, float]:
    """Rank a short read. The standard library's own reads loop."""
    is_bare = not any(source.is_standard(file) for file, _, _ in test_frames(cut.frames)[-1:])
    return is_bare, failure is not None and cut.actor == failure.actor, cut.time


def _step_in(actor: str, frames: Frames, locator: Locator) -> Step | None:
    if (frame := locator.blame(frames)) is None:
        return None
    file, line, function = frame
    return Step(actor, locator.short(file), line, function, source.line_text(file, line))


def with_port_advice(finding: Finding, *, has_tried: bool) -> Finding:
    """For "Address already in use" with no other cause. torch gives only the words, not errno."""
    if finding.cause or _IN_USE not in finding.message.lower():
        return finding
    finding = replace(finding, conditions=(Condition("port_taken"),))
    return causes.told(finding, [PortInUse(has_tried)])


def _step(event: Event, trace: Trace, locator: Locator) -> Step:
    if (moment := causes.moment_in_words(event.site)) is not None:
        return Step(event.actor, "", 0, "", moment)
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


def as_measured(number: float) -> float:
    """Round a time to two digits, since it's measured to about a tenth."""
    return float(f"{number:.2g}")


def margin(actor: str, site: str, seconds: float, trace: Trace, locator: Locator) -> Margin:
    held = next((one for one in trace.events if (one.actor, one.site) == (actor, site)), None)
    point = trace.point(places.out_of_plumbing(held, trace).site if held else site)
    file = point.file and locator.short(point.file)
    text = point.text or (site if sites.split_native(site)[0] else f"jitter({site!r})")
    return Margin(as_measured(1000 * seconds), actor, file, point.line, text)


def with_timer(
    explained: Explained, late: Lateness, locator: Locator, *, is_timing: bool
) -> Explained:
    """Add which timer counted on whom, and by how much it may be missed."""
    finding, timer, trace = explained.finding, late.timer, late.trace
    if is_timing:  # that a wait came before what it waited for says nothing
        finding = replace(finding, resource=None)
    least = margin(late.wait.actor, late.wait.site, late.seconds, trace, locator)
    (file, line), via = _place_of(timer, trace)
    outlasted = OutlastedTimer(
        *(timer.actor, locator.short(file), line, source.line_text(file, line)),
        as_measured(span_of(late)) if timer.is_reading else float(f"{timer.seconds:.3g}"),
        via and Via(locator.short(via[0]), via[1], source.line_text(*via)),
        "clock" if timer.is_reading else "sleep" if timer.kind == "sleep" else "limit",
    )
    may_overlap = len(finding.order) > 2 and not _is_at_lock(late)
    shared, is_native = (
        finding.resource if may_overlap else None,
        sites.split_native(late.wait.site)[0],
    )
    cause = Outlasted(outlasted, least, is_timing, shared, bool(is_native))
    is_unrecorded = any(isinstance(one, LateNative | EarlyExit) for one in explained.causes)
    is_more_than_late = bool(
        finding.resource or finding.conditions or (is_unrecorded and not is_timing)
    )
    replaced = Late if is_more_than_late else Told
    kept = [one for one in explained.causes if not isinstance(one, replaced)]
    order = finding.order if is_more_than_late or late.wait.kind == "order" else ()
    finding = replace(
        finding, order=_with_both_sides(order, late, locator), shortest_ms=least.ms, timer=outlasted
    )
    return explained._replace(finding=finding, causes=(*kept, cause))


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
