"""All the trials of one test, or of one worker's share of them."""

import contextlib
import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from pytest_raceprobe.agent.shared_state import now
from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.engine import causes
from pytest_raceprobe.engine.explaining import Explaining
from pytest_raceprobe.engine.pins import PinRecord, recheck
from pytest_raceprobe.engine.runner import Runner
from pytest_raceprobe.engine.seeding import Seeding
from pytest_raceprobe.engine.tally import Tally
from pytest_raceprobe.engine.warming import Warming
from pytest_raceprobe.errors import UsageError, describe
from pytest_raceprobe.execution.executor import Executor, Subject
from pytest_raceprobe.execution.janitor import ISOLATE_ADVICE
from pytest_raceprobe.execution.workspace import Workspace
from pytest_raceprobe.model.schedule import NATURAL, Schedule
from pytest_raceprobe.model.seeds import Part, is_natural, seed_for
from pytest_raceprobe.progress import Progress
from pytest_raceprobe.report.model import Entry, Finding, Pairs, Sites, StoppedBy
from pytest_raceprobe.search.knowledge import Knowledge
from pytest_raceprobe.search.portfolio import Portfolio
from pytest_raceprobe.search.strategies.sleeps import random_sleeps
from pytest_raceprobe.settings import Settings

# Of a test's time, once it has a finding. The rest is for explaining that.
_TRIALS_SHARE = 0.75
_FLUKE = 1e-3
_STREAKS = range(3, 11)
# Under a budget, a test that has started nothing in this many trials hands its time on.
_TRIALS_IF_ALONE = 10
# Natural runs that tell whether an exception in a thread is the test's habit.
_HABIT_RUNS = 4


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
    """Runs and counts the trials, and has their failures explained."""

    def __init__(
        self, workspace: Workspace, subject: Subject, settings: Settings, brief: Brief
    ) -> None:
        self._subject, self._settings, self._brief = subject, settings, brief
        self._executor = Executor(workspace, subject, settings.timeout, self._wedged)
        self._knowledge = Knowledge(settings.max_pause)
        self._portfolio = Portfolio(self._knowledge, settings.strategy, settings.faults)
        self._warming = Warming(workspace, subject.own_files, settings)
        self._seeding = Seeding(seed_for(brief.seed, subject.name, "draws", brief.part.number))
        self._runner = Runner(
            subject.name,
            self._executor,
            self._warming,
            self._seeding,
            settings,
            self._knowledge,
            settings.debug,
            self._after_run,
        )
        self._tally = Tally(timing_fails=settings.timing == "fail")
        # The rest are for trials that take the place of void ones.
        self._indexes = itertools.chain(*map(brief.part.indexes, (settings.trials, None)))
        self._entry = Entry(
            subject.name,
            settings=settings.for_report(),
            requested=brief.part.size(settings.trials),
            planned=settings.trials,
        )
        self._began = now()
        self._spent_seconds = 0.0
        self._is_counting = False
        self._pins = PinRecord(settings.pauses)
        self._habits_checked: set[str] = set()
        self._streak: list[Outcome] = []
        self.interrupt: BaseException | None = None
        self._explaining = Explaining(
            subject.name,
            settings,
            self._runner,
            self._knowledge,
            self._portfolio,
            self._tally,
            brief.command,
            random.Random(seed_for(brief.seed, subject.name, "explain")),
        )

    def run(self) -> Entry:
        """After a Ctrl-C too, which is then left in `interrupt`."""
        try:
            with (
                self._executor,
                contextlib.closing(self._warming),
                contextlib.closing(self._seeding),
            ):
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
        seconds = self._settings.explain if self._settings.explains else 0.0
        while True:
            self._is_counting = True
            stopped_by = self._run_trials()
            self._is_counting = False
            self._entry = replace(self._entry, stopped_by=stopped_by)
            if self._settings.explains:
                began = now()
                self._explaining.explain_new(min(seconds, self._seconds_left(1.0)))
                seconds -= now() - began
                self._spent_seconds += now() - began
            if self._warming.confirm(self._tally, self._runner.run):
                continue
            # The failure that stopped the trials may have turned out to be none.
            if stopped_by != "failures" or self._has_failed_enough():
                return

    def _has_failed_enough(self) -> bool:
        return self._tally.failures >= (self._settings.stop_after or math.inf)

    def _seconds_left(self, share: float | None = None) -> float:
        if share is None:
            share = _TRIALS_SHARE if self._tally.failures and self._settings.explains else 1.0
        left = share * (self._settings.duration or math.inf) - self._spent_seconds
        if (budget := self._brief.budget) is not None:
            left = min(left, self._began + budget * share - now())
        return left

    def _run_trials(self) -> StoppedBy:
        requested, tally = self._entry.requested, self._tally
        while tally.trials + len(self._streak) != requested:
            if self._has_failed_enough():
                return "failures"
            if tally.trials and self._seconds_left() <= 0:
                return "time"
            may_stop = self._brief.budget is not None and requested is None and not tally.groups
            may_stop &= self._settings.jitter != "off"
            if may_stop and tally.trials >= _TRIALS_IF_ALONE and self._is_alone():
                return "trials"
            began = now()
            outcome = self._run_trial(next(self._indexes))
            self._count(outcome)
            self._check_habits(outcome)
            if outcome.warm and outcome.finding is not None:
                self._warming.confirm(tally, self._runner.run, only_unbroken=True)
            self._spent_seconds += now() - began - outcome.suspended
            self._brief.on_progress(self._progress)
        return "trials"

    def _is_alone(self) -> bool:
        return not self._runner.is_concurrent and not self._executor.has_older_actors

    def _choose(self, index: int) -> tuple[Schedule, str]:
        settings, seed, name = self._settings, self._brief.seed, self._subject.name
        if settings.jitter == "pinned":
            replay = settings.replay
            return replay.schedule if replay else Schedule(settings.pauses), "pinned"
        if settings.jitter == "off" or self._warming.is_natural(is_natural(seed, name, index)):
            return NATURAL, "natural"
        rng = random.Random(seed_for(seed, name, index))
        if settings.jitter == "random":
            return random_sleeps(rng), "random"
        return self._portfolio.propose(rng)

    def _run_trial(self, index: int) -> Outcome:
        number = self._tally.trials + len(self._streak) + 1
        schedule, origin = self._choose(index)
        outcome = self._runner.run(schedule, origin, number)
        if self._is_provoked_skip(outcome):
            outcome = self._runner.run(NATURAL, "natural", number)
        if self._settings.jitter == "auto" or not outcome.schedule.provoked:
            self._portfolio.observe(outcome.attempt())
        return outcome

    def _check_habits(self, outcome: Outcome) -> None:
        """One natural trial can't tell whether an exception in a thread is usual."""
        new = set(outcome.in_threads) - self._habits_checked
        if new and self._settings.jitter != "off":
            self._habits_checked |= new
            self._is_counting = False
            for _ in range(_HABIT_RUNS):
                self._runner.run(NATURAL, "habit")
            self._is_counting = True
        self._tally.tolerate(self._executor.habits)

    def _is_provoked_skip(self, outcome: Outcome) -> bool:
        """A skip that only a pause brings on, as for a machine that's "too slow", ends nothing."""
        return outcome.schedule.provoked and self._tally.natural > 0 and self._is_skip(outcome)

    def _after_run(self, outcome: Outcome) -> None:
        """After any run of the test, counted or not."""
        result = outcome.result
        if unprobed := outcome.evidence.unprobed:
            names = dict.fromkeys([*self._entry.unprobed, *unprobed])
            self._entry = replace(self._entry, unprobed=tuple(names))
        if result.xfail != self._entry.xfail and result.xfail and self._settings.replay is None:
            self._entry = replace(self._entry, xfail=result.xfail)
        if not self._is_counting:
            self._brief.on_progress(self._progress)
        is_over = (result.skipped, result.gave_up) != (None, None) and self._is_counting
        is_over &= not self._is_provoked_skip(outcome)
        if is_over or result.error is not None or result.interrupt is not None:
            self._stop(outcome)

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
        is_pinned = self._settings.jitter == "pinned"
        if is_pinned:
            self._pins.add(outcome)
        if self._streak and outcome.finding is not None:
            self._streak.append(outcome)
            if len(self._streak) >= self._telling_streak():
                symptoms = {one.finding and one.finding.id for one in self._streak}
                has_changed = len(symptoms) > 1 or self._tally.trials > self._tally.failures
                if has_changed or self._executor.has_older_actors:
                    self._stop_for_wedged_fixture()
                self._flush_streak()  # a test that simply hangs every time
            return
        self._flush_streak()
        executor = self._executor
        shares_state = executor.has_older_actors or executor.left_stuck_threads
        is_watchful = self._brief.has_wide_fixtures and shares_state and not is_pinned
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
        for finding in self._brief.rechecks if self._brief.part.number == 0 else ():
            try:
                result = recheck(finding, self._runner)
            except UsageError as error:
                self._note(f"a replay in the baseline wasn't run: {error}")
                continue
            if result is not None:
                self._entry = replace(self._entry, rechecks=(*self._entry.rechecks, result))

    def _progress(self) -> Progress:
        done, requested = self._tally.trials, self._entry.requested
        left = self._seconds_left()
        if requested is not None and done:
            left = min(left, (requested - done) * self._spent_seconds / done)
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
        settings, tally, knowledge = self._settings, self._tally, self._knowledge
        for group in tally.groups.values():
            self._explaining.keep_schedule(group)
            group.finding = causes.with_port_advice(
                group.finding, is_natural=group.natural > 0, has_tried="ports" in settings.faults
            )
        entry = tally.fill(self._entry)
        if self.interrupt is not None and (self._is_counting or not tally.trials):
            entry = replace(entry, stopped_by="interrupt")
        notes = [*entry.notes, *self._executor.notes(), *self._warming.notes(tally)]
        if settings.faults and settings.jitter in ("off", "random"):
            notes.append(f"no fault was tried: jitter={settings.jitter} runs no search")
        if settings.jitter == "off":
            notes = [note for note in notes if not note.startswith("not reached")]
        # A test that always fails may not have come as far as its threads or processes.
        elif tally.provoked and self._is_alone() and tally.failures < tally.trials:
            notes.append("nothing ran concurrently: the test started no thread and no process")
        if settings.jitter == "auto":
            pairs = (knowledge.pairs, knowledge.both_ways, knowledge.ordered)
            sites = Sites(len(knowledge.sites), len({site for _, site, _ in knowledge.held}))
            entry = replace(entry, sites=sites, pairs=Pairs(*map(len, pairs)))
        return replace(
            entry,
            seconds=round(now() - self._began, 3),
            notes=tuple(notes),
            unreached=self._pins.unreached() if tally.trials else (),
            ruled_out=self._pins.ruled_out() if not tally.failures else (),
        )
