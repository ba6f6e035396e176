"""Tells what a killed child left behind from its death itself, which is no finding.

The child is also killed just before it takes the resource, and after it has given it up. A failure
counts only if it's of a worse kind than those, and comes again.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from enum import IntEnum

from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.experiment.budget import Budget
from pytest_raceprobe.experiment.compare import Answer, Arm, compare
from pytest_raceprobe.model.attempt import Purpose, RunLabel
from pytest_raceprobe.model.kill import Kill
from pytest_raceprobe.model.schedule import Schedule

# The controls come before the kill, since what that leaves might spoil them. With so many, three
# kills are enough for `compare`.
_CONTROLS = 6
_CHECK = RunLabel(Purpose.CHECK, "death")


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

    def __init__(self, run: Callable[[Schedule, RunLabel], Outcome], budget: Budget) -> None:
        self._run, self._budget = run, budget
        self._controls: dict[Kill, list[_Harm]] = {}
        self._answers: dict[tuple[Kill, _Harm], Answer] = {}

    def run(self, schedule: Schedule, label: RunLabel) -> Outcome:
        """Run any schedule. One with a kill passes unless that does more harm than a mere death."""
        value = schedule.conditions.get("killed")
        if value is None or not (kill := Kill.from_plain(value)).controls:
            return self._run(schedule, label)
        if kill not in self._controls:
            self._controls[kill] = self._run_controls(schedule, kill)
        outcome = self._run(schedule, label)
        if not _has_struck(outcome) or self._is_worse(schedule, kill, _harm(outcome)):
            return outcome
        return outcome.as_passed()

    def _run_controls(self, schedule: Schedule, kill: Kill) -> list[_Harm]:
        harms: list[_Harm] = []
        runs = max(_CONTROLS, len(kill.controls))
        for place in itertools.islice(itertools.cycle(kill.controls), runs):
            control = {"killed": Kill(kill.actor, "", place).plain()}
            outcome = self._run(replace(schedule, conditions=control), _CHECK)
            harms += [_harm(outcome)] if _has_struck(outcome) else []
            if _Harm.STUCK in harms:
                break
        return harms

    def _is_worse(self, schedule: Schedule, kill: Kill, harm: _Harm) -> bool:
        """With no control to go by, any failure may be the death itself."""
        controls = self._controls[kill]
        if harm <= max(controls, default=_Harm.STUCK):
            return False
        if (kill, harm) not in self._answers:
            kills = Arm(lambda: _harm(self._run(schedule, _CHECK)) >= harm)
            deaths = Arm(None, len(controls))
            answer = compare(kills, deaths, self._budget, unless=lambda: kills.passes > 1)
            self._answers[kill, harm] = Answer.NO_MORE if kills.passes > 1 else answer
        return self._answers[kill, harm] is not Answer.NO_MORE
