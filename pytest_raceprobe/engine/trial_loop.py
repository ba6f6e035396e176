"""Runs all the trials of one test, or of one worker's share of them."""

import contextlib
import itertools
import math
import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from pytest_raceprobe.config.settings import Settings
from pytest_raceprobe.diagnose.outcome import Outcome, RunInterrupted
from pytest_raceprobe.engine import causes
from pytest_raceprobe.engine.counting import Counting
from pytest_raceprobe.engine.executor import Executor, TrialsMustStop
from pytest_raceprobe.engine.explaining import Explaining
from pytest_raceprobe.engine.lateness_search import LatenessSearch
from pytest_raceprobe.engine.margin import Margins
from pytest_raceprobe.engine.natural_share import NaturalShare
from pytest_raceprobe.engine.pace import Pace, Plan
from pytest_raceprobe.engine.pins import PinRecord
from pytest_raceprobe.engine.rechecking import recheck
from pytest_raceprobe.engine.runner import Runner
from pytest_raceprobe.engine.seeding import Seeding
from pytest_raceprobe.engine.tally import Tally
from pytest_raceprobe.errors import UsageError, describe
from pytest_raceprobe.explain.experiments import OutOfTime
from pytest_raceprobe.model.attempt import Errand, Purpose
from pytest_raceprobe.model.schedule import NATURAL, Schedule
from pytest_raceprobe.model.seeds import Part, is_natural, seed_for
from pytest_raceprobe.processes.janitor import ISOLATE_ADVICE
from pytest_raceprobe.report.model import Entry, Finding, Pairs, Sites, StoppedBy
from pytest_raceprobe.report.text.progress import Progress
from pytest_raceprobe.search.knowledge import Knowledge
from pytest_raceprobe.search.portfolio import Portfolio
from pytest_raceprobe.search.strategies.blind.sleeps import random_sleeps
from pytest_raceprobe.system.collector import collector_paused

# Of a test's time, once it has a finding. The rest is for explaining that.
_TRIALS_SHARE = 0.75
_RUNS_TO_EXPLAIN = 12  # the fewest in which a cause is cut down and confirmed
# Under a budget, a test that has started nothing in this many trials hands its time on.
_TRIALS_IF_ALONE = 10
_PROVOKED_IF_ALONE = 8  # enough to make one actor late for each of its few timers
# Of a test's time, for the search for its margin, if it has timers and no finding.
_MARGIN_SHARE, _LEAST_MARGIN_SECONDS = 0.15, 3.0
SERIAL_NOTE = "nothing ran concurrently: the test started no thread and no process"


@dataclass(frozen=True)
class Request:
    """What the run as a whole asks of one test."""

    test: str
    seed: int
    part: Part
    budget: float | None = None
    rechecks: Sequence[Finding] = ()
    command: Callable[[str], Sequence[str]] = lambda token: [token]  # the words that replay one
    on_progress: Callable[[Callable[[], Progress]], None] = lambda progress: None
    has_wide_fixtures: bool = False
    leads: Collection[tuple[str, int]] = ()  # absolute files and lines at which to search first
    plan: Plan | None = None
    is_brief_if_alone: bool = False  # a test that starts nothing has a likelier cause to be tried


class _Stop(Exception):
    """No more runs of this test, of any kind."""


class TrialLoop:
    """Runs and counts the trials, and has their failures explained."""

    def __init__(self, executor: Executor, settings: Settings, request: Request) -> None:
        self._executor, self._settings, self._request = executor, settings, request
        test, seed, part = request.test, request.seed, request.part
        self._knowledge = Knowledge(settings.max_pause, request.leads)
        self._seeding = Seeding(seed_for(seed, test, "draws", part.number))
        self._runner = Runner(
            test,
            executor,
            self._seeding,
            settings,
            self._knowledge,
            lambda: self._seconds_left(1),
            self._seconds_to_limit,
        )
        self._tally = Tally(settings.timing)
        self._counting = Counting(
            self._runner,
            self._tally,
            settings,
            self._after_run,
            has_wide_fixtures=request.has_wide_fixtures,
        )
        self._aim = self._counting.aim
        self._portfolio = Portfolio(self._knowledge, settings.strategy, self._aim.faults)
        self._margins = Margins(self._counting)
        self._explaining = Explaining(
            test,
            settings,
            self._counting,
            self._knowledge,
            self._portfolio,
            self._tally,
            request.command,
            random.Random(seed_for(seed, test, "explain")),
            self._margins,
        )
        # The rest are for trials that take the place of those that didn't count.
        self._indexes = itertools.chain(*map(part.indexes, (settings.trials, None)))
        self._entry = Entry(
            test,
            settings=settings.for_report(),
            requested=part.size(settings.trials),
            planned=settings.trials,
        )
        self._began = executor.now()
        self._spent_seconds = 0.0  # on trials and explaining
        self._suspended_seconds = 0.0  # which `duration` doesn't count
        self._is_in_trials = False
        self._natural_share = NaturalShare()
        self._pace = Pace(request.budget, request.plan, self._portfolio)
        self._replays = 0
        self._pins = PinRecord(settings.pauses)
        self._late: Finding | None = None  # the target, if only lateness beyond max_pause gives it
        self.interrupt: BaseException | None = None

    def run(self) -> Entry:
        """Return the test's result. After a Ctrl-C too, which is then left in `interrupt`."""
        try:
            with contextlib.closing(self._executor), contextlib.closing(self._seeding):
                with contextlib.suppress(OutOfTime):
                    self._recheck()
                    self._run_and_explain()
                    self._search_lateness()
                self._counting.aftermath.clear_away()
        except _Stop:
            pass
        except TrialsMustStop as wedged:
            self._entry = replace(self._entry, stopped_by="failures")
            self._note(str(wedged))
            if wedged.culprit is not None and wedged.culprit.finding is not None:
                self._keep(wedged.culprit)
        except RunInterrupted as interrupted:
            self.interrupt = interrupted.interrupt
        except KeyboardInterrupt as interrupt:
            self.interrupt = interrupt
        except Exception as error:
            self._entry = replace(self._entry, error=describe(error))
        return self._finish()

    def _keep(self, failed: Outcome) -> None:
        """Keep a failure after which no more runs could be made."""
        assert failed.finding is not None
        if self._is_in_trials:
            self._tally.add(failed)
        else:
            self._tally.add_uncounted(failed, failed.finding)

    def so_far(self) -> Entry:
        return self._aim.told(replace(self._tally.fill(self._entry), seconds=self._elapsed()))

    def end_at(self, hang: Outcome) -> Entry:
        """Return the result of a test whose own thread is stuck for good, in this last trial."""
        self._counting.release_held_back()
        self._tally.add(hang)
        advice = (
            f"the test's own thread is stuck beyond reach, so the run ends here. {ISOLATE_ADVICE}"
        )
        self._entry = replace(self._entry, stopped_by="failures", error=advice)
        self._is_in_trials = False
        return self._finish()

    def _elapsed(self) -> float:
        return round(self._executor.now() - self._began, 3)

    def _run_and_explain(self) -> None:
        seconds = self._settings.explain if self._settings.explains else 0.0
        while True:
            self._is_in_trials = True
            stopped_by: StoppedBy = "time"
            with contextlib.suppress(OutOfTime):  # in the runs that a trial needs beside it
                stopped_by = self._run_trials()
            self._is_in_trials = False
            self._entry = replace(self._entry, stopped_by=stopped_by)
            seconds -= self._explain(seconds)
            if self._counting.drop_shortcut_failures():
                continue
            # The failure that stopped the trials may have turned out to be none.
            if stopped_by != "failures" or self._has_failed_enough():
                return

    def _explain(self, seconds: float) -> float:
        """Explain what is new, and return how many of the seconds that took."""
        spent, began = 0.0, self._executor.now()
        if self._settings.explains:
            left = self._seconds_left(1.0)
            to_confirm = self._counting.runs_to_confirm * self._natural_share.natural_seconds
            left -= min(to_confirm, left / 2)
            self._explaining.explain_new(min(seconds, left), is_all_time_left=left <= seconds)
            spent = self._executor.now() - began
            self._spent_seconds += spent
        self._explaining.name_timers()
        return spent

    def _may_probe_margin(self) -> bool:
        """A failure beyond `max_pause` must harm nothing that later tests share."""
        surveys, runner = self._knowledge.surveys, self._runner
        shares_state = self._request.has_wide_fixtures and self._executor.has_older_actors
        can_skip = runner.real_time_reason is None and runner.real_time_remark is None
        is_wanted = self._settings.jitter == "auto" and self._settings.max_pause > 0
        is_wanted &= not (self._is_short_of_time and self._pace.is_tight)
        return is_wanted and can_skip and not shares_state and bool(surveys)

    @property
    def _is_short_of_time(self) -> bool:
        return self._entry.requested is None or self._entry.stopped_by == "time"

    def _search_lateness(self) -> None:
        if not self._may_probe_margin():
            return
        settings, request, survey = self._settings, self._request, self._knowledge.surveys[0]
        seconds = settings.explain if settings.explains else 0.0
        search = LatenessSearch(
            settings, self._counting, self._tally, lambda: self._explain(seconds)
        )
        self._late = search.for_target(
            survey, self._margin_deadline(), request.test, request.command
        )
        if self._may_probe_margin():  # the test may have gone over to real time meanwhile
            search.for_margin(self._margins, survey, self._margin_deadline())

    def _margin_deadline(self) -> float:
        seconds = max(_LEAST_MARGIN_SECONDS, _MARGIN_SHARE * self._spent_seconds)
        return self._executor.now() + min(seconds, self._seconds_left(1.0))

    def _has_failed_enough(self) -> bool:
        failures = self._tally.hits if self._settings.target else self._tally.failures
        return failures >= (self._settings.stop_after or math.inf)

    def _seconds_left(self, share: float | None = None) -> float:
        if share is None:
            has_margin = self._may_probe_margin() and bool(self._knowledge.surveys[0].timers)
            share = 1 - _MARGIN_SHARE if has_margin else 1.0
            share = _TRIALS_SHARE if self._tally.groups and self._settings.explains else share
        left = share * (self._settings.duration or math.inf) - self._counted_seconds()
        if (budget := self._pace.budget) is not None:
            left = min(left, self._began + budget * share - self._executor.now())
        return left

    def _counted_seconds(self) -> float:
        return self._executor.now() - self._began - self._suspended_seconds

    def _seconds_to_limit(self) -> float:
        plan, left = self._request.plan, (self._settings.duration or math.inf)
        if plan is None:
            return self._seconds_left(1.0)
        return min(left - self._counted_seconds(), plan.seconds_to_limit())

    def _run_trials(self) -> StoppedBy:
        requested, tally, counting = self._entry.requested, self._tally, self._counting
        while (done := tally.trials + len(counting.held_back)) != requested:
            if self._has_failed_enough():
                return "failures"
            if tally.trials and self._seconds_left() <= self._pace.least_seconds:
                return "time"
            may_stop = self._request.budget is not None and requested is None
            may_stop &= self._settings.jitter != "off"
            may_stop = (may_stop or self._request.is_brief_if_alone) and not tally.groups
            if may_stop and tally.trials >= _TRIALS_IF_ALONE and self._is_alone():
                return "trials"
            began = self._executor.now()
            outcome = self._run_trial(next(self._indexes), done + 1)
            seconds = self._executor.now() - began - outcome.suspended
            self._spent_seconds += seconds
            self._pace.add(outcome, seconds)
            if self._entry.first_trial_seconds is None:
                self._entry = replace(self._entry, first_trial_seconds=round(seconds, 4))
            self._request.on_progress(self._progress)
        return "trials"

    def _is_alone(self) -> bool:
        return not self._runner.is_concurrent and not self._executor.has_older_actors

    def _needs_only_seeds(self) -> bool:
        """Whether pauses can do no more: there's one actor, and any timers have had their turn."""
        surveys, settings = self._knowledge.surveys, self._settings
        is_searching = settings.jitter == "auto" and not (self._aim.faults or settings.strategy)
        if not (is_searching and self._is_alone() and surveys):
            return False
        return not surveys[0].timers or self._tally.provoked >= _PROVOKED_IF_ALONE

    def _is_too_late_to_explain(self) -> bool:
        """The end of a test's time is kept for explaining what the search has just found."""
        duration, tally = self._settings.duration, self._tally
        if not (duration and self._settings.explains and tally.provoked >= _RUNS_TO_EXPLAIN):
            return False
        needed = _RUNS_TO_EXPLAIN * self._natural_share.provoked_seconds
        return self._seconds_left(1.0) < min(needed, (1 - _TRIALS_SHARE) * duration)

    def _choose(self, index: int) -> tuple[Schedule, str]:
        settings, seed, test = self._settings, self._request.seed, self._request.test
        if settings.jitter == "pinned":
            replay = settings.replay
            return replay.schedule if replay else Schedule(settings.pauses), "pinned"
        by_count, is_plain = is_natural(seed, test, index), self._needs_only_seeds()
        is_due = self._natural_share.is_due(by_count, needs_only_seeds=is_plain)
        if settings.jitter == "off" or is_due or self._is_too_late_to_explain():
            return NATURAL, "natural"
        rng = random.Random(seed_for(seed, test, index))
        if settings.jitter == "random":
            return random_sleeps(rng), "random"
        return self._pace.propose(rng, self._seconds_left())

    def _run_trial(self, index: int, number: int) -> Outcome:
        schedule, strategy = self._choose(index)
        began = self._executor.now()
        outcome = self._counting.run(schedule, Errand(Purpose.TRIAL, strategy, number))
        self._natural_share.add(outcome, self._executor.now() - began - outcome.suspended)
        try:
            if self._counting.is_our_doing(outcome):
                return outcome
        except BaseException:
            self._count(outcome)  # the run ends before it could be told, and nothing may be lost
            raise
        if self._settings.jitter == "auto" or not outcome.schedule.provoked:
            with collector_paused():
                self._portfolio.observe(outcome.attempt())
        self._count(outcome)
        self._counting.review(outcome)
        return outcome

    def _count(self, outcome: Outcome) -> None:
        if self._settings.jitter == "pinned":
            self._pins.add(outcome)
        self._counting.count(outcome)

    def _after_run(self, outcome: Outcome, errand: Errand) -> None:
        """Take in what any run of the test says of it, and stop if no more can be made."""
        result, is_trial = outcome.result, errand.purpose is Purpose.TRIAL
        self._suspended_seconds += outcome.suspended
        if unprobed := outcome.evidence.unprobed:
            names = dict.fromkeys([*self._entry.unprobed, *unprobed])
            self._entry = replace(self._entry, unprobed=tuple(names))
        if result.xfail != self._entry.xfail and result.xfail and self._settings.replay is None:
            self._entry = replace(self._entry, xfail=result.xfail)
        if not is_trial:
            self._replays += bool(self._request.rechecks) and not self._is_in_trials
            self._request.on_progress(self._progress)
        is_over = is_trial and (result.skipped, result.gave_up) != (None, None)
        if is_over or result.error is not None or result.interrupt is not None:
            if outcome.ran and is_trial:
                self._count(outcome)
            self._stop(outcome)

    def _stop(self, outcome: Outcome) -> NoReturn:
        result = outcome.result
        self.interrupt = result.interrupt
        self._entry = replace(
            self._entry, skipped=result.skipped, gave_up=result.gave_up, error=result.error
        )
        if self._tally.trials and (reason := result.skipped or result.gave_up):
            self._note(f"trial {self._tally.trials + 1} ended the trials: {reason}")
        raise _Stop

    def _note(self, note: str) -> None:
        self._entry = replace(self._entry, notes=(*self._entry.notes, note))

    def _recheck(self) -> None:
        for finding in self._request.rechecks if self._request.part.number == 0 else ():
            rng = random.Random(seed_for(self._request.seed, self._request.test, finding.id))
            try:
                result = recheck(finding, self._counting, self._settings, rng)
            except UsageError as error:
                self._note(f"an earlier finding's replay wasn't run: {error}")
                continue
            if result is not None:
                self._entry = replace(self._entry, rechecks=(*self._entry.rechecks, result))

    def _progress(self) -> Progress:
        done, requested = self._tally.trials, self._entry.requested
        left = self._seconds_left()
        if requested is not None and done:
            left = min(left, (requested - done) * self._spent_seconds / done)
        is_known = self._is_in_trials and math.isfinite(left)
        seconds_left = max(0.0, left) if is_known else None
        return Progress(done, requested, self._tally.failures, seconds_left, self._replays)

    def _finish(self) -> Entry:
        self._counting.release_held_back()
        settings, tally, knowledge = self._settings, self._tally, self._knowledge
        for group in tally.groups.values():
            self._explaining.keep_schedule(group)
            group.finding = causes.with_port_advice(
                group.finding, is_natural=group.natural > 0, has_tried="ports" in self._aim.faults
            )
        entry = tally.fill(self._entry)
        findings = (*filter(None, [self._late]), *entry.findings)
        entry = self._aim.told(replace(entry, findings=findings))
        if self.interrupt is not None and (self._is_in_trials or not tally.trials):
            entry = replace(entry, stopped_by="interrupt")
        notes = [*entry.notes, *self._executor.notes(), *self._counting.notes()]
        if settings.faults and settings.jitter in ("off", "random"):
            notes.append(f"no fault was tried: jitter={settings.jitter} runs no search")
        if (
            (picked := knowledge.picked_port)
            and not tally.groups
            and "ports" not in self._aim.faults
        ):
            place = f"{self._executor.locator.short(picked.file)}:{picked.line}"
            notes.append(
                f"it picks a port and lets it go at {place}: --race-faults=ports tries taking it"
            )
        # A test that always fails may not have come as far as its threads or processes.
        if (
            tally.provoked
            and self._is_alone()
            and tally.failures < tally.trials
            and not self._margins.least
        ):
            notes.append(SERIAL_NOTE)
        if settings.jitter == "auto":
            pairs = (knowledge.pairs, knowledge.both_ways, knowledge.ordered)
            sites = Sites(len(knowledge.sites), len({site for _, site, _ in knowledge.held}))
            entry = replace(entry, sites=sites, pairs=Pairs(*map(len, pairs)))
        if settings.jitter == "auto" and not settings.focus and not entry.unprobed:
            entry = replace(entry, ran=knowledge.functions_run())
        if self._counting.is_thinly_traced:
            entry = replace(entry, unprobed=(*entry.unprobed, "the test's own code"))
        could_reach = tally.trials and self._runner.most_tracing
        return replace(
            entry,
            seconds=self._elapsed(),
            notes=tuple(notes),
            margin=self._margins.least,
            in_place=self._executor.why_in_place,
            real_time=self._runner.real_time_reason or self._runner.real_time_remark,
            unreached=self._pins.unreached() if could_reach else (),
            ruled_out=self._pins.ruled_out() if not tally.failures else (),
        )
