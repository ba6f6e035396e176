"""Reads from a failing trace which timer a pause outlasted, and by how much."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from pytest_raceprobe.explain.windows import Window
from pytest_raceprobe.model import sites
from pytest_raceprobe.model.attempt import Attempt
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.trace import Timer, Trace, Wait
from pytest_raceprobe.search import orders
from pytest_raceprobe.search.timers import POLLING_ROUNDS, expired_during, is_own

_SHORTEST_TIMER = 0.001  # a shorter sleep only lets others run


@dataclass(frozen=True)
class Lateness:
    """An actor that was too late for a timer."""

    wait: Wait
    timer: Timer  # for a loop or a reading, `seconds` is how long that allowed in all
    seconds: float  # the least that is known to fail
    trace: Trace


def estimate(attempt: Attempt, known: Timer | None = None) -> Lateness | None:
    """Read it from one failing trace. `known` is a timer that an experiment has blamed."""
    trace = attempt.trace
    waits = [one for one in trace.waits if one.kind in ("sleep", "order", "give way")]
    if (wait := max(waits, key=lambda one: one.seconds, default=None)) is None:
        return None
    timer = _again(known, wait, trace) if known else _outlasted(attempt, wait)
    if timer is None:
        return None
    if timer.is_reading:
        return Lateness(wait, timer, trace.paused_seconds(until=timer.began), trace)
    due = timer.due
    rounds = [one for one in trace.timers if (one.strand, one.key) == (timer.strand, timer.key)]
    if len(during := [one for one in rounds if wait.began < one.ended <= timer.ended]) > 1:
        timer = timer._replace(kind="limit", seconds=timer.ended - during[0].began)
    seconds = trace.paused_seconds(min(wait.began, timer.began), due)
    return Lateness(wait, timer, seconds, trace)


def _again(known: Timer, wait: Wait, trace: Trace) -> Timer:
    same = [
        one for one in trace.timers if one.key == known.key and one.is_reading == known.is_reading
    ]
    same = [one for one in same if one.is_reading or one.has_expired]
    ended = wait.began + wait.seconds
    during = [one for one in same if one.began <= ended]
    after = [one for one in same if one.began > ended and one.is_reading]
    return (after[:1] or during[-1:] or [known])[0]


def _outlasted(attempt: Attempt, wait: Wait) -> Timer | None:
    """Pick a sleep that ended during the pause, in an actor that then overtook the held one."""
    trace = attempt.trace
    expired = expired_during(wait, trace)
    rounds = Counter((one.strand, one.key) for one in expired)
    expired = [one for one in expired if rounds[one.strand, one.key] < POLLING_ROUNDS]
    expired = [one for one in expired if one.seconds >= _SHORTEST_TIMER]
    pause = None if wait.rule is None else attempt.schedule.pauses[wait.rule]
    window = None if wait.rule is None else Window.of(attempt, wait.rule)
    rivals = {one.strand for one in trace.events if pause and one.site == pause.until}
    rivals |= {trace.failing.strand} if trace.failing else set()
    if window is not None and not (pause and pause.is_order):
        rivals |= {conflict.first.event.strand for conflict in window.overtaking}

    def is_likely(timer: Timer) -> bool:
        is_the_tests = timer.kind == "sleep" and timer.where[0] in trace.test_files
        # An order that took this long was waiting for the sleep, through whoever joins its actor.
        is_most_of_the_wait = timer.seconds > wait.seconds / 2
        return timer.strand in rivals or (
            is_the_tests and pause is not None and bool(pause.ms or is_most_of_the_wait)
        )

    def rank(timer: Timer) -> tuple[bool, bool, float]:
        return timer.where[0] in trace.test_files, is_own(timer, trace), timer.seconds

    likely = [one for one in expired if one.strand != wait.strand and is_likely(one)]
    return max(likely, key=rank, default=None)


def span_of(lateness: Lateness) -> float:
    """Return how long the timer is. For readings, that is from the one that began the count."""
    timer, wait, timers = lateness.timer, lateness.wait, lateness.trace.timers
    if not timer.is_reading:
        return timer.seconds
    before = [one for one in timers if one.is_reading and one.began <= wait.began]
    meanwhile = {one.key for one in timers if wait.began < one.began <= wait.began + wait.seconds}
    starts = [one for one in before if one.key not in meanwhile] or before
    return lateness.seconds + (wait.began - starts[-1].began if starts else 0.0)


def as_sleep(attempt: Attempt, wait: Wait) -> Callable[[float], Schedule]:
    """Return a function that gives the schedule with this wait made a sleep of so many seconds."""
    schedule = attempt.schedule
    others = tuple(one for rule, one in enumerate(schedule.pauses) if rule != wait.rule)
    held = Pause(actor=orders.literal(wait.actor), at=wait.site, visit=wait.visit, until=sites.IDLE)
    held = held if wait.rule is None else schedule.pauses[wait.rule]

    def sleeping(seconds: float) -> Schedule:
        ms = round(1000 * seconds, 1)
        visit = held.visit if held.is_native else wait.visit
        pause = replace(held, ms=ms, until=None, by=None, until_visit=None, visit=visit)
        return Schedule((*others, pause), conditions=schedule.conditions)

    return sleeping
