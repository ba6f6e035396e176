"""Runs the passes over a failing attempt, and confirms the best result on fresh runs."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from pytest_raceprobe.explain import contrast, seeds
from pytest_raceprobe.explain.confirmation import (
    CONFIRMING_SECONDS,
    LEAST_RUNS,
    MOST_RUNS,
    Confirmation,
)
from pytest_raceprobe.explain.experiments import Experiments, OutOfTime
from pytest_raceprobe.explain.passes import PASSES, anchored, enforce, overdue, repeat, trimmed
from pytest_raceprobe.model.attempt import Attempt, Purpose
from pytest_raceprobe.model.pause import MOST_PAUSES, Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.trace import Trace

_MOST_SHOWN = 6
_LONG_WAIT = 0.2
_MOSTLY = 0.5


def explain(experiments: Experiments, samples: Iterable[Attempt]) -> Confirmation | None:
    """The first schedule that proves reliable, or else the nearest, with its controls."""
    samples = iter(samples)
    best = _best(experiments, samples)
    if best is not None and best.control_rate > _MOSTLY and not seeds.has_seeds(best.schedule):
        return _contrasted(experiments, best, samples) or best
    return best


def _best(experiments: Experiments, samples: Iterable[Attempt]) -> Confirmation | None:
    results: list[Confirmation] = []
    with contextlib.suppress(OutOfTime):
        for schedule, attempt in _candidates(experiments, samples):
            if seeds.has_seeds(schedule):
                if seeds.follows_seeds(experiments, result := Confirmation(schedule, attempt)):
                    return result
            elif all(schedule != result.schedule for result in results):
                results.append(Confirmation(schedule, attempt))
                _confirm(experiments, results[-1])
                if results[-1].is_reliable:
                    break
    best = max(results, key=lambda one: (one.is_reliable, one.failures), default=None)
    if best is not None and best.failures:
        _control(experiments, best)
    return best


def _contrasted(
    experiments: Experiments, result: Confirmation, samples: Iterator[Attempt]
) -> Confirmation | None:
    """Luck alone may have led the passes to this result, so it needs a like run that passes.

    If the test passes when its threads take turns, that is such a run for an order, but not for a
    sleep, under which they don't.
    """
    with contextlib.suppress(OutOfTime):
        if contrast.passes(experiments, contrast.IN_TURNS):
            orders = (one for one in samples if one.schedule.takes_turns and one.trace.waits)
            order = result if result.schedule.takes_turns else _best(experiments, orders)
            if order is not None and order.is_reliable:
                return replace(order, passes_otherwise=True)
    return explain_by_contrast(experiments, result.attempt)


def explain_by_contrast(experiments: Experiments, failed: Attempt) -> Confirmation | None:
    with contextlib.suppress(OutOfTime):
        for attempt in contrast.deciding_orders(experiments, failed):
            result = Confirmation(_pinned(attempt.schedule, attempt.trace), attempt)
            _confirm(experiments, result)
            if result.is_reliable:
                _control(experiments, result)
                return replace(result, passes_otherwise=True)
    return None


def _candidates(
    experiments: Experiments, samples: Iterable[Attempt]
) -> Iterator[tuple[Schedule, Attempt]]:
    """Pinned as a user would paste them, so that what is confirmed is what they run."""
    repeats, tried = experiments.repeats, []
    seed_kinds: list[set[str]] = []
    for sample in seeds.without_and_then_with(samples):
        if set(sample.seeds) not in seed_kinds:  # if seeds decide it, any one sample shows that
            seed_kinds.append(set(sample.seeds))
            yield from seeds.seeds_alone(experiments, sample)
        if not sample.schedule.provoked:
            continue
        tried.append(trimmed(sample))
        for stages in _simplifications(experiments, sample):
            simplest, first = stages[0], stages[-1]
            for schedule in _variations(simplest):
                yield _pinned(schedule, simplest.trace), simplest
            experiments.repeats = (
                repeats + 2
            )  # luck has misled the passes, so they must look harder
            if first is not simplest and len(first.schedule.pauses) <= _MOST_SHOWN:
                yield _pinned(first.schedule, first.trace), first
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
    experiments.begin(start.__name__, reserve=LEAST_RUNS)
    with contextlib.suppress(OutOfTime):
        if (again := start(experiments, sample)) is not None:
            stages.append(again)
            for name, improve in PASSES.items():
                experiments.begin(name, reserve=LEAST_RUNS)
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
        return
    if (more := anchored(attempt)) is not None and len(more.pauses) <= MOST_PAUSES:
        yield more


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


def _confirm(experiments: Experiments, result: Confirmation) -> None:
    experiments.begin("confirm", Purpose.CONFIRM)
    spent = 0.0
    while result.runs < MOST_RUNS:
        attempt = experiments.run(result.schedule)
        result.runs += 1
        result.failures += experiments.shows(attempt)
        spent += attempt.seconds
        experiments.reserve = result.runs / 2
        misses = result.runs - result.failures
        is_decided = misses == 0 and result.runs >= LEAST_RUNS and spent > CONFIRMING_SECONDS
        if is_decided or misses > 1 + result.runs // 8:
            return


def _control(experiments: Experiments, result: Confirmation) -> None:
    experiments.begin("control", Purpose.CONTROL)
    with contextlib.suppress(OutOfTime):
        while result.control_runs < result.runs:
            result.control_failures += experiments.shows(experiments.run(result.schedule.control()))
            result.control_runs += 1
