"""Finds the cause of each of a test's findings. None of these runs enters a rate."""

import contextlib
import math
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from random import Random

from pytest_raceprobe.config.settings import Settings
from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.engine import findings
from pytest_raceprobe.engine.findings import Explained
from pytest_raceprobe.engine.lab import Lab
from pytest_raceprobe.engine.lateness import Margins
from pytest_raceprobe.engine.tally import Group, Tally
from pytest_raceprobe.engine.triage import Triage
from pytest_raceprobe.experiment.budget import Budget, OutOfTime
from pytest_raceprobe.experiment.compare import Answer, Arm, compare, look_for, runs_to_rule_out
from pytest_raceprobe.explain.confirm import MOST_RUNS, Confirmation, Gate
from pytest_raceprobe.explain.contrast import IN_TURNS
from pytest_raceprobe.explain.experiments import Experiments
from pytest_raceprobe.explain.explainer import explain
from pytest_raceprobe.explain.passes import longest_waits, trimmed
from pytest_raceprobe.model.attempt import Attempt, Purpose, RunLabel
from pytest_raceprobe.model.schedule import NATURAL, Scatter, Schedule
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.report.causes import Always, Cause, Doubt, EarlierRuns, Unknown
from pytest_raceprobe.report.model import Condition, Counts, Finding, Replay
from pytest_raceprobe.report.text import causes
from pytest_raceprobe.search.knowledge import Knowledge
from pytest_raceprobe.search.orders import rank_of
from pytest_raceprobe.search.portfolio import Portfolio

_MOSTLY = 0.8  # of its natural trials
# Of the time that is left, for a finding that others are waiting behind.
_FIRST_SHARE = 0.6
# A test that passes every other time is taken for one that always fails once in a hundred.
_RUNS_FOR_ALWAYS = runs_to_rule_out(0.5)
_SEARCH_RUNS = 40
# A natural failure is watched for until it should have come this often, within this share of time.
_WATCHED_FAILURES, _WATCHING_SHARE = 3, 0.2
_RUNS_TO_BLAME_EARLIER = 4
_TIMES_TO_GO_FIRST = 2  # that another failure has to exceed, to be explained before a rarer one
# For a failure that came only in the first trial, which has no seed to show.
_DRAW_RUNS, _DRAW_SECONDS = 300, 5.0
# While a known hang is explained, a trial that has stood still for this long is taken to have it.
_LEAST_HANG_SECONDS, _TIMES_RUNTIME = 0.4, 4
_TIMER_SECONDS = 3.0  # for a timer's margin, even when the time for explaining is up


class _GivesWay(Exception):
    """Another failure comes again and again while this one doesn't, so that is to be first."""


@dataclass(frozen=True)
class Explaining:
    """All that is needed to explain the findings of one test."""

    test: str
    settings: Settings
    lab: Lab
    triage: Triage
    knowledge: Knowledge
    portfolio: Portfolio
    tally: Tally
    command: Callable[[str], Sequence[str]]  # the words that replay a token
    rng: Random
    margins: Margins
    _doubted: set[str] = field(default_factory=set)  # ids of findings, as are the next
    _has_given_way: set[str] = field(default_factory=set)

    def explain_new(self, budget: Budget, limit: str) -> None:
        """Explain the findings that are new, and those that come meanwhile.

        `limit` names the setting that would give it more time.
        """
        done = set[str]()
        while waiting := [
            group
            for key, group in self.tally.groups.items()
            if not group.is_explained and key not in done
        ]:
            group = min(
                waiting, key=lambda one: (one.finding.id in self._has_given_way, one.urgency)
            )
            done.add(group.finding.id)
            if group.same_as is not None:
                continue
            group.is_explained = True
            try:
                with self._quick_hangs(group):
                    self._explain(group, budget.part(_FIRST_SHARE if waiting[1:] else 1.0), limit)
            except _GivesWay:
                group.is_explained = False
                done.remove(group.finding.id)
                self._has_given_way.add(group.finding.id)

    def _run(self, schedule: Schedule, label: RunLabel, group: Group) -> Outcome:
        """Make one run for `group`, and keep any other failure that it has."""
        outcome = self.lab.run(schedule, label)
        found = outcome.finding
        if found is None or found.id == group.finding.id or found.id in self._doubted:
            return outcome
        again, limit = outcome, self.lab.executor.limit
        if outcome.hung and limit.fixed != self.settings.timeout:
            # Our own impatience may have failed it, so it has to come without that.
            self._doubted.add(found.id)
            short, limit.fixed = limit.fixed, self.settings.timeout
            try:
                patient = outcome.attempt().seeded_schedule
                again = self.lab.run(patient, RunLabel(Purpose.CHECK, "other failure"))
            finally:
                limit.fixed = short
        known = self.tally.groups.get(found.id)
        if known is not None and known.count:
            return outcome
        if (judged := self.triage.judge(again)) and judged.finding and not judged.is_timing:
            self.tally.add_uncounted(judged, judged.finding)
        return outcome

    def name_timers(self) -> None:
        """Give their timers and margins to the findings that have no confirmed cause."""
        for group in list(self.tally.groups.values()):
            samples = [one for one in group.samples if one.trace.waits]
            is_open = not group.has_margin and group.same_as is None
            if samples and is_open and (group.is_timing or self._may_be_order(group)):
                group.has_margin = True
                is_judged = group.is_timing and self.settings.timing not in ("warn", "fail")
                is_replay = self.settings.jitter == "pinned" and not is_judged
                budget = self.lab.share.part(most=0.0 if is_replay else _TIMER_SECONDS)
                self.margins.name_timer(group, samples[0], budget, {})

    def _may_be_order(self, group: Group) -> bool:
        """Whether a schedule under which it failed is worth telling, though nothing confirms it."""
        if group.may_be_order is not None:
            return group.may_be_order
        is_pinned = self.settings.jitter == "pinned"
        return is_pinned or (not group.natural and group.count < self.tally.trials)

    def keep_schedule(self, group: Group) -> None:
        provoked = [sample for sample in group.samples if sample.schedule.provoked]
        is_of_earlier_runs = any(one.kind == "earlier_trial" for one in group.finding.conditions)
        if not provoked or is_of_earlier_runs:
            return
        sample, finding = trimmed(provoked[0]), group.finding
        needs_no_seed = finding.confirmed and not finding.conditions
        schedule = sample.schedule if needs_no_seed else sample.seeded_schedule
        token = self._token(group, schedule).encode()
        finding = replace(finding, schedule=token, schedule_command=shlex.join(self.command(token)))
        if (
            not (finding.cause or finding.confirmed)
            and sample.trace.waits
            and self._may_be_order(group)
        ):
            locator, passing = self.lab.executor.locator, self.knowledge.passing_surveys
            story = findings.of_story(finding, longest_waits(sample), locator, passing)
            finding = replace(causes.hedged(story.in_words()), explanation=finding.explanation)
        group.finding = finding

    @contextlib.contextmanager
    def _quick_hangs(self, group: Group) -> Iterator[None]:
        limit = self.lab.executor.limit
        fixed, group.limit = limit.fixed, limit.seconds
        self._shorten_limit(group, self.knowledge.runtime)
        try:
            yield
        finally:
            limit.fixed = fixed

    def _shorten_limit(self, group: Group, runtime: float) -> None:
        if group.hung and runtime and group.limit is not None:
            short = max(_LEAST_HANG_SECONDS, _TIMES_RUNTIME * runtime)
            self.lab.executor.limit.fixed = min(group.limit, short)

    def _explain(self, group: Group, budget: Budget, limit: str) -> None:
        confirming: dict[str, Outcome] = {}  # the latest run of each schedule to show it
        passes: list[float] = []

        def execute(schedule: Schedule, label: RunLabel) -> Attempt:
            outcome = self._run(schedule, label, group)
            if not self.knowledge.runtime and outcome.finding is None and outcome.ran:
                passes.append(outcome.seconds)  # the first trial hung, so these are all there are
                self._shorten_limit(group, max(passes))
            if label.purpose is Purpose.CONFIRM and outcome.failure is not None:
                group.symptoms.append(outcome.failure)
                if outcome.failure == group.finding.id:
                    confirming[repr(schedule)] = outcome
            return outcome.attempt()

        natural_rate = group.natural / max(2, self.tally.natural)
        experiments = Experiments(
            execute, group.finding.id, budget, natural_rate, group.timer, self.knowledge.surveys
        )
        result, unavoidable = None, None
        try:
            if self._needs_earlier_runs(group, experiments):
                return _blame_earlier_runs(group, group.earlier_runs or 0)
            unavoidable = self._whatever_runs_first(group, experiments)
            result = explain(experiments, self._samples(group, experiments), unavoidable)
        except OutOfTime:
            experiments.has_run_out = True
        if result is not None and result.is_confirmed:
            outcome = confirming[repr(result.schedule)]
            return self._conclude(group, result, outcome, experiments)
        nearest = result and confirming.get(repr(result.schedule))
        if nearest and not any(sample.trace.waits for sample in group.samples):
            group.samples.insert(0, nearest.attempt())  # to be told as unconfirmed
        if unavoidable is not None and self._is_broken_by_earlier_trials(group):
            return _blame_earlier_runs(group, group.first - 1)
        is_out_of_time = experiments.has_run_out or not budget.allows()
        cause = self._why_unknown(group, result, limit if is_out_of_time else "", unavoidable)
        return group.tell(Explained(group.finding, (cause,)))

    def _why_unknown(
        self, group: Group, best: Confirmation | None, limit: str, unavoidable: Attempt | None
    ) -> Cause:
        history, identity = self.lab.history, group.finding.id
        if (
            group.natural
            and group.count == self.tally.trials
            and identity not in history.passed_since
        ):
            runs = history.failures[identity]
            if runs == 1 or runs >= _RUNS_FOR_ALWAYS or not limit:
                return Always(runs)
        if best is not None and best.replay.trials:
            replay, control = _counts(best.replay), _counts(best.control)
            group.may_be_order = best.replay.rate >= 1.5 * best.control.rate and not unavoidable
            is_close = control.trials >= MOST_RUNS and not group.may_be_order
            if control.failures and (best.answer is Answer.NO_MORE or is_close):
                return Unknown(Doubt.NO_DIFFERENCE, "", replay, control)
            doubt = Doubt.UNDECIDED if replay.failures else Doubt.NOT_REPRODUCED
            return Unknown(doubt, limit, replay, control)
        if unavoidable is not None:
            group.may_be_order = False
            return Unknown(Doubt.NO_DIFFERENCE)
        if not self.lab.is_concurrent:
            return Unknown(Doubt.ALONE)
        has_searched = history.failures[identity] > group.count + group.uncounted or not limit
        return Unknown(Doubt.NOT_REPRODUCED if has_searched else Doubt.NO_TIME, limit)

    def _samples(self, group: Group, experiments: Experiments) -> Iterator[Attempt]:
        """Yield failing runs to start from, the cheapest first."""
        yield from group.samples
        yield from self._watch(group, experiments)
        yield from self._provoke(group, experiments)
        yield from self._draw_again(group, experiments)

    def _is_unbroken(self, group: Group) -> bool:
        return not group.uncounted and group.count == self.tally.trials - group.first + 1

    def _whatever_runs_first(self, group: Group, experiments: Experiments) -> Attempt | None:
        """Return a failing run if it fails every time: when threads take turns, and with no pause.

        The runs with pauses come first, since one that fails is also something to start from.
        """
        fails_mostly = group.natural >= _MOSTLY * max(2, self.tally.natural)
        has_paused = any(sample.trace.waits for sample in group.samples)
        if not (fails_mostly or (self._is_unbroken(group) and (group.count > 1 or not has_paused))):
            return None
        plain = NATURAL if group.natural or not group.came_on_clock else Schedule(records="nothing")
        paused = [IN_TURNS, Schedule(scatter=Scatter(1.0), patience=0.004)]
        schedules = paused if self.lab.is_concurrent else []
        schedules += [plain] * max(1, _RUNS_FOR_ALWAYS - group.natural - len(schedules))
        schedules += [] if plain is NATURAL else [NATURAL]
        attempts: list[Attempt] = []

        # A control's children are warm, and share a few hash seeds, which may all be bad ones.
        seconds = len(schedules) * max((one.seconds for one in group.samples), default=0.0)
        is_cold = experiments.budget.part(_WATCHING_SHARE).allows(seconds)

        def passes() -> bool:
            is_plain = schedules[len(attempts)] is NATURAL and is_cold
            experiments.begin("any order", Purpose.CHECK if is_plain else Purpose.CONTROL)
            attempts.append(experiments.run(schedules[len(attempts)]))
            return not experiments.shows(attempts[-1])

        has_passed = look_for(Arm(passes), len(schedules), experiments.budget)
        if attempts and self.lab.is_concurrent and not self.knowledge.surveys:
            self.portfolio.observe(attempts[0])
        if has_passed is None:
            raise OutOfTime
        return None if has_passed else attempts[0]

    def _watch(self, group: Group, experiments: Experiments) -> Iterator[Attempt]:
        """Get a trace of a failure that comes by itself, by recording as little as will do."""
        rate = group.natural / max(1, self.tally.natural)
        if not (rate and self.lab.is_concurrent):
            return
        budget = experiments.budget.part(_WATCHING_SHARE)
        for _ in range(min(_SEARCH_RUNS, math.ceil(_WATCHED_FAILURES / rate))):
            experiments.begin("watch")
            if not budget.allows():
                return
            if experiments.shows(attempt := experiments.run(Schedule(records="own"))):
                yield attempt
                return

    def _is_broken_by_earlier_trials(self, group: Group) -> bool:
        """Whether it passed at first, in this process, and has failed in every run since."""
        has_passed = group.finding.id in self.lab.history.passed_since
        is_unbroken = self._is_unbroken(group) and not has_passed
        return group.first > 1 and is_unbroken and not self.lab.executor.has_copies

    def _needs_earlier_runs(self, group: Group, experiments: Experiments) -> bool:
        """Whether it comes in a copy that has run the test before, and never in a new one."""
        earlier, budget = group.earlier_runs or 0, experiments.budget
        seconds = _RUNS_TO_BLAME_EARLIER * (earlier + 2) * self.knowledge.runtime
        is_affordable = earlier == 1 or budget.part(_WATCHING_SHARE).allows(seconds)
        if not (earlier and self.lab.executor.has_copies and is_affordable):
            return False
        gate = Gate(experiments)
        again = gate.arm(replace(NATURAL, earlier_runs=earlier), "earlier_runs", Purpose.CHECK)
        first = gate.arm(NATURAL, "earlier_runs", Purpose.CHECK)
        return (
            compare(again, first, budget, unless=lambda: again.passes or first.failures)
            is Answer.MORE
        )

    def _provoke(self, group: Group, experiments: Experiments) -> Iterator[Attempt]:
        """Yield more failures to start from, if those of the trials were natural or needed luck."""
        for _ in range(_SEARCH_RUNS):
            experiments.begin("search")
            attempt = experiments.run(self.portfolio.propose(self.rng)[0])
            self.portfolio.observe(attempt)
            if not self.lab.is_concurrent:
                return
            if experiments.shows(attempt):
                yield attempt
            elif self._should_give_way(group, attempt):
                raise _GivesWay

    def _should_give_way(self, group: Group, attempt: Attempt) -> bool:
        other, times = self.tally.groups.get(attempt.failure or ""), self.lab.history.failures
        if other is None or other.is_explained or group.finding.id in self._has_given_way:
            return False
        return times[other.finding.id] > max(_TIMES_TO_GO_FIRST, times[group.finding.id])

    def _draw_again(self, group: Group, experiments: Experiments) -> Iterator[Attempt]:
        has_seed = any("random_seed" in sample.seeds for sample in group.samples)
        budget = experiments.budget.part(most=_DRAW_SECONDS)
        for _ in range(0 if has_seed else _DRAW_RUNS):
            experiments.begin("draw_again")
            if not budget.allows(experiments.run_seconds):
                return
            if experiments.shows(attempt := experiments.run(NATURAL)):
                yield attempt
                return

    def _token(self, group: Group, schedule: Schedule) -> Token:
        limit = self.lab.executor.limit
        seconds = self.settings.timeout or (limit.learned if limit.has_learned else None)
        timeout = float(f"{seconds:.2g}") if group.hung and seconds else None
        # A replay's first run is natural, and if that crashed it would take pytest with it.
        may_crash = group.finding.kind == "crash" and self.lab.executor.has_copies
        isolate = self.settings.isolate is True or may_crash
        # A target fails the test even as `timing`, which its replay may be taken for.
        timers = (timer for sample in group.samples for timer in sample.trace.timers)
        has_given_up = any(timer.kind == "limit" and timer.has_expired for timer in timers)
        is_timing = group.is_timing or (group.finding.is_target and has_given_up)
        return Token(self.test, schedule, timeout, isolate, is_timing)

    def _replay(self, group: Group, result: Confirmation) -> Replay:
        token = self._token(group, result.schedule)
        text, pinned = token.encode(), ""
        if token.pauses and result.schedule.scatter is None and not result.schedule.conditions:
            pinned = f"pauses={list(token.pauses)!r}"
            if token.timeout:
                pinned += f", timeout={token.timeout:g}"
            if token.is_timing:
                pinned += ', timing="fail"'
        runs, command = result.replay, shlex.join(self.command(text))
        return Replay(text, runs.trials, runs.failures, _counts(result.control), command, pinned)

    def _conclude(
        self, group: Group, result: Confirmation, outcome: Outcome, experiments: Experiments
    ) -> None:
        # A known hang is cut short, so only the sample's timeline is as long as its message says.
        drawn = group.finding if group.hung else outcome.finding or group.finding
        timeline = drawn.timeline or group.finding.timeline
        finding = replace(group.finding, replay=self._replay(group, result), timeline=timeline)
        passing = [*self.knowledge.passing_surveys, *experiments.passing_traces]
        explained = findings.of_replay(
            finding,
            result.schedule,
            result.attempt,
            outcome.cause,
            self.lab.executor.locator,
            passing,
        )
        contrast = _counts(result.contrast) if result.contrast else None
        remarks = causes.remarks_on_replay(
            result.schedule, contrast, is_reliable=result.is_reliable
        )
        group.tell(explained._replace(remarks=tuple(remarks)))
        if not result.control.failures:
            self._join_twins(group, result.schedule)
        group.has_margin = True
        budget = experiments.budget.part(least=_TIMER_SECONDS)
        self.margins.name_timer(group, result.attempt, budget, experiments.least_lateness)

    def _join_twins(self, group: Group, replay: Schedule) -> None:
        """One bug may fail in two ways, or in either of two actors."""

        def lines(finding: Finding) -> set[tuple[str, int]]:
            return {(step.file, step.line) for step in finding.order}

        for other in self.tally.groups.values():
            if other is group or other.same_as or other.is_timing or other.finding.is_target:
                continue
            its_replay = other.finding.replay and Token.decode(other.finding.replay.token).schedule
            is_alike = lines(group.finding) and lines(group.finding) == lines(other.finding)
            if is_alike or (its_replay and _lack_one_wait(replay, its_replay)):
                group.same_as = other.finding.id
            elif not (other.is_explained or other.natural) and (
                other.finding.id in group.symptoms
                or any(_lack_one_wait(replay, sample.schedule) for sample in other.samples)
            ):
                other.same_as = group.finding.id


def _lack_one_wait(schedule: Schedule, other: Schedule) -> bool:
    """Whether both hold a rank at one line, or until one line. One barrier there rules out both."""
    if len(schedule.pauses) != 1 or len(other.pauses) != 1:
        return False
    ours, theirs = schedule.pauses[0], other.pauses[0]
    are_ranks = all(
        rank_of(pause.actor) == pause.actor and not pause.ms for pause in (ours, theirs)
    )
    return are_ranks and (ours.at == theirs.at or (ours.is_order and ours.until == theirs.until))


def _counts(arm: Arm) -> Counts:
    return Counts(arm.trials, arm.failures)


def _blame_earlier_runs(group: Group, count: int) -> None:
    group.may_be_order = False
    finding = replace(group.finding, conditions=(Condition("earlier_trial", count),))
    group.tell(Explained(finding, (EarlierRuns(count),)))
