"""Probes one test, or runs one worker's share of its trials.

The steps come in this order: earlier findings are checked again, the trials run and each failure
is triaged, the findings are explained, and a test that passed gets its margin.
docs/how-it-works/architecture.md follows one failure through them.
"""

import contextlib
import itertools
import math
import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from pytest_raceprobe.config.settings import Settings
from pytest_raceprobe.diagnose.outcome import Outcome, RunInterrupted
from pytest_raceprobe.engine import findings
from pytest_raceprobe.engine.allocate import TRIALS_SHARE, Allocation
from pytest_raceprobe.engine.executor import Executor, TrialsMustStop
from pytest_raceprobe.engine.explaining import Explaining
from pytest_raceprobe.engine.lab import Lab, RunsMustEnd
from pytest_raceprobe.engine.lateness import Margins, Tightest
from pytest_raceprobe.engine.pins import PinRecord
from pytest_raceprobe.engine.plan import Plan
from pytest_raceprobe.engine.recheck import recheck
from pytest_raceprobe.engine.runs.seeding import Seeding
from pytest_raceprobe.engine.tally import Group, Tally
from pytest_raceprobe.engine.triage import PAIRS_TO_DECIDE, Triage
from pytest_raceprobe.engine.wedging import HeldBack
from pytest_raceprobe.errors import UsageError, describe
from pytest_raceprobe.experiment.budget import Budget, OutOfTime
from pytest_raceprobe.model.attempt import Purpose, RunLabel
from pytest_raceprobe.model.schedule import NATURAL, Tracing
from pytest_raceprobe.model.seeds import Part, seed_for
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.processes.janitor import ISOLATE_ADVICE
from pytest_raceprobe.report.model import Counts, Entry, Finding, Pairs, Sites, StoppedBy
from pytest_raceprobe.report.text.progress import Progress
from pytest_raceprobe.search.knowledge import Knowledge
from pytest_raceprobe.search.portfolio import Portfolio
from pytest_raceprobe.system.collector import collector_paused

# Under a budget, a test that has started nothing in this many trials hands its time on.
_TRIALS_IF_ALONE = 10
# The search finds nearly all races in far fewer, so by then an earlier test is the likelier cause.
_BRIEF_TRIALS = 100
# Of a test's time, for the search for its margin, if it has timers and no finding.
_MARGIN_SHARE, _LEAST_MARGIN_SECONDS = 0.15, 3.0
# Until it has had this many trials, a test under a budget has no time to spare for its margin.
_TRIALS_BEFORE_MARGIN = 20
# A failure that has been in this many trials with a shortcut, and missed none, is judged at once.
_UNBROKEN = 3
# Of the time that is left. With more kept for its triage, a failure is first run without shortcuts.
_DEAR_TRIAGE_SHARE = 0.25
# Natural runs that tell whether an exception in a thread is usual, within this share of the time.
_USUAL_ERROR_RUNS, _USUAL_ERROR_SHARE = 4, 0.15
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
    is_brief: bool = False  # earlier tests may be the cause, and are to be tried before long
    share_for_trials: float = 1.0  # of the time, as long as they have found nothing


class ProbeSession:
    """Runs and counts the trials, and has their failures explained."""

    def __init__(self, executor: Executor, settings: Settings, request: Request) -> None:
        self._executor, self._settings, self._request = executor, settings, request
        test, seed, part = request.test, request.seed, request.part
        self._knowledge = Knowledge(settings.max_pause, request.leads)
        self._seeding = Seeding(seed_for(seed, test, "draws", part.number))
        self._lab = lab = Lab(
            *(test, executor, self._seeding, settings, self._knowledge),
            share=Budget(executor.now, self._seconds_left),
            limit=Budget(executor.now, self._seconds_to_limit),
            on_run=self._show_progress,
        )
        self._tally, self._triage, self._margins = Tally(settings.timing), Triage(lab), Margins(lab)
        self._held_back = HeldBack(
            self._tally, executor, settings, has_wide_fixtures=request.has_wide_fixtures
        )
        self._portfolio = Portfolio(self._knowledge, settings.strategy, lab.target.faults)
        self._allocation = Allocation(test, seed, settings, lab, self._portfolio, request.plan)
        self._explaining = Explaining(
            *(test, settings, lab, self._triage, self._knowledge, self._portfolio, self._tally),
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
        self._explain_seconds = settings.explain if settings.explains else 0.0  # still to spend
        self._is_in_trials = False
        self._replays = self._shortcut_trials = 0
        self._checked_errors: set[str] = set()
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
                self._lab.aftermath.clear_away()
        except RunsMustEnd as end:
            self._end(end.outcome, is_trial=end.label.purpose is Purpose.TRIAL)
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

    def _end(self, outcome: Outcome, *, is_trial: bool) -> None:
        """Take in the run after which no more can be made."""
        if outcome.ran and is_trial:
            self._held_back.release()
            self._pins.add(outcome)
            self._tally.add(outcome)
        result = outcome.result
        self.interrupt = result.interrupt
        self._entry = replace(
            self._entry, skipped=result.skipped, gave_up=result.gave_up, error=result.error
        )
        if self._tally.trials and (reason := result.skipped or result.gave_up):
            self._note(f"trial {self._tally.trials + 1} ended the trials: {reason}")

    def _keep(self, failed: Outcome) -> None:
        """Keep a failure after which no more runs could be made."""
        assert failed.finding is not None
        if self._is_in_trials:
            self._tally.add(failed)
        else:
            self._tally.add_uncounted(failed, failed.finding)

    def so_far(self) -> Entry:
        return self._lab.target.told(replace(self._filled(), seconds=self._elapsed()))

    def _filled(self) -> Entry:
        xfail = self._lab.xfail if self._settings.replay is None else None
        entry = replace(self._entry, unprobed=tuple(self._lab.unprobed), xfail=xfail)
        return self._tally.fill(entry)

    def end_at(self, hang: Outcome) -> Entry:
        """Return the result of a test whose own thread is stuck for good, in this last trial."""
        self._held_back.release()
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
        while True:
            self._is_in_trials = True
            stopped_by: StoppedBy = "time"
            with contextlib.suppress(OutOfTime):  # in the runs that a trial needs beside it
                stopped_by = self._run_trials()
            self._is_in_trials = False
            self._entry = replace(self._entry, stopped_by=stopped_by)
            self._explain()
            if self._drop_what_is_ours(self._unsettled()):
                continue
            # The failure that stopped the trials may have turned out to be none.
            if stopped_by != "failures" or self._has_failed_enough():
                return

    def _run_trials(self) -> StoppedBy:
        requested, tally = self._entry.requested, self._tally
        while (done := tally.trials + len(self._held_back.trials)) != requested:
            if self._has_failed_enough():
                return "failures"
            if tally.trials and not self._allocation.has_time(self._seconds_for_trials()):
                return "time"
            if self._may_hand_time_on():
                return "trials"
            began = self._counted_seconds()
            self._run_trial(done + 1)
            seconds = self._counted_seconds() - began
            self._spent_seconds += seconds
            if self._entry.first_trial_seconds is None:
                self._entry = replace(self._entry, first_trial_seconds=round(seconds, 4))
            self._request.on_progress(self._progress)
        return "trials"

    def _may_hand_time_on(self) -> bool:
        """Whether the trials have found nothing, and the time is better used elsewhere."""
        tally, request = self._tally, self._request
        is_shared = request.budget is not None and self._entry.requested is None
        is_shared &= self._settings.jitter != "off"
        is_idle = self._lab.is_alone and tally.trials >= _TRIALS_IF_ALONE
        if tally.groups:
            return False
        return (is_idle and (is_shared or request.is_brief)) or (
            request.is_brief and tally.trials >= _BRIEF_TRIALS
        )

    def _run_trial(self, number: int) -> None:
        is_last = number == self._entry.planned  # of the whole test, and not of a share
        schedule, by = self._allocation.choose(
            next(self._indexes), self._seconds_for_trials(), is_last=is_last
        )
        label, began = RunLabel(Purpose.TRIAL, by, number), self._counted_seconds()
        outcome = self._lab.run(schedule, label)
        # A skip that only a pause brings on, as for a machine that's "too slow", ends nothing.
        if (
            _is_skip(outcome)
            and outcome.finding is None
            and schedule.provoked
            and self._tally.natural
        ):
            outcome = self._lab.run(self._allocation.natural, label._replace(by="natural"))
        if _is_skip(outcome):
            raise RunsMustEnd(outcome, label)
        seconds = self._counted_seconds() - began
        try:
            judged = self._triage.judge(outcome)
        except BaseException:
            self._count(outcome)  # the run ends before it could be judged, and nothing may be lost
            raise
        self._allocation.add(judged or outcome, seconds)
        if judged is None:
            return
        if self._settings.jitter == "auto" or not judged.schedule.provoked:
            with collector_paused():
                self._portfolio.observe(judged.attempt())
        self._count(judged)
        self._learn_usual_errors(judged)
        if judged.has_shortcut and judged.finding and self._shortcut_trials == _UNBROKEN:
            self._drop_what_is_ours([one for one in self._unsettled() if one.count == _UNBROKEN])

    def _count(self, outcome: Outcome) -> None:
        if self._settings.jitter == "pinned":
            self._pins.add(outcome)
        self._shortcut_trials += outcome.has_shortcut
        self._held_back.add(outcome)

    def _learn_usual_errors(self, trial: Outcome) -> None:
        """An exception in a thread fails no trial if most natural runs pass with it."""
        new = set(trial.in_threads) - self._checked_errors
        is_named_after_one = trial.cause is not None and trial.cause.origin == "thread"
        if is_named_after_one and trial.failure and not self._lab.history.natural_passes:
            new |= {trial.failure} - self._checked_errors
        if new and self._settings.jitter != "off":
            self._checked_errors |= new
            budget = self._lab.share.part(_USUAL_ERROR_SHARE)
            with contextlib.suppress(OutOfTime):
                for _ in range(_USUAL_ERROR_RUNS):
                    budget.require(self._allocation.natural_seconds)
                    self._lab.run(NATURAL, RunLabel(Purpose.CHECK, "usual exceptions"))
        errors = self._lab.history.thread_errors
        self._tally.tolerate({identity for identity, is_usual in errors.items() if is_usual})

    def _unsettled(self) -> list[Group]:
        """List the failures that came only with a shortcut, each before its cause's others."""
        groups = filter(self._triage.is_unsettled, self._tally.groups.values())
        matter = (group for group in groups if group.came_on_clock or self._tally.fails(group))
        return sorted(matter, key=lambda group: group.same_as is not None)

    def _drop_what_is_ours(self, groups: Sequence[Group]) -> bool:
        """Take out of the tally what a shortcut brings on. Returns whether there was any."""
        ours = list(filter(self._triage.comes_of_shortcuts, groups))
        if ours:  # the others too, while the shortcut is still there to try them with
            others = [group for group in self._unsettled() if all(group is not one for one in ours)]
            ours += filter(self._triage.comes_of_shortcuts, others)
        for group in ours:
            self._triage.do_without(group)
            self._tally.void(group.finding.id)
        return bool(ours)

    def _explain(self) -> None:
        began = self._executor.now()
        self._tally.rename_failures()
        if self._settings.explains:
            for_triage = (PAIRS_TO_DECIDE + 1) * self._allocation.natural_seconds
            if for_triage > _DEAR_TRIAGE_SHARE * self._seconds_left():
                for group in self._unsettled()[:1]:  # one failure there frees that time
                    self._triage.try_without_shortcuts(group)
            left = self._seconds_left()
            left -= min(for_triage, left / 2) if self._unsettled() else 0.0
            whole = "duration" if self._settings.duration else "--race-budget"
            budget = self._lab.share.part(most=min(self._explain_seconds, left))
            self._explaining.explain_new(
                budget, whole if left <= self._explain_seconds else "explain"
            )
            self._spent_seconds += (spent := self._executor.now() - began)
            self._explain_seconds -= spent
        self._explaining.name_timers()

    def _may_probe_margin(self) -> bool:
        """A failure beyond `max_pause` must harm nothing that later tests share."""
        surveys, lab = self._knowledge.surveys, self._lab
        shares_state = self._request.has_wide_fixtures and self._executor.has_older_actors
        can_skip = lab.real_time_reason is None and lab.real_time_remark is None
        is_short_of_time = self._entry.requested is None or self._entry.stopped_by == "time"
        is_wanted = self._settings.jitter == "auto" and self._settings.max_pause > 0
        is_tight = self._request.plan is not None and self._tally.trials < _TRIALS_BEFORE_MARGIN
        is_wanted &= not (is_short_of_time and is_tight)
        return is_wanted and can_skip and not shares_state and bool(surveys)

    def _search_lateness(self) -> None:
        """Make actors later than the trials did: for the target, and then for the margin."""
        groups = self._tally.groups
        has_target = any(group.finding.is_target for group in groups.values())
        if self._settings.target and not has_target and (found := self._probe(for_target=True)):
            token = Token(self._request.test, isolate=self._settings.isolate is True)
            control = Counts(self._tally.natural)
            self._late = self._margins.late_target(found, token, self._request.command, control)
        if not groups:
            self._probe(for_target=False)

    def _probe(self, *, for_target: bool) -> Tightest | None:
        """Return the least lateness that fails, if that is beyond `max_pause`.

        A failure within it counts as any other, since the trials could have had it.
        """
        if not self._may_probe_margin():
            return None
        seconds = max(_LEAST_MARGIN_SECONDS, _MARGIN_SHARE * self._spent_seconds)
        budget, passes = (
            self._lab.share.part(most=seconds),
            self._tally.trials - self._tally.failures,
        )
        found = self._margins.probe(self._knowledge, passes, budget, for_target=for_target)
        if found is None or found.run.failure in self._tally.groups:
            return None
        if found.seconds > self._settings.max_pause:
            return found
        self._margins.of_passing_test = None
        if (judged := self._triage.judge(found.run)) and judged.finding:
            self._tally.add_uncounted(judged, judged.finding)
            self._explain()
            self._drop_what_is_ours(self._unsettled())
        return None

    def _has_failed_enough(self) -> bool:
        failures = self._tally.hits if self._settings.target else self._tally.failures
        return failures >= (self._settings.stop_after or math.inf)

    def _seconds_left(self, share: float = 1.0) -> float:
        left = share * (self._settings.duration or math.inf) - self._counted_seconds()
        allowance = self._allocation.allowance
        if (budget := allowance.seconds if allowance else self._request.budget) is not None:
            left = min(left, self._began + budget * share - self._executor.now())
        return left

    def _seconds_for_trials(self) -> float:
        if self._tally.groups and self._settings.explains:
            return self._seconds_left(TRIALS_SHARE)
        has_margin = self._may_probe_margin() and bool(self._knowledge.surveys[0].timers)
        share = min(self._request.share_for_trials, 1 - _MARGIN_SHARE if has_margin else 1.0)
        return self._seconds_left(share)

    def _counted_seconds(self) -> float:
        return self._executor.now() - self._began - self._lab.suspended_seconds

    def _seconds_to_limit(self) -> float:
        plan, left = self._request.plan, (self._settings.duration or math.inf)
        if plan is None:
            return self._seconds_left()
        return min(left - self._counted_seconds(), plan.seconds_to_limit())

    def _show_progress(self, label: RunLabel) -> None:
        if label.purpose is not Purpose.TRIAL:
            self._replays += bool(self._request.rechecks) and not self._is_in_trials
            self._request.on_progress(self._progress)

    def _note(self, note: str) -> None:
        self._entry = replace(self._entry, notes=(*self._entry.notes, note))

    def _recheck(self) -> None:
        for finding in self._request.rechecks if self._request.part.number == 0 else ():
            rng = random.Random(seed_for(self._request.seed, self._request.test, finding.id))
            try:
                result = recheck(finding, self._lab, self._triage, self._settings, rng)
            except UsageError as error:
                self._note(f"an earlier finding's replay wasn't run: {error}")
                continue
            if result is not None:
                self._entry = replace(self._entry, rechecks=(*self._entry.rechecks, result))

    def _progress(self) -> Progress:
        done, requested = self._tally.trials, self._entry.requested
        left = self._seconds_for_trials()
        if requested is not None and done:
            left = min(left, (requested - done) * self._spent_seconds / done)
        is_known = self._is_in_trials and math.isfinite(left)
        seconds_left = max(0.0, left) if is_known else None
        return Progress(done, requested, self._tally.failures, seconds_left, self._replays)

    def _finish(self) -> Entry:
        self._held_back.release()
        self._tally.rename_failures()
        settings, tally, knowledge, lab = self._settings, self._tally, self._knowledge, self._lab
        for group in tally.groups.values():
            self._explaining.keep_schedule(group)
            if group.natural:
                has_tried = "ports" in lab.target.faults
                group.finding = findings.with_port_advice(group.finding, has_tried=has_tried)
        entry = self._filled()
        entry = lab.target.told(
            replace(entry, findings=(*filter(None, [self._late]), *entry.findings))
        )
        if self.interrupt is not None and (self._is_in_trials or not tally.trials):
            entry = replace(entry, stopped_by="interrupt")
        if settings.jitter == "auto":
            pairs = (knowledge.pairs, knowledge.both_ways, knowledge.ordered)
            sites = Sites(len(knowledge.sites), len({site for _, site, _ in knowledge.held}))
            entry = replace(entry, sites=sites, pairs=Pairs(*map(len, pairs)))
        if settings.jitter == "auto" and not settings.focus and not entry.unprobed:
            entry = replace(entry, ran=knowledge.functions_run())
        # The test may bear too little tracing for its pauses to reach their lines.
        if lab.most_tracing < (Tracing.NAMED if settings.jitter == "pinned" else Tracing.OWN):
            entry = replace(entry, unprobed=(*entry.unprobed, "the test's own code"))
        is_cold = settings.warm == "all" and not tally.warm_natural
        margins = (self._margins.of_passing_test, *(one.margin for one in tally.groups.values()))
        margin = min(filter(None, margins), key=lambda margin: margin.ms, default=None)
        return replace(
            entry,
            seconds=self._elapsed(),
            notes=(*entry.notes, *self._notes(has_margin=margin is not None)),
            margin=margin,
            why_cold=self._executor.why_cold() if is_cold and tally.natural else None,
            in_place=self._executor.why_in_place,
            real_time=lab.real_time_reason or lab.real_time_remark,
            unreached=self._pins.unreached() if tally.trials and lab.most_tracing else (),
            ruled_out=self._pins.ruled_out() if not tally.failures else (),
        )

    def _notes(self, *, has_margin: bool) -> list[str]:
        settings, tally, lab = self._settings, self._tally, self._lab
        notes = [*self._executor.notes(), *self._triage.notes(self._unsettled())]
        if settings.faults and settings.jitter in ("off", "random"):
            notes.append(f"no fault was tried: jitter={settings.jitter} runs no search")
        picked = self._knowledge.picked_port
        if picked and not tally.groups and "ports" not in lab.target.faults:
            place = f"{self._executor.locator.short(picked.file)}:{picked.line}"
            notes.append(
                f"it picks a port and lets it go at {place}: --race-faults=ports tries taking it"
            )
        # A test that always fails may not have come as far as its threads or processes.
        if tally.provoked and lab.is_alone and tally.failures < tally.trials and not has_margin:
            notes.append(SERIAL_NOTE)
        return notes


def _is_skip(outcome: Outcome) -> bool:
    return (outcome.result.skipped, outcome.result.gave_up) != (None, None)
