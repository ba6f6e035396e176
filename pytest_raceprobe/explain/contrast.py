"""Explains a race that mostly fails left alone, where any pause at all would seem its cause.

There an order is believed only if the test passes without it.
"""

from collections.abc import Iterator
from dataclasses import replace

from pytest_raceprobe.explain.experiments import Experiments
from pytest_raceprobe.model.attempt import Attempt
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.trace import Trace
from pytest_raceprobe.search import orders
from pytest_raceprobe.search.conflicts import Conflict, find_conflicts
from pytest_raceprobe.search.flips import flips, keeping, promise

# A test that fails more than half of the time passes so many in a row once in 64, at most.
PASSING_RUNS = 6
_MOST_CONFLICTS = 5
IN_TURNS = Schedule(records="all")


def passes(experiments: Experiments, schedule: Schedule) -> bool:
    experiments.begin("contrast")
    return all(experiments.run(schedule).failure is None for _ in range(PASSING_RUNS))


def deciding_orders(experiments: Experiments, attempt: Attempt) -> Iterator[Attempt]:
    """A failing run for each conflict of this trace that passes when it's turned round."""
    trace = attempt.trace
    yield from _missing_waits(experiments, trace)
    for conflict in likeliest_conflicts(attempt):
        flip, kept = next(flips([conflict], trace), None), keeping(conflict, trace)
        if flip and kept and passes(experiments, Schedule((flip.pause,))):
            experiments.begin("enforce")
            if again := experiments.reproduce(replace(IN_TURNS, pauses=(kept,))):
                yield again


def _missing_waits(experiments: Experiments, failed: Trace) -> Iterator[Attempt]:
    """Let the others go first at the failing statement, and see what it then finds written.

    The failure may end the trial before that write, so that no failing trace has it.
    """
    if (failing := failed.failing) is None:
        return
    place = failing.locks[0][1] if failing.locks else failing.place
    waiting = replace(IN_TURNS, pauses=(orders.giving_way(failing.actor, place),))
    experiments.begin("contrast")
    for _ in range(PASSING_RUNS):
        if experiments.shows(passed := experiments.run(waiting)):
            return
    trace = experiments.passing_trace = passed.trace
    writes = [one for one in find_conflicts(trace) if one.second.event.place == failing.place]
    experiments.begin("enforce")
    for flip in sorted(flips(writes, trace), key=lambda one: -one.promise)[:_MOST_CONFLICTS]:
        if again := experiments.reproduce(replace(IN_TURNS, pauses=(flip.pause,))):
            yield again


def likeliest_conflicts(attempt: Attempt) -> list[Conflict]:
    """List the most promising conflicts of a trace, one for each pair of lines."""
    conflicts = [one for one in find_conflicts(attempt.trace) if not one.is_synchronised]
    by_lines: dict[frozenset[str], Conflict] = {}
    for conflict in sorted(conflicts, key=lambda one: -promise(one, attempt.trace)):
        by_lines.setdefault(conflict.lines, conflict)
    return list(by_lines.values())[:_MOST_CONFLICTS]
