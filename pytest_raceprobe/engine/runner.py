"""Runs the test under a schedule, and judges whether a failure is only timing."""

from collections.abc import Callable
from dataclasses import replace

from pytest_raceprobe.config.settings import Settings
from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.diagnose.timers import outlasted_timer
from pytest_raceprobe.engine import debug_log
from pytest_raceprobe.engine.executor import Executor
from pytest_raceprobe.engine.seeding import Seeding
from pytest_raceprobe.model.attempt import Errand, Purpose
from pytest_raceprobe.model.schedule import Schedule, Tracing
from pytest_raceprobe.search.knowledge import Knowledge

# A pinned order may wait this long for actors that are busy, such as an interpreter that starts.
_ORDER_SECONDS = 5.0
# A cold child may need as long as a whole natural run to come to what a pause waits for.
_COLD_RUNTIMES = 2


class Runner:
    """Gives each of one test's runs its seeds and its budget, and logs it."""

    def __init__(
        self,
        test: str,
        executor: Executor,
        seeding: Seeding,
        settings: Settings,
        knowledge: Knowledge,
        seconds_left: Callable[[], float],
    ) -> None:
        """`seconds_left` tells how much of the run's budget this test still has."""
        self.executor, self._seeding, self.seconds_left = executor, seeding, seconds_left
        self._test, self._settings, self._knowledge = test, settings, knowledge
        self.most_tracing = Tracing.ALL
        self.is_concurrent = False

    def run(self, schedule: Schedule, errand: Errand) -> Outcome:
        limited = self._seeding.seeded(schedule.tracing_at_most(self.most_tracing))
        limited = replace(limited, budget=self._budget(schedule, errand.purpose))
        outcome = self.executor.run(limited, is_counted=errand.purpose is Purpose.TRIAL)
        outcome = replace(outcome, schedule=schedule, timer=self._timer(outcome))
        evidence = outcome.evidence
        self.is_concurrent |= len(evidence.lives) > 1 or bool(evidence.children)
        self.is_concurrent |= evidence.has_tasks or bool(
            evidence.unprobed or evidence.trace.on_cuda
        )
        if self._settings.debug is not None:
            debug_log.append(self._settings.debug, self._test, errand, outcome)
        return outcome

    def _budget(self, schedule: Schedule, purpose: Purpose) -> float:
        """Work out for how long this run's actors may be held."""
        allowed = self._settings.max_pause
        # What is confirmed must be what the replay will do, and a replay keeps no `max_pause`.
        is_unlimited = purpose is Purpose.CONFIRM or not self._settings.limits_pauses
        extra = _COLD_RUNTIMES * self._knowledge.runtime if schedule.cold else 0.0
        if schedule.patience is None and schedule.pauses and is_unlimited:
            sleeps = sum(pause.ms or 0 for pause in schedule.pauses) / 1000
            has_orders = any(pause.ms is None for pause in schedule.pauses)
            wanted = sleeps + _ORDER_SECONDS * has_orders + extra
            return max(allowed, min(wanted, extra + _ORDER_SECONDS + max(0.0, self.seconds_left())))
        return extra + (allowed if schedule.budget is None else min(allowed, schedule.budget))

    def _timer(self, outcome: Outcome) -> str | None:
        is_exempt = outcome.hung or outcome.evidence.was_hurried or not outcome.schedule.provoked
        if outcome.cause is None or is_exempt:
            return None
        trace, runtime = outcome.evidence.trace, self._knowledge.runtime
        return outlasted_timer(outcome.cause, trace, self.executor.locator, runtime)
