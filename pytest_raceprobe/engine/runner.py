"""Runs the test under a schedule, within the limits that the settings and earlier runs impose."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from pytest_raceprobe.config.settings import Settings
from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.engine import debug_log
from pytest_raceprobe.engine.executor import Executor
from pytest_raceprobe.engine.seeding import Seeding
from pytest_raceprobe.explain.experiments import OutOfTime
from pytest_raceprobe.model.attempt import Errand, Purpose
from pytest_raceprobe.model.schedule import Schedule, Tracing
from pytest_raceprobe.search.knowledge import Knowledge

# A pinned order may wait this long for actors that are busy, such as an interpreter that starts.
_ORDER_SECONDS = 5.0
# A cold child may need as long as a whole natural run to come to what a pause waits for.
_COLD_RUNTIMES = 2
# A pinned order waits out a sleep of up to this, since a longer sleep is no fix.
_OUTWAITED_SECONDS = 30.0
# Where time can't be skipped after all, a search for the margin gives up after this.
_MARGINS_REAL_SECONDS = 0.5
# Where recording is dear, one trial in so many still shows the search new paths in the project.
_FULL_RECORD_EVERY = 3
# Past a time limit, so that a quick test's last failure is still checked.
_GRACE_SECONDS = 2.0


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
        seconds_to_limit: Callable[[], float],
    ) -> None:
        """`seconds_left` tells how much of its share this test still has, and `seconds_to_limit`
        how much it may take before it overruns its `duration` or the run's budget."""
        self._seconds_to_limit, self._is_limited = seconds_to_limit, True
        self.has_refused = False  # to make a run, for want of time
        self.executor, self._seeding, self.seconds_left = executor, seeding, seconds_left
        self._test, self._settings, self._knowledge = test, settings, knowledge
        self.most_tracing = Tracing.ALL
        self.is_concurrent = False
        self.real_time_reason = "as asked" if settings.real_time else None  # for all later runs
        self.real_time_remark: str | None = None  # for some

    @contextlib.contextmanager
    def whatever_the_time(self) -> Iterator[None]:
        self._is_limited = False
        try:
            yield
        finally:
            self._is_limited = True

    def run(self, schedule: Schedule, errand: Errand) -> Outcome:
        """Raises OutOfTime past the limit, except for a trial, whose loop keeps its own time."""
        left = self._seconds_to_limit()
        if left < -_GRACE_SECONDS and self._is_limited and errand.purpose is not Purpose.TRIAL:
            self.has_refused = True
            raise OutOfTime
        # A run that was promised although the time is over can't be held to it.
        self.executor.limit.test_ends = self.executor.now() + (left if left > 0 else math.inf)
        limited = self._seeding.seeded(schedule.tracing_at_most(self.most_tracing))
        is_real = schedule.real_time or self.real_time_reason is not None
        is_replay = self._settings.jitter == "pinned" or errand.purpose is Purpose.RECHECK
        # A confirming run is traced as the printed replay will be, since that changes who is first.
        is_pinned = schedule.patience is None and schedule.scatter is None
        is_replay |= is_pinned and errand.purpose in (Purpose.CONFIRM, Purpose.CONTROL)
        is_narrow = is_replay or self._knowledge.has_much_own_code
        if errand.trial is not None and self._knowledge.is_recording_dear:
            is_narrow |= errand.trial % _FULL_RECORD_EVERY > 0
        budget = self._budget(schedule, errand.purpose)
        spinning = tuple(self._knowledge.spinning)
        limited = replace(
            limited, real_time=is_real, is_narrow=is_narrow, spinning=spinning, **budget
        )
        outcome = self.executor.run(limited, is_counted=errand.purpose is Purpose.TRIAL)
        on_clock = not outcome.schedule.real_time and _minds_time(outcome)
        outcome = replace(outcome, schedule=schedule, on_clock=on_clock)
        if schedule.provoked:
            self.real_time_reason = self.real_time_reason or self.executor.real_time_reason
        for reason, is_lasting in outcome.evidence.kept_real_time.items():
            self.real_time_reason = self.real_time_reason or (reason if is_lasting else None)
            self.real_time_remark = reason
        evidence = outcome.evidence
        self.is_concurrent |= len(evidence.lives) > 1 or bool(evidence.children)
        self.is_concurrent |= evidence.has_tasks or bool(
            evidence.unprobed or evidence.trace.on_cuda
        )
        if self._settings.debug is not None:
            debug_log.append(self._settings.debug, self._test, errand, outcome)
        if outcome.result.is_abandoned and outcome.finding is None:
            self.has_refused = True
            raise OutOfTime
        return outcome

    def _budget(self, schedule: Schedule, purpose: Purpose) -> dict[str, Any]:
        """Work out for how long this run's actors may be held."""
        allowed = self._settings.max_pause
        sleeps = sum(pause.ms or 0 for pause in schedule.pauses) / 1000
        if purpose is Purpose.MARGIN:
            return {"budget": allowed + sleeps, "real_budget": max(allowed, _MARGINS_REAL_SECONDS)}
        # What is confirmed must be what the replay will do, and a replay keeps no `max_pause`.
        is_unlimited = purpose is Purpose.CONFIRM or not self._settings.limits_pauses
        extra = _COLD_RUNTIMES * self._knowledge.runtime if schedule.cold else 0.0
        if schedule.patience is None and schedule.pauses and is_unlimited:
            has_orders = any(pause.ms is None for pause in schedule.pauses)
            wanted = sleeps + _ORDER_SECONDS * has_orders + extra
            budget = min(wanted, extra + _ORDER_SECONDS + max(0.0, self.seconds_left()))
            return {"budget": max(allowed, budget), "outwaits": _OUTWAITED_SECONDS}
        own = allowed if schedule.budget is None else schedule.budget
        return {"budget": extra + min(allowed, own)}


def _minds_time(outcome: Outcome) -> bool:
    """A clock that has only stood still is felt by those alone who read it, or wait it out."""
    timers = outcome.evidence.trace.timers
    return outcome.evidence.skipped > 0 or any(one.is_reading or one.has_expired for one in timers)
