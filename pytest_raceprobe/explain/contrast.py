"""Explains a race that mostly fails left alone, where any pause at all would seem its cause.

There an order is proposed together with its opposite, against which it's then compared.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from pytest_raceprobe.explain.experiments import Experiments
from pytest_raceprobe.model.attempt import Attempt
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.trace import Trace
from pytest_raceprobe.search import orders
from pytest_raceprobe.search.conflicts import Conflict, find_conflicts
from pytest_raceprobe.search.flips import flips, keeping, promise

_SCREENING_RUNS = 2
_MOST_CONFLICTS = 5
IN_TURNS = Schedule(records="all")


class Opposites(NamedTuple):
    """A run that failed in one order, and a schedule that has passed in the other."""

    failed: Attempt
    passing: Schedule


def _passing_run(experiments: Experiments, schedule: Schedule) -> Attempt | None:
    experiments.begin("contrast")
    for _ in range(_SCREENING_RUNS):
        if experiments.shows(attempt := experiments.run(schedule)):
            return None
    return attempt


def _failing_run(experiments: Experiments, pause: Pause) -> Attempt | None:
    experiments.begin("enforce")
    attempt = experiments.run(replace(IN_TURNS, pauses=(pause,)))
    return attempt if experiments.shows(attempt) and attempt.trace.reached() else None


def opposites(experiments: Experiments, attempt: Attempt) -> Iterator[Opposites]:
    """Yield a pair for each conflict of this trace that passes when it's turned round."""
    trace = attempt.trace
    yield from _missing_waits(experiments, trace)
    for conflict in likeliest_conflicts(attempt):
        flip, kept = next(flips([conflict], trace), None), keeping(conflict, trace)
        if flip is None or kept is None:
            continue
        passed = _passing_run(experiments, turned := Schedule((flip.pause,)))
        if passed and not passed.failure and (again := _failing_run(experiments, kept)):
            yield Opposites(again, turned)


def _missing_waits(experiments: Experiments, failed: Trace) -> Iterator[Opposites]:
    """Let the others go first at the failing statement, and see what it then finds written.

    The failure may end the trial before that write, so that no failing trace has it.
    """
    if (failing := failed.failing) is None:
        return
    place = failing.locks[0][1] if failing.locks else failing.place
    waiting = replace(IN_TURNS, pauses=(orders.giving_way(failing.actor, place),))
    if (passed := _passing_run(experiments, waiting)) is None:
        return
    experiments.passing_traces.appendleft(trace := passed.trace)
    writes = [one for one in find_conflicts(trace) if one.second.event.place == failing.place]
    for flip in sorted(flips(writes, trace), key=lambda one: -one.promise)[:_MOST_CONFLICTS]:
        if again := _failing_run(experiments, flip.pause):
            yield Opposites(again, waiting)


def likeliest_conflicts(attempt: Attempt) -> list[Conflict]:
    """List the most promising conflicts of a trace, one for each pair of lines."""
    conflicts = [one for one in find_conflicts(attempt.trace) if not one.is_synchronised]
    by_lines: dict[frozenset[str], Conflict] = {}
    for conflict in sorted(conflicts, key=lambda one: -promise(one, attempt.trace)):
        by_lines.setdefault(conflict.lines, conflict)
    return list(by_lines.values())[:_MOST_CONFLICTS]
