"""Tells what a killed child left behind from its death itself, which is no finding.

The child is also killed just before it takes the resource, and after it has given it up. A failure
counts only if it's of a worse kind than those.
"""

from collections.abc import Callable
from dataclasses import replace
from enum import IntEnum

from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.model.attempt import Errand, Purpose
from pytest_raceprobe.model.kill import Kill
from pytest_raceprobe.model.schedule import Schedule

# A death may show in more ways than one, so its controls are repeated before a failure is believed.
_ROUNDS = 3


class _Harm(IntEnum):
    """How a test takes a child's death, from the mildest."""

    NONE = 0
    NOTICED = 1  # the test itself fails, as on an exit code
    SPREAD = 2  # another thread or process fails
    STUCK = 3


def _harm(outcome: Outcome) -> _Harm:
    finding, failure = outcome.finding, outcome.result.failure
    if finding is None:
        return _Harm.NONE
    if outcome.hung or finding.kind == "hang" or (failure is not None and failure.stuck):
        return _Harm.STUCK
    others = [one for one in outcome.evidence.incidents if one.actor != "main"]
    return _Harm.SPREAD if others else _Harm.NOTICED


def _has_struck(outcome: Outcome) -> bool:
    return any(fault.kind == "killed" for fault in outcome.evidence.trace.faults)


class Deaths:
    """Remembers what each kill's controls did to one test."""

    def __init__(self, run: Callable[[Schedule, Errand], Outcome]) -> None:
        self._run = run
        self._rounds: dict[Kill, list[_Harm]] = {}

    def judged(self, schedule: Schedule, run: Callable[[], Outcome]) -> Outcome:
        value = schedule.conditions.get("killed")
        if value is None or not (kill := Kill.from_plain(value)).controls:
            return run()
        rounds = self._rounds.setdefault(kill, [])
        # Before the kill, since what that leaves might spoil them.
        while not rounds or (len(rounds) < _ROUNDS and max(rounds) < _Harm.STUCK):
            rounds.append(self._round(schedule, kill))
        outcome = run()
        if not _has_struck(outcome) or _harm(outcome) > max(rounds):
            return outcome
        result = replace(outcome.result, failure=None)
        return replace(outcome, result=result, finding=None, hung=False)

    def _round(self, schedule: Schedule, kill: Kill) -> _Harm:
        """With no control to go by, any failure may be the death itself."""
        harms: list[_Harm] = []
        for place in kill.controls:
            control = {"killed": Kill(kill.actor, "", place).plain()}
            outcome = self._run(
                replace(schedule, conditions=control), Errand(Purpose.CHECK, "death")
            )
            harms += [_harm(outcome)] if _has_struck(outcome) else []
            if _Harm.STUCK in harms:
                break
        return max(harms, default=_Harm.STUCK)
