"""Puts a confirmed cause into the terms of the report."""

from dataclasses import replace

from pytest_raceprobe.diagnose.evidence import Incident
from pytest_raceprobe.diagnose.stacks import Locator
from pytest_raceprobe.engine import causes
from pytest_raceprobe.explain.confirmation import Confirmation
from pytest_raceprobe.explain.story import tell
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import SEED_KINDS, Schedule
from pytest_raceprobe.model.trace import Event, Trace
from pytest_raceprobe.report.model import BlamedPause, Finding, Step, Via


def with_cause(
    finding: Finding, result: Confirmation, failure: Incident | None, locator: Locator
) -> Finding:
    trace, schedule = result.attempt.trace, result.schedule
    story = tell(result.attempt)
    pauses = [_blame(pause, trace, locator) for pause in schedule.pauses]
    sleeps = [
        pause.ms
        for pause in schedule.pauses
        if pause.ms and pause.until is None and pause.on != "collective"
    ]
    finding = replace(
        finding,
        cause=story.sentence,
        order=tuple(_step(event, trace, locator) for event in story.steps),
        resource=story.resource,
        pauses=tuple(pauses),
        shortest_ms=round(sum(sleeps), 1) if sleeps else None,
    )
    seeds = {kind: value for kind, value in schedule.conditions.items() if kind in SEED_KINDS}
    return causes.with_seeds(causes.with_fault(finding, trace, failure, locator), seeds)


def _step(event: Event, trace: Trace, locator: Locator) -> Step:
    point, via = trace.point(event.site), None
    if event.via is not None and (own := trace.point(event.via.site)).file:
        via = Via(locator.short(own.file), own.line, own.text)
    file = point.file and locator.short(point.file)
    text = point.text if file else f"jitter({event.site!r})"
    return Step(event.actor, file, point.line, point.function, text, via)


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


def earlier_trial(first_failure: int) -> str:
    if first_failure == 2:
        return "it can't run twice in one process: it passed once, and has failed ever since"
    return (
        f"an earlier trial left something behind in this process: it passed {first_failure - 1} "
        "times, and has failed ever since, with or without pauses"
    )
