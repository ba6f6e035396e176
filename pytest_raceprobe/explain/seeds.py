"""Finds out whether a failure follows the seeds of its trial.

Every run has seeds, so a race that often fails would seem to. Runs with those seeds are compared
with runs that have fresh ones, or the seeds of a run that passed.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from pytest_raceprobe.experiment.compare import Arm
from pytest_raceprobe.explain.confirm import Confirmation, Gate
from pytest_raceprobe.explain.experiments import Experiments
from pytest_raceprobe.model.attempt import Attempt
from pytest_raceprobe.model.schedule import SEED_KINDS, Schedule

_HOPELESS = 7  # fresh seeds that all fail too
_MOST_WITH_SEEDS = 2
_RUNS_OF_PASSING_SEEDS = 2
# Hash seeds need cold children. If such a run takes this share of the time, orders are tried first.
_DEAR_SHARE = 0.05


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


def are_dear_to_try(experiments: Experiments, sample: Attempt) -> bool:
    is_slow = sample.seconds > _DEAR_SHARE * experiments.budget.seconds_left
    return "hash_seed" in sample.seeds and not sample.schedule.provoked and is_slow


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


def confirm(
    experiments: Experiments, gate: Gate, schedule: Schedule, attempt: Attempt
) -> Confirmation | None:
    """Return the confirmation if the failure follows the seeds in this schedule."""
    fresh, passed = without_seeds(schedule), list[Attempt]()
    if "hash_seed" in schedule.conditions:
        fresh = replace(fresh, cold=True)  # warm children have only a few seeds among them

    def fails_with_fresh_seeds() -> bool:
        experiments.begin("fresh_seeds")
        if (run := experiments.run(fresh)).failure is None:
            passed.append(run)
        return experiments.shows(run)

    result = gate.propose(schedule, attempt, Arm(fails_with_fresh_seeds))

    def is_over() -> bool:
        # Seeds that have passed can start warm, and are a sharper contrast if many fresh ones fail.
        has_contrast = bool(passed) and (fresh.cold or result.control.failures > 0)
        is_hopeless = not passed and result.control.trials >= _HOPELESS
        return result.replay.passes > 0 or has_contrast or is_hopeless

    gate.test(result, unless=is_over)
    if passed and not (result.is_confirmed or result.replay.passes):
        passing = gate.arm(replace(passed[0].seeded_schedule, cold=False), "passing_seeds")
        gate.test_against(result, passing)
        experiments.seeds_decide_nothing = passing.failures > 0
    if result.is_confirmed:
        gate.measure(result, with_control=not fresh.cold)
    if result.is_confirmed and result.is_reliable:
        return result
    gate.proposals.remove(result)
    return None
