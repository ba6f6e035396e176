"""All the trials of one test, or of one worker's share of them."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from pytest_raceprobe.agent.shared_state import now
from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.engine.explaining import Inquest, pinned_plan
from pytest_raceprobe.engine.tally import Tally
from pytest_raceprobe.errors import UsageError, describe
from pytest_raceprobe.execution import shutdown
from pytest_raceprobe.execution.executor import Executor, Subject
from pytest_raceprobe.execution.janitor import ISOLATE_ADVICE
from pytest_raceprobe.execution.workspace import Workspace
from pytest_raceprobe.model.seeds import Part, is_natural, seed_for
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.plan import NATURAL, Plan
from pytest_raceprobe.progress import Progress
from pytest_raceprobe.report.model import Entry, Finding, Recheck, Sites, StoppedBy
from pytest_raceprobe.search.atlas import Atlas
from pytest_raceprobe.search.strategies import Search, random_plan
from pytest_raceprobe.settings import PINNED_TRIALS, Settings

_TRIALS_SHARE_OF_BUDGET = 0.75
_FLUKE = 1e-3
_STREAKS = range(3, 11)


@dataclass(frozen=True)
class Brief:
    """What the run as a whole asks of one test."""

    seed: int
    part: Part
    budget: float | None
    rechecks: Sequence[Finding]
    command: Callable[[str], Sequence[str]]
    on_progress: Callable[[Callable[[], Progress]], None]
    on_wedged: Callable[[Entry], NoReturn]
    has_wide_fixtures: bool = False


class _Stop(Exception):
    """No more runs of this test, of any kind."""


class TrialLoop:
    def __init__(
        self, workspace: Workspace, subject: Subject, settings: Settings, brief: Brief
    ) -> None:
        self._subject, self._settings, self._brief = subject, settings, brief
        self._supervisor = Executor(workspace, subject, settings.timeout, self._wedged)
        self._atlas = Atlas(brief.part)
        self._search = Search(self._atlas, max(0.1, settings.max_pause * 1000))
        self._tally = Tally(timing_fails=settings.timing == "fail")
        self._indexes = iter(brief.part.indexes(settings.trials))
        self._entry = Entry(
            subject.name,
            settings=settings.for_report(),
            requested=brief.part.size(settings.trials),
            planned=settings.trials,
        )
        self._began = now()
        self._trial_seconds = 0.0
        self._is_counting = False
        self._reached: set[int] = set()
        self._streak: list[Outcome] = []
        self.interrupt: BaseException | None = None

    def run(self) -> Entry:
        """After a Ctrl-C too, which is then left in `interrupt`."""
        try:
            with self._supervisor:
                self._recheck()
                self._run_and_explain()
        except _Stop:
            pass
        except KeyboardInterrupt as interrupt:
            self.interrupt = interrupt
        except Exception as error:
            self._entry = replace(self._entry, error=describe(error))
        return self._finish()

    def so_far(self) -> Entry:
        return replace(self._tally.fill(self._entry), seconds=round(now() - self._began, 3))

    def _run_and_explain(self) -> None:
        settings, brief = self._settings, self._brief
        seed = seed_for(brief.seed, self._subject.name, "explain")
        inquest = Inquest(
            self._subject,
            settings,
            self._supervisor,
            self._atlas,
            self._tally,
            self._run,
            brief.command,
            seed,
        )
        deadline = math.inf if brief.budget is None else self._began + brief.budget
        seconds = settings.explain
        while True:
            self._is_counting = True
            stopped_by = self._run_trials()
            self._is_counting = False
            self._entry = replace(self._entry, stopped_by=stopped_by)
            if settings.jitter in ("auto", "random"):
                seconds = inquest.hold(min(seconds, (deadline - now()) / 2), deadline)
            # The failure that stopped the trials may have turned out to be none.
            if stopped_by != "failures" or self._has_failed_enough():
                return

    def _has_failed_enough(self) -> bool:
        return self._tally.failures >= (self._settings.stop_after or math.inf)

    def _seconds_left(self) -> float:
        left = (self._settings.duration or math.inf) - self._trial_seconds
        if (budget := self._brief.budget) is not None:
            will_explain = self._tally.groups and self._settings.jitter in ("auto", "random")
            share = _TRIALS_SHARE_OF_BUDGET if will_explain and self._settings.explain else 1
            left = min(left, self._began + budget * share - now())
        return left

    def _run_trials(self) -> StoppedBy:
        requested = self._entry.requested
        while self._tally.trials + len(self._streak) != requested:
            if self._has_failed_enough():
                return "failures"
            if self._tally.trials and self._seconds_left() <= 0:
                return "time"
            began = now()
            outcome = self._run(self._plan(next(self._indexes)))
            self._count(outcome)
            self._trial_seconds += now() - began - outcome.suspended
            self._brief.on_progress(self._progress)
        return "trials"

    def _plan(self, index: int) -> Plan:
        settings, seed, name = self._settings, self._brief.seed, self._subject.name
        if settings.jitter == "pinned":
            return pinned_plan(settings.replay or Token(name, settings.pauses))
        if settings.jitter == "off" or is_natural(seed, name, index):
            return NATURAL
        rng = random.Random(seed_for(seed, name, index))
        return random_plan(rng) if settings.jitter == "random" else self._search.plan(rng)

    def _run(self, plan: Plan) -> Outcome:
        """Any run of the test, counted or not."""
        budget = self._settings.max_pause
        if plan.pinned and not self._settings.limits_pauses:
            budget = max(budget, sum(pause.ms for pause in plan.pinned) / 1000)
        shutdown.check()
        outcome = self._supervisor.run(plan, budget)
        # A skip that only a pause brings on, as for a machine that's "too slow", ends nothing.
        if plan.provoked and self._tally.natural and self._is_skip(outcome) and self._is_counting:
            outcome = self._supervisor.run(NATURAL, budget)
        result = outcome.result
        self._atlas.learn(outcome.evidence)
        if not outcome.plan.provoked and outcome.finding is None:
            self._atlas.note_runtime(outcome.seconds)
        if result.xfail != self._entry.xfail and result.xfail and self._settings.replay is None:
            self._entry = replace(self._entry, xfail=result.xfail)
        if not self._is_counting:
            self._brief.on_progress(self._progress)
        is_over = (result.skipped, result.gave_up) != (None, None) and self._is_counting
        if is_over or result.error is not None or result.interrupt is not None:
            self._stop(outcome)
        return outcome

    @staticmethod
    def _is_skip(outcome: Outcome) -> bool:
        return outcome.result.skipped is not None and outcome.finding is None

    def _stop(self, outcome: Outcome) -> NoReturn:
        result = outcome.result
        if outcome.ran and self._is_counting:
            self._count(outcome)
        self.interrupt = result.interrupt
        self._entry = replace(
            self._entry, skipped=result.skipped, gave_up=result.gave_up, error=result.error
        )
        if self._tally.trials and (reason := result.skipped or result.gave_up):
            self._note(f"trial {self._tally.trials + 1} ended the trials: {reason}")
        raise _Stop

    def _note(self, note: str) -> None:
        self._entry = replace(self._entry, notes=(*self._entry.notes, note))

    def _count(self, outcome: Outcome) -> None:
        """Failures that follow a hang are held back until it's clear they aren't its echoes."""
        if outcome.plan.pinned:
            self._reached.update(p.rule for p in outcome.evidence.pauses if p.rule is not None)
        if self._streak and outcome.finding is not None:
            self._streak.append(outcome)
            if len(self._streak) >= self._telling_streak():
                symptoms = {one.finding and one.finding.id for one in self._streak}
                has_changed = len(symptoms) > 1 or self._tally.trials > self._tally.failures
                if has_changed or self._supervisor.has_older_actors:
                    self._stop_for_wedged_fixture()
                self._flush_streak()  # a test that simply hangs every time
            return
        self._flush_streak()
        supervisor = self._supervisor
        shares_state = supervisor.has_older_actors or supervisor.left_stuck_threads
        is_watchful = self._brief.has_wide_fixtures and shares_state and not outcome.plan.pinned
        if outcome.hung and is_watchful and not self._settings.stop_after:
            self._streak.append(outcome)
        else:
            self._tally.add(outcome)

    def _flush_streak(self) -> None:
        streak, self._streak = self._streak, []
        for outcome in streak:
            self._tally.add(outcome)

    def _telling_streak(self) -> int:
        """So many failures in a row that the rate so far can't account for them."""
        rate = (self._tally.failures + 1) / (self._tally.trials + 2)
        return next((n for n in _STREAKS if rate ** (n - 1) < _FLUKE), _STREAKS[-1])

    def _stop_for_wedged_fixture(self) -> NoReturn:
        later = len(self._streak) - 1
        del self._streak[1:]
        self._entry = replace(self._entry, stopped_by="failures")
        self._note(
            f"trials stopped: after the hang in trial {self._tally.trials + 1}, the next {later} "
            "all failed, so it has wedged a wider fixture or its threads or processes. Those "
            f"{later} aren't counted. Give that fixture function scope to go on past a hang"
        )
        raise _Stop

    def _recheck(self) -> None:
        rechecks = []
        for finding in self._brief.rechecks if self._brief.part.number == 0 else ():
            assert finding.replay is not None
            try:
                token = Token.decode(finding.replay.token)
            except UsageError as error:
                self._note(f"a replay in the baseline wasn't run: {error}")
                continue
            limit = self._supervisor.limit
            fixed, limit.fixed = limit.fixed, limit.fixed or token.timeout
            outcomes = [self._run(pinned_plan(token))]
            if outcomes[0].ran:
                outcomes += [self._run(pinned_plan(token)) for _ in range(PINNED_TRIALS - 1)]
                reached = {pause.rule for one in outcomes for pause in one.evidence.pauses}
                failures = sum(outcome.finding is not None for outcome in outcomes)
                is_reached = len(reached) == len(token.pauses)
                rechecks.append(
                    Recheck(
                        finding.summary, finding.replay.token, len(outcomes), failures, is_reached
                    )
                )
                self._entry = replace(self._entry, rechecks=tuple(rechecks))
            limit.fixed = fixed

    def _progress(self) -> Progress:
        done, requested = self._tally.trials, self._entry.requested
        left = self._seconds_left()
        if requested is not None and done:
            left = min(left, (requested - done) * self._trial_seconds / done)
        is_known = self._is_counting and math.isfinite(left)
        return Progress(done, requested, self._tally.failures, max(0.0, left) if is_known else None)

    def _wedged(self, outcome: Outcome) -> NoReturn:
        self._flush_streak()
        self._tally.add(outcome)
        advice = (
            f"the test's own thread is stuck beyond reach, so the run ends here. {ISOLATE_ADVICE}"
        )
        self._entry = replace(self._entry, stopped_by="failures", error=advice)
        self._is_counting = False
        self._brief.on_wedged(self._finish())

    def _finish(self) -> Entry:
        self._flush_streak()
        settings, tally, atlas = self._settings, self._tally, self._atlas
        entry = tally.fill(self._entry)
        if self.interrupt is not None and (self._is_counting or not tally.trials):
            entry = replace(entry, stopped_by="interrupt")
        notes = [*entry.notes, *self._supervisor.notes()]
        is_alone = not atlas.is_concurrent and not self._supervisor.has_older_actors
        if settings.jitter == "off":
            notes = [note for note in notes if not note.startswith("not reached")]
        # A test that always fails may not have come as far as its threads or processes.
        elif tally.provoked and is_alone and tally.failures < tally.trials:
            notes.append("nothing ran concurrently: the test started no thread and no process")
        missed = [pause for n, pause in enumerate(settings.pauses) if n not in self._reached]
        return replace(
            entry,
            seconds=round(now() - self._began, 3),
            sites=Sites(atlas.seen, atlas.tried) if settings.jitter == "auto" else Sites(),
            notes=tuple(notes),
            unreached=tuple(map(repr, missed)) if tally.trials else (),
        )
