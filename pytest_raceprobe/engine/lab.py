"""The only way to run a test. It makes no verdict, and doesn't call back into what asked it.

A run is made again only if it says nothing about the test: it met processes that an earlier failure
left broken, or came straight after a failure of ours in the same process.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pytest_raceprobe.config.settings import Settings
from pytest_raceprobe.diagnose.outcome import Outcome, RunInterrupted
from pytest_raceprobe.engine.executor import Executor
from pytest_raceprobe.engine.runs import debug_log
from pytest_raceprobe.engine.runs.aftermath import Aftermath
from pytest_raceprobe.engine.runs.deaths import Deaths
from pytest_raceprobe.engine.runs.history import RunHistory
from pytest_raceprobe.engine.runs.seeding import Seeding
from pytest_raceprobe.engine.runs.target import TargetSearch
from pytest_raceprobe.experiment.budget import Budget, OutOfTime
from pytest_raceprobe.model.attempt import Purpose, RunLabel
from pytest_raceprobe.model.schedule import NATURAL, Schedule, Tracing
from pytest_raceprobe.report.model import Xfail
from pytest_raceprobe.search.knowledge import Knowledge

# A pinned order may wait this long for actors that are busy, such as an interpreter that starts.
_ORDER_SECONDS = 5.0
_WORK_RUNTIMES, _WORK_SECONDS = 1.5, 0.05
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


class RunsMustEnd(Exception):
    """A run was interrupted, or has shown that no other can be made."""

    def __init__(self, outcome: Outcome, label: RunLabel) -> None:
        self.outcome, self.label = outcome, label


class Lab:
    """Gives each of one test's runs its seeds and its limits, and keeps what they have shown."""

    def __init__(
        self,
        test: str,
        executor: Executor,
        seeding: Seeding,
        settings: Settings,
        knowledge: Knowledge,
        share: Budget,
        limit: Budget,
        on_run: Callable[[RunLabel], None],
    ) -> None:
        """`share` is the test's own time. `limit` is what it may take before it overruns its
        `duration` or the run's budget. `on_run` only shows progress."""
        self.executor, self._seeding, self.share, self._limit = executor, seeding, share, limit
        self._test, self._settings, self._knowledge = test, settings, knowledge
        self._on_run = on_run
        # For the runs that judge a failure, which has to be done even when the time is just over.
        self.with_grace = Budget(executor.now, lambda: limit.seconds_left + _GRACE_SECONDS)
        self.history, self.target = RunHistory(), TargetSearch(settings)
        self.aftermath = Aftermath(executor, self._run_after_failure)
        self._deaths = Deaths(self._run_untainted, self.with_grace)
        self._replays: dict[str, bool] = {}  # whether each has failed in real time
        self._has_measured_work = False
        self.has_refused = False  # to make a run, for want of time
        self.most_tracing = Tracing.NATIVE
        self.is_concurrent = False
        self.real_time_reason = "as asked" if settings.real_time else None  # for all later runs
        self.real_time_remark: str | None = None  # for some
        self.suspended_seconds = 0.0  # which `duration` doesn't count
        self.unprobed: dict[str, None] = {}
        self.xfail: Xfail | None = None

    @property
    def is_alone(self) -> bool:
        """Whether no run has shown a second thread, task or process."""
        return not (self.is_concurrent or self.executor.has_older_actors)

    def run(self, schedule: Schedule, label: RunLabel) -> Outcome:
        """Raises RunsMustEnd. Raises OutOfTime past the limit, except for a trial."""
        is_pinned = label.purpose is Purpose.TRIAL and self._settings.jitter == "pinned"
        if is_pinned or label.purpose is Purpose.RECHECK:
            return self._replay(schedule, label)
        if label.purpose is Purpose.CONTROL:  # it stands beside warm runs, so it's warm too
            schedule = replace(schedule, cold=False)
        return self._run(schedule, label)

    def _replay(self, schedule: Schedule, label: RunLabel) -> Outcome:
        """Run pinned pauses: first in real time, then on the trial clock while that agrees."""
        if (key := repr(schedule)) in self._replays:
            outcome = self._run(schedule, label)
            if outcome.finding is not None or not (outcome.on_clock and self._replays[key]):
                return outcome
        outcome = self._run(replace(schedule, real_time=True), label)
        if self._replays.get(key) and outcome.finding is not None:
            self.real_time_reason = "its replay failed in real time only"
        self._replays[key] = outcome.finding is not None
        return outcome

    def _run(self, schedule: Schedule, label: RunLabel) -> Outcome:
        outcome = self.target.marked(self._deaths.run(schedule, label), label)
        self.history.add(outcome, min(schedule.tracing, self.most_tracing))
        for identity, is_usual in self.history.thread_errors.items():
            self.executor.excuse(identity, is_usual)
        has_run_out = any(wait.ending == "budget" for wait in outcome.evidence.trace.waits)
        if has_run_out and outcome.finding is None and not self._has_measured_work:
            self._has_measured_work = True
            if not self.history.longest_unpaused:  # as in a replay
                with contextlib.suppress(OutOfTime):
                    self._run(NATURAL, RunLabel(Purpose.CHECK, "its length"))
        return outcome

    def _run_untainted(self, schedule: Schedule, label: RunLabel) -> Outcome:
        while True:
            if label.purpose is not Purpose.TRIAL and not self.with_grace.allows():
                self.has_refused = True
                raise OutOfTime
            if not self.aftermath.is_tainted(outcome := self._past_echoes(schedule, label)):
                break
        result = outcome.result
        self.unprobed |= dict.fromkeys(outcome.evidence.unprobed)
        self.xfail = result.xfail or self.xfail
        self._on_run(label)
        if result.error is not None or result.interrupt is not None:
            raise RunsMustEnd(self.target.marked(outcome, label), label)
        return outcome

    def _run_after_failure(self) -> Outcome:
        """This is made whatever the time, since the next test would pay."""
        outcome = self._past_echoes(NATURAL, RunLabel(Purpose.CHECK, "aftermath"))
        if outcome.result.interrupt is not None:
            raise RunInterrupted(outcome.result.interrupt)
        return outcome

    def _past_echoes(self, schedule: Schedule, label: RunLabel) -> Outcome:
        while self.executor.may_be_echo(outcome := self._execute(schedule, label)):
            pass
        return outcome

    def _execute(self, schedule: Schedule, label: RunLabel) -> Outcome:
        left = self._limit.seconds_left
        # A run that was promised although the time is over can't be held to it.
        self.executor.limit.test_ends = self.executor.now() + (left if left > 0 else math.inf)
        limited = self._seeding.seeded(schedule.tracing_at_most(self.most_tracing))
        is_real = schedule.real_time or bool(self.real_time_reason and not schedule.needs_clock)
        is_replay = self._settings.jitter == "pinned" or label.purpose is Purpose.RECHECK
        # A confirming run is traced as the printed replay will be, since that changes who is first.
        is_pinned = schedule.patience is None and schedule.scatter is None
        is_replay |= is_pinned and label.purpose in (Purpose.CONFIRM, Purpose.CONTROL)
        is_narrow = is_replay or self._knowledge.has_much_own_code
        if label.trial is not None and self._knowledge.is_recording_dear:
            is_narrow |= label.trial % _FULL_RECORD_EVERY > 0
        is_shallow = label.purpose is Purpose.TRIAL and not self._knowledge.is_deep
        limited = replace(limited, is_shallow=True) if is_shallow and schedule.provoked else limited
        budget = self._time_for_pauses(schedule, label.purpose)
        budget |= {"most_work": self._most_work(schedule)} if schedule.provoked else {}
        spinning = tuple(self._knowledge.spinning)
        limited = replace(
            limited, real_time=is_real, is_narrow=is_narrow, spinning=spinning, **budget
        )
        outcome = self.executor.run(limited, is_counted=label.purpose is Purpose.TRIAL)
        on_clock = not outcome.schedule.real_time and _minds_time(outcome)
        outcome = replace(outcome, schedule=schedule, on_clock=on_clock)
        self.suspended_seconds += outcome.suspended
        if schedule.provoked:
            self.real_time_reason = self.real_time_reason or self.executor.real_time_reason
        for reason, is_lasting in outcome.evidence.kept_real_time.items():
            self.real_time_reason = self.real_time_reason or (reason if is_lasting else None)
            self.real_time_remark = reason
        evidence = outcome.evidence
        self.is_concurrent |= len(evidence.lives) > 1 or bool(evidence.children)
        self.is_concurrent |= evidence.has_tasks or bool(
            evidence.unprobed or evidence.trace.on_cuda or evidence.trace.native
        )
        if self._settings.debug is not None:
            debug_log.append(self._settings.debug, self._test, label, outcome)
        if outcome.result.is_abandoned and outcome.finding is None:
            self.has_refused = True
            raise OutOfTime
        return outcome

    def _most_work(self, schedule: Schedule) -> float | None:
        """A rank that waits for its GPU spins. No real work takes longer than the whole test."""
        longest = self.history.longest_unpaused
        seconds = longest.get(schedule.cold) or longest.get(True)
        return seconds and _WORK_RUNTIMES * seconds + _WORK_SECONDS

    def _time_for_pauses(self, schedule: Schedule, purpose: Purpose) -> dict[str, Any]:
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
            budget = min(wanted, extra + _ORDER_SECONDS + max(0.0, self.share.seconds_left))
            return {"budget": max(allowed, budget), "outwaits": _OUTWAITED_SECONDS}
        own = allowed if schedule.budget is None else schedule.budget
        return {"budget": extra + min(allowed, own)}


def _minds_time(outcome: Outcome) -> bool:
    """A clock that has only stood still is felt by those alone who read it, or wait it out."""
    timers = outcome.evidence.trace.timers
    return outcome.evidence.skipped > 0 or any(one.is_reading or one.has_expired for one in timers)
