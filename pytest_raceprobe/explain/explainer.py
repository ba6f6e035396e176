"""Runs the passes over failing attempts, and takes what they propose to the gate."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from pytest_raceprobe.experiment.budget import OutOfTime
from pytest_raceprobe.experiment.compare import Answer
from pytest_raceprobe.explain import contrast, seeds
from pytest_raceprobe.explain.confirm import LEAST_RUNS, Confirmation, Gate
from pytest_raceprobe.explain.experiments import Experiments
from pytest_raceprobe.explain.passes import PASSES, anchored, enforce, overdue, repeat, trimmed
from pytest_raceprobe.model.attempt import Attempt
from pytest_raceprobe.model.pause import MOST_PAUSES, Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.trace import Trace
from pytest_raceprobe.search import timers

_MOST_SHOWN = 6
_LONG_WAIT = 0.2
_RUNS_FOR_THE_GATE = 2 * (LEAST_RUNS - 1)
# Orders that are proposed before seeds that are dear to try.
_ORDERS_BEFORE_SEEDS = 2
# Proposals. A test that fails by chance gives the passes no end of failing runs to start from.
_MOST_WHERE_IT_FAILS_ANYWAY = 6


def explain(
    experiments: Experiments, samples: Iterable[Attempt], unavoidable: Attempt | None = None
) -> Confirmation | None:
    """Return the first proposal that is confirmed and reliable, or else the one that came nearest.

    `unavoidable` is a run of a test that has failed in every order so far.
    """
    gate = Gate(experiments)
    with contextlib.suppress(OutOfTime):
        if unavoidable is not None:
            found = _by_contrast(experiments, gate, unavoidable)
        else:
            found = _by_passes(experiments, gate, samples)
        if found is not None:
            return found
    best = gate.best()
    if best is not None and best.replay.failures and best.answer is Answer.UNDECIDED:
        gate.test(best)
    return best


def _is_good(gate: Gate, result: Confirmation) -> bool:
    if result.is_confirmed:
        gate.measure(result)
    return result.is_confirmed and result.is_reliable


def _by_passes(
    experiments: Experiments, gate: Gate, samples: Iterable[Attempt]
) -> Confirmation | None:
    has_contrasted = False
    for schedule, attempt in _candidates(experiments, samples):
        if seeds.has_seeds(schedule):
            if (result := seeds.confirm(experiments, gate, schedule, attempt)) is not None:
                return result
        elif all(schedule != known.schedule for known in gate.proposals):
            if _is_good(gate, result := _tested(gate, schedule, attempt)):
                return result
            if result.mostly_fails_left_alone and not has_contrasted:
                has_contrasted = True
                if (found := _by_contrast(experiments, gate, attempt)) is not None:
                    return found
            if result.is_reliable:
                gate.test(result, unless=result.is_unreliable)
                if _is_good(gate, result) or result.answer is Answer.NO_MORE:
                    return result
            if (
                sum(one.control.failures > 0 for one in gate.proposals)
                >= _MOST_WHERE_IT_FAILS_ANYWAY
            ):
                break
    return None


def _tested(gate: Gate, schedule: Schedule, attempt: Attempt) -> Confirmation:
    result = gate.propose(schedule, attempt)
    gate.test(result, unless=lambda: result.is_unreliable() or result.mostly_fails_left_alone)
    # If the test passes when its threads take turns, that is a like run for an order. It isn't for
    # a sleep, under which they don't.
    if result.mostly_fails_left_alone and schedule.takes_turns and schedule.pauses:
        gate.test_against(result, gate.arm(contrast.IN_TURNS, "contrast"))
    return result


def _by_contrast(experiments: Experiments, gate: Gate, failed: Attempt) -> Confirmation | None:
    for attempt, passing in contrast.opposites(experiments, failed):
        result = gate.propose(_pinned(attempt.schedule, attempt.trace), attempt)
        gate.test_against(result, gate.arm(passing, "contrast"))
        if _is_good(gate, result):
            return result
    return None


def _candidates(
    experiments: Experiments, samples: Iterable[Attempt]
) -> Iterator[tuple[Schedule, Attempt]]:
    """Yield schedules pinned as a user would paste them, so that those are what is confirmed."""
    repeats, tried, put_off = experiments.repeats, list[Attempt](), list[Attempt]()
    seed_kinds: list[set[str]] = []
    for sample in seeds.without_and_then_with(samples):
        if set(sample.seeds) not in seed_kinds:  # if seeds decide it, any one sample shows that
            seed_kinds.append(set(sample.seeds))
            if seeds.are_dear_to_try(experiments, sample):
                put_off.append(sample)
            else:
                yield from seeds.seeds_alone(experiments, sample)
        if not sample.schedule.provoked:
            continue
        tried.append(trimmed(sample))
        for stages in _simplifications(experiments, sample):
            simplest, first = stages[0], stages[-1]
            for schedule in _variations(simplest):
                yield _pinned(schedule, simplest.trace), simplest
            experiments.repeats = repeats + 2  # luck has misled the passes
            if any(pause.is_native for pause in first.schedule.pauses):
                # The first stage names no line, so one in between is worth more.
                yield from ((_pinned(one.schedule, one.trace), one) for one in stages[1:-1][:2])
            if first is not simplest and len(first.schedule.pauses) <= _MOST_SHOWN:
                yield _pinned(first.schedule, first.trace), first
        if not experiments.budget.allows(experiments.run_seconds * (1 + _RUNS_FOR_THE_GATE)):
            yield tried[-1].schedule, tried[-1]  # there's no time to make it simpler
        while put_off and len(tried) >= _ORDERS_BEFORE_SEEDS:
            yield from seeds.seeds_alone(experiments, put_off.pop())
    for sample in put_off:
        yield from seeds.seeds_alone(experiments, sample)
    for sample in tried[:2]:
        yield sample.schedule, sample


def _simplifications(experiments: Experiments, sample: Attempt) -> Iterator[list[Attempt]]:
    """The stages that each way of starting leads to, if it makes the sample fail again."""
    experiments.latest_failure = None
    # Sleeps leave the order to luck, and many pauses take many runs to cut down.
    scatter = sample.schedule.scatter
    is_vague = scatter and (scatter.shortest_ms or len(sample.trace.waits) > 3 * _MOST_SHOWN)
    starts = (overdue, enforce, repeat) if is_vague else (overdue, repeat, enforce)
    if len(sample.trace.waits) == 1 and sample.trace.waits[0].kind == "sleep":
        starts = (repeat, overdue, enforce)
    for start in starts:
        origin = (experiments.latest_failure or sample) if start is enforce else sample
        if stages := _simplify(experiments, start, origin):
            yield stages


def _simplify(
    experiments: Experiments,
    start: Callable[[Experiments, Attempt], Attempt | None],
    sample: Attempt,
) -> list[Attempt]:
    """Each stage that failed, the simplest first."""
    stages: list[Attempt] = []
    experiments.begin(start.__name__, reserve=_RUNS_FOR_THE_GATE)
    with contextlib.suppress(OutOfTime):
        if (again := start(experiments, sample)) is not None:
            stages.append(again)
            for name, improve in PASSES.items():
                experiments.begin(name, reserve=_RUNS_FOR_THE_GATE)
                if (better := improve(experiments, stages[0])) is not None:
                    stages.insert(0, better)
    return [stage for stage in stages if len(stage.schedule.pauses) <= MOST_PAUSES]


def _variations(attempt: Attempt) -> Iterator[Schedule]:
    yield attempt.schedule
    if any(wait.seconds > _LONG_WAIT for wait in attempt.trace.waits):
        yield _with_time_limits(attempt)
    if (
        all(pause.ms and not pause.until for pause in attempt.schedule.pauses)
        and attempt.trace.timers
    ):
        pauses = (replace(one, ms=round(2 * (one.ms or 0), 1)) for one in attempt.schedule.pauses)
        yield replace(attempt.schedule, pauses=tuple(pauses))  # it may have been only just enough
        yield from _with_head_start(attempt)
        return
    if (more := anchored(attempt)) is not None and len(more.pauses) <= MOST_PAUSES:
        yield more


def _with_head_start(attempt: Attempt) -> Iterator[Schedule]:
    """A limit runs out only if the late actor was there first, which a sleep leaves to luck."""
    trace, schedule = attempt.trace, attempt.schedule
    for wait in trace.waits[:1]:
        limits = [one for one in timers.expired_during(wait, trace) if one.kind == "limit"]
        if limits and (first := timers.head_start(wait.strand, wait.began, limits[0], trace)):
            yield replace(schedule, pauses=(first, *schedule.pauses))


def _pinned(schedule: Schedule, trace: Trace) -> Schedule:
    records = "nothing" if schedule.records == "nothing" else "own"
    pauses = tuple(_plainest(pause, trace) for pause in schedule.pauses)
    return Schedule(
        pauses,
        records=records,  # type: ignore[arg-type]
        switch_interval=schedule.switch_interval,
        one_cpu=schedule.one_cpu,
        conditions=schedule.conditions,
    )


def _plainest(pause: Pause, trace: Trace) -> Pause:
    """Without the details that single nothing out."""
    at = [one for one in trace.events if one.site == pause.at]
    if (
        pause.visit == 1
        and at
        and all(event.visit == 1 for event in at)
        and trace.point(pause.at).is_own
    ):
        pause = replace(pause, visit=None)
    passers = [event for event in trace.events if event.site == pause.until]
    if passers and pause.is_order:
        by = pause.by if len({event.actor for event in passers}) > 1 else None
        pause = replace(
            pause, by=by, until_visit=None if pause.until_visit == 1 else pause.until_visit
        )
    return pause


def _with_time_limits(attempt: Attempt) -> Schedule:
    """For an order that needs a long timeout to expire. Without `ms`, it wouldn't wait."""
    pauses = list(attempt.schedule.pauses)
    for wait in attempt.trace.waits:
        if wait.rule is not None and wait.kind in ("order", "give way"):
            pause = pauses[wait.rule]
            ms = max(pause.ms or 0, 10 * math.ceil(150 * wait.seconds + 2))
            pauses[wait.rule] = replace(pause, ms=ms, until=pause.until if pause.is_order else None)
    return replace(attempt.schedule, pauses=tuple(pauses))
