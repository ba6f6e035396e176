"""Runs the test under a schedule, counted or not, and judges whether a failure is only timing."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from pytest_raceprobe.diagnose.evidence import Incident
from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.diagnose.timers import outlasted_timer
from pytest_raceprobe.engine import debug_log
from pytest_raceprobe.engine.deaths import Deaths
from pytest_raceprobe.engine.seeding import Seeding
from pytest_raceprobe.engine.warming import Warming
from pytest_raceprobe.execution import shutdown
from pytest_raceprobe.execution.executor import Executor
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.search.knowledge import Knowledge
from pytest_raceprobe.settings import Settings

# A pinned order may wait this long for actors that are busy, such as an interpreter that starts.
_ORDER_SECONDS = 5.0


class Runner:
    """The way to the executor for all of one test's runs."""

    def __init__(
        self,
        test: str,
        executor: Executor,
        warming: Warming,
        seeding: Seeding,
        settings: Settings,
        knowledge: Knowledge,
        debug: Path | None,
        after_each: Callable[[Outcome], None],
    ) -> None:
        self.executor, self.warming = executor, warming
        self._test, self._settings, self._knowledge = test, settings, knowledge
        self._debug, self._after_each = debug, after_each
        self._seeding, self._deaths = seeding, Deaths(self.run)
        self.is_concurrent = False

    def run(self, schedule: Schedule, origin: str, trial: int | None = None) -> Outcome:
        shutdown.check()
        limited = replace(self._seeding.seeded(schedule), budget=self._budget(schedule, origin))
        execute = partial(self.executor.run, limited, is_counted=trial is not None)
        run = partial(self.warming.run, execute, schedule, origin, is_counted=trial is not None)
        outcome = self._deaths.judged(schedule, run)
        cause = self._first_failure(outcome)
        outcome = replace(
            outcome, schedule=schedule, cause=cause, timer=self._timer(outcome, cause)
        )
        evidence = outcome.evidence
        self.is_concurrent |= len(evidence.lives) > 1 or bool(evidence.children)
        self.is_concurrent |= evidence.has_tasks or bool(evidence.unprobed)
        if self._debug is not None:
            debug_log.append(self._debug, self._test, trial, origin, outcome)
        self._after_each(outcome)
        return outcome

    def _budget(self, schedule: Schedule, origin: str) -> float:
        allowed = self._settings.max_pause
        # What is confirmed must be what the replay will do, and a replay keeps no `max_pause`.
        is_unlimited = origin == "confirm" or not self._settings.limits_pauses
        if schedule.patience is None and schedule.pauses and is_unlimited:
            sleeps = sum(pause.ms or 0 for pause in schedule.pauses) / 1000
            has_orders = any(pause.ms is None for pause in schedule.pauses)
            return max(allowed, sleeps + _ORDER_SECONDS * has_orders)
        return allowed if schedule.budget is None else min(allowed, schedule.budget)

    def _first_failure(self, outcome: Outcome) -> Incident | None:
        """The one that its finding is named for."""
        finding, failure = outcome.finding, outcome.result.failure
        identify = self.executor.diagnostician.identify
        incidents = [*outcome.evidence.incidents, *([failure.incident] if failure else [])]
        return next((one for one in incidents if finding and identify(one) == finding.id), None)

    def _timer(self, outcome: Outcome, cause: Incident | None) -> str | None:
        is_exempt = outcome.hung or outcome.evidence.was_hurried or not outcome.schedule.provoked
        if cause is None or is_exempt:
            return None
        locator = self.executor.diagnostician.locator
        return outlasted_timer(cause, outcome.evidence.trace, locator, self._knowledge.runtime)
