"""Finds out whether a failure follows the seeds of its trial.

Every run has seeds, so a race that often fails would seem to. The test is Fisher's exact one, on
runs with those seeds against runs with fresh ones.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from pytest_raceprobe.explain.confirmation import (
    CONFIRMING_SECONDS,
    LEAST_RUNS,
    MOST_RUNS,
    Confirmation,
)
from pytest_raceprobe.explain.experiments import Experiments, OutOfTime
from pytest_raceprobe.model.attempt import Attempt, Purpose
from pytest_raceprobe.model.schedule import SEED_KINDS, Schedule

_LUCK = 0.01
_LEAST_CONTROLS = 3
_HOPELESS = 7  # fresh seeds that all fail too
_MOST_WITH_SEEDS = 2
_RUNS_OF_PASSING_SEEDS = 2


def has_seeds(schedule: Schedule) -> bool:
    return any(kind in schedule.conditions for kind in SEED_KINDS)


def without_seeds(schedule: Schedule) -> Schedule:
    rest = {kind: value for kind, value in schedule.conditions.items() if kind not in SEED_KINDS}
    return replace(schedule, conditions=rest)


def without_and_then_with(samples: Iterable[Attempt]) -> Iterator[Attempt]:
    """An order is sought without the seeds, and only in the end for a failure that needs both."""
    provoked = []
    for sample in samples:
        provoked += [sample] if sample.schedule.provoked and sample.trace.waits else []
        yield replace(sample, schedule=without_seeds(sample.schedule))
    for sample in [one for one in provoked if one.seeds][:_MOST_WITH_SEEDS]:
        yield replace(sample, schedule=sample.seeded_schedule)


def seeds_alone(experiments: Experiments, sample: Attempt) -> Iterator[tuple[Schedule, Attempt]]:
    """With no pause: each kind of seed, and then all. A race is usually let off with one run."""
    if not sample.seeds or experiments.seeds_decide_nothing:
        return
    experiments.begin("seeds_alone")
    # Where it often fails anyway, the seeds of a run that passed are the quickest to tell.
    passed = experiments.unpaused_pass if experiments.comes_often_unpaused else None
    if passed is not None and passed.seeds.keys() >= sample.seeds.keys():
        again = Schedule(records="nothing", conditions=passed.seeds)
        runs = (experiments.run(again) for _ in range(_RUNS_OF_PASSING_SEEDS))
        experiments.seeds_decide_nothing = any(map(experiments.shows, runs))
        if experiments.seeds_decide_nothing:
            return
    together = Schedule(records="nothing", conditions=sample.seeds)
    if not experiments.shows(attempt := experiments.run(together)):
        return
    for kind, value in sample.seeds.items() if len(sample.seeds) > 1 else ():
        yield replace(together, conditions={kind: value}), attempt
    yield together, attempt


def follows_seeds(experiments: Experiments, result: Confirmation) -> bool:
    """Fills in the counts. Time is shared between the two sides, since only one may start warm."""
    fresh = without_seeds(result.schedule)
    if "hash_seed" in result.schedule.conditions:
        fresh = replace(fresh, cold=True)  # warm children have only a few seeds among them
    # Seeds that have passed can start warm, and are a sharper contrast where many fresh ones fail.
    passing: Confirmation | None = None
    seconds = control_seconds = 0.0

    def luck() -> float:
        sides = [(result.control_runs, result.control_failures)]
        sides += [(passing.runs, passing.failures)] if passing and passing.runs else []
        return len(sides) * min(
            chance_of_split(result.runs, result.failures, *side) for side in sides
        )

    with contextlib.suppress(OutOfTime):
        while min(result.runs, result.control_runs) < MOST_RUNS:
            is_enough = result.runs >= LEAST_RUNS and result.control_runs >= _LEAST_CONTROLS
            if is_enough and seconds > CONFIRMING_SECONDS and luck() < _LUCK:
                break
            is_due = seconds <= control_seconds or result.control_runs == MOST_RUNS
            if result.runs < LEAST_RUNS or (is_due and result.runs < MOST_RUNS):
                experiments.begin("confirm", Purpose.CONFIRM)
                seconds += _count(experiments, result).seconds
                if result.runs - result.failures > result.runs // 10:
                    return False
            elif passing and passing.runs < LEAST_RUNS and (fresh.cold or result.control_failures):
                experiments.begin("passing_seeds")
                control_seconds += _count(experiments, passing).seconds
                if passing.failures:
                    experiments.seeds_decide_nothing = True
                    break  # the same seeds pass and fail, so more runs would only cost time
            else:
                experiments.begin("fresh_seeds")
                attempt = experiments.run(fresh)
                result.control_runs += 1
                result.control_failures += experiments.shows(attempt)
                control_seconds += attempt.seconds
                if result.control_failures == result.control_runs == _HOPELESS:
                    return False
                if passing is None and attempt.failure is None:
                    passing = Confirmation(replace(attempt.seeded_schedule, cold=False), attempt)
    return luck() < _LUCK


def _count(experiments: Experiments, side: Confirmation) -> Attempt:
    attempt = experiments.run(side.schedule)
    side.runs += 1
    side.failures += experiments.shows(attempt)
    return attempt


def chance_of_split(runs: int, failed: int, controls: int, failed_controls: int) -> float:
    """The chance of so many of the failures falling to one side, if the sides were alike."""
    failures = failed + failed_controls
    ways = sum(
        math.comb(runs, share) * math.comb(controls, failures - share)
        for share in range(failed, min(runs, failures) + 1)
    )
    return ways / math.comb(runs + controls, failures)
