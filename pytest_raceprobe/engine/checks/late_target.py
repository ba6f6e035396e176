"""Confirms and words the lateness beyond `max_pause` that brings on the target."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace

from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.diagnose.stacks import Locator
from pytest_raceprobe.engine import wording
from pytest_raceprobe.explain import lateness
from pytest_raceprobe.explain.confirmation import LEAST_RUNS
from pytest_raceprobe.model.attempt import Errand, Purpose
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.report import words
from pytest_raceprobe.report.model import Counts, Finding, Replay

_HEADROOM = 1.2  # a replay is this much later than the least that failed
_LONGEST_REAL_SECONDS = 5.0  # a longer lateness is confirmed on the trial clock alone


def least_late(runs: Sequence[Outcome]) -> Outcome | None:
    return min((run for run in runs if run.evidence.trace.waits), key=seconds_late, default=None)


def seconds_late(run: Outcome) -> float:
    return sum(pause.ms or 0 for pause in run.schedule.pauses) / 1000


def as_finding(
    run: Outcome,
    run_with: Callable[[Schedule, Errand], Outcome],
    locator: Locator,
    token: Token,
    command: Callable[[str], Sequence[str]],
    control: Counts,
) -> Finding | None:
    """Confirm that lateness, and put it into words. `token` lacks only its schedule."""
    assert run.finding is not None
    seconds = seconds_late(run)
    pauses = [replace(one, ms=round(_HEADROOM * (one.ms or 0), 1)) for one in run.schedule.pauses]
    schedule = Schedule(tuple(pauses))
    is_real = seconds <= _LONGEST_REAL_SECONDS
    first = run_with(
        replace(schedule, real_time=is_real, cold=is_real),
        Errand(Purpose.CONFIRM if is_real else Purpose.MARGIN, "late target"),
    )
    if not _has_target(first):
        return None
    errand = Errand(Purpose.MARGIN, "late target")
    failures = 1 + sum(_has_target(run_with(schedule, errand)) for _ in range(LEAST_RUNS - 1))
    text = replace(token, schedule=schedule, is_timing=True).encode()
    trace = run.evidence.trace
    least = wording.margin(trace.waits[0].actor, trace.waits[0].site, seconds, trace, locator)
    finding = replace(
        run.finding,
        cause=f"it fails if {least.actor} is {words.milliseconds(least.ms)} late "
        f"at {least.file}:{least.line}",
        shortest_ms=least.ms,
    )
    if (missed := lateness.estimate(run.attempt())) is not None:
        finding = wording.with_timer(
            finding, replace(missed, seconds=seconds), locator, is_timing=True
        )
    note = (
        "no order was found that needs no such lateness. A machine that stalls would give this "
        "failure, but so may a hang that the search has missed"
    )
    unreal = [] if is_real else ["so long a lateness was tried on the trial clock only"]
    return replace(
        finding,
        kind="timing",
        count=0,
        uncounted=failures,
        notes=(*finding.notes, note, *unreal),
        replay=Replay(text, LEAST_RUNS, failures, control, shlex.join(command(text))),
    )


def _has_target(run: Outcome) -> bool:
    return run.finding is not None and run.finding.is_target
