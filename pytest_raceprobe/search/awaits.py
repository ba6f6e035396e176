"""Finds the `await` at which a task can be made late without stopping its loop."""

from collections.abc import Iterator
from dataclasses import replace

from pytest_raceprobe.model import sites, tasks
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.tasks import Wake
from pytest_raceprobe.model.trace import Event, Place, Trace, Wait
from pytest_raceprobe.search import orders

# A pinned pause that gives way waits for no timer that is much further off.
_PINNED_SECONDS = 0.2


def share_a_loop(one: Event, other: Event) -> bool:
    is_task = tasks.is_task(one.actor) or tasks.is_task(other.actor)
    return is_task and tasks.thread_of(one.actor) == tasks.thread_of(other.actor)


def are_machinery(*events: Event) -> bool:
    return tasks.MACHINERY.issuperset(sites.split(event.site)[0] for event in events)


def is_bookkeeping(one: Event, other: Event) -> bool:
    return share_a_loop(one, other) and are_machinery(one, other)


def steps(trace: Trace) -> list[tuple[Event, Wake | None]]:
    """List each time that a task was resumed, with the arrival that led to it."""
    return trace.derived(_steps)


def _steps(trace: Trace) -> list[tuple[Event, Wake | None]]:
    return [
        (event, Wake._make(wake.resource) if isinstance(wake.resource, tuple) else None)
        for event in trace.events
        if not event.site and event.accesses and (wake := event.accesses[-1]).mode == "wake"
    ]


def overtaken(trace: Trace) -> Iterator[Wake]:
    """The arrivals that a timer came before, or together with."""
    for event in trace.events:
        for access in event.accesses:
            if access.mode == "overdue" and isinstance(access.resource, tuple):
                yield Wake._make(access.resource)


def wake_before(event: Event, rival: Event, trace: Trace) -> Wake | None:
    """The last arrival without which a loop couldn't have come to `event`, other than `rival`'s."""
    wakes = [(step, wake) for step, wake in steps(trace) if wake and step.time <= event.time]
    if tasks.is_task(event.actor):
        found = [wake for step, wake in wakes if step.strand == event.strand]
        return max(found, key=lambda wake: wake.time, default=None)
    # A plain callback, which most likely follows from the latest step of another task.
    found = [
        wake
        for step, wake in wakes
        if step.strand != rival.strand and tasks.thread_of(wake.actor) == event.actor
    ]
    return next(reversed(found), None)


def holding(wake: Wake) -> Pause:
    return orders.giving_way(wake.actor, Place(wake.site, wake.visit))


def past_timer(wake: Wake, seconds: float) -> Pause:
    """Until a timer that is `seconds` later has fallen due, given patience for that long."""
    # Behind a held timer the others wait too, so the loop would look idle at once.
    is_timed = wake.is_timer or seconds > _PINNED_SECONDS
    return (
        replace(holding(wake), until=None, ms=milliseconds(seconds)) if is_timed else holding(wake)
    )


def starting_late(wake: Wake, seconds: float, trace: Trace) -> Pause | None:
    """Timers keep their order, so a sleep ends after another only if it begins later."""
    inside = trace.point(wake.site).inside
    if not (wake.is_timer and inside):
        return None
    return replace(holding(wake), at=inside[-1], until=None, ms=milliseconds(seconds))


def milliseconds(seconds: float) -> float:
    """Safely longer, and coarse enough that two surveys agree on it."""
    return 10.0 * round(130 * seconds + 1.5)


def resumed(wait: Wait, is_held_at_await: bool, trace: Trace) -> float:
    """When a task's wait had had its effect: the loop's other tasks may run only after it."""
    ended = wait.began + wait.seconds
    thread = tasks.thread_of(wait.actor)
    if not is_held_at_await and any(
        event.site and wait.began < event.time < ended and tasks.thread_of(event.actor) != thread
        for event in trace.events
    ):
        return ended
    own = [step.time for step, _ in steps(trace) if step.strand == wait.strand]
    # A timeout may resume it while what it awaited is still held.
    since = wait.began if is_held_at_await else ended
    return next((time for time in own if time > since), ended)


def is_await(actor: str, site: str, trace: Trace) -> bool:
    """Whether a pause there holds back an arrival. Anywhere else it stops the whole loop."""
    is_line = not sites.without_moment(site)[1]
    return tasks.is_task(actor) and is_line and trace.point(site).awaits
