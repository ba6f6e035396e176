"""Tells a failure of the wall clock's turning from one of its merely being set ahead."""

from collections.abc import Callable
from dataclasses import replace

from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.model.attempt import Errand, Purpose
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.wall_clock import WallClock


def judged(outcome: Outcome, run: Callable[[Schedule, Errand], Outcome]) -> Outcome:
    """Take back a failure that also comes with no turn, as where a file's time is compared."""
    value = outcome.schedule.conditions.get("wall_clock")
    if value is None or outcome.finding is None or outcome.hung:
        return outcome
    unturned = WallClock.from_plain(value)._replace(reading=0).plain()
    conditions = {**outcome.schedule.conditions, "wall_clock": unturned}
    control = run(replace(outcome.schedule, conditions=conditions), Errand(Purpose.CHECK, "turn"))
    if control.finding is None or control.finding.id != outcome.finding.id:
        return outcome
    if run(Schedule(records="nothing"), Errand(Purpose.CHECK, "turn")).finding is not None:
        return outcome  # it fails anyway
    return replace(outcome, result=replace(outcome.result, failure=None), finding=None, cause=None)
