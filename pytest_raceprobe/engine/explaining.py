"""Explains a test's findings, and confirms each cause on fresh runs. None of them enters a rate."""

import contextlib
import math
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from random import Random

from pytest_raceprobe.config.settings import Settings
from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.engine import causes, wording
from pytest_raceprobe.engine.counting import Counting
from pytest_raceprobe.engine.margin import Margins
from pytest_raceprobe.engine.runner import Runner
from pytest_raceprobe.engine.tally import Group, Tally
from pytest_raceprobe.explain import settling
from pytest_raceprobe.explain.confirmation import Confirmation
from pytest_raceprobe.explain.contrast import IN_TURNS, PASSING_RUNS
from pytest_raceprobe.explain.experiments import Experiments, OutOfTime
from pytest_raceprobe.explain.explainer import explain, explain_by_contrast
from pytest_raceprobe.explain.passes import trimmed
from pytest_raceprobe.model.attempt import Attempt, Errand, Purpose
from pytest_raceprobe.model.schedule import NATURAL, Scatter, Schedule
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.model.trace import Trace
from pytest_raceprobe.report import words
from pytest_raceprobe.report.model import Condition, Counts, Finding, Replay
from pytest_raceprobe.search.knowledge import Knowledge
from pytest_raceprobe.search.portfolio import Portfolio

_NO_ORDER = "no order was found that makes it fail reliably"
_ALWAYS = 0.8
# Of the time that is left, for a finding that others are waiting behind.
_FIRST_SHARE = 0.6
_PLAIN_RUNS = 6
_SEARCH_RUNS = 40
# Luck fails a test after earlier runs, and passes it alone, so many times in a row once in 256.
_REPEATS = 4
# A natural failure is watched for until it should have come this often, within this share of time.
_WATCHED_FAILURES, _WATCHING_SHARE = 3, 0.2
# For a failure that came only in the first trial, which has no seed to show.
_DRAW_RUNS, _DRAW_SECONDS = 300, 5.0
# While a known hang is explained, a trial that has stood still for this long is taken to have it.
_LEAST_HANG_SECONDS, _TIMES_RUNTIME = 0.4, 4
_TIMER_SECONDS = 3.0  # for a timer's margin, even when the time for explaining is up


class _Settled(Exception):
    """The cause is known, and is no order."""


@dataclass(frozen=True)
class Explaining:
    """All that is needed to explain the findings of one test."""

    test: str
    settings: Settings
    counting: Counting
    knowledge: Knowledge
    portfolio: Portfolio
    tally: Tally
    command: Callable[[str], Sequence[str]]  # the words that replay a token
    rng: Random
    margins: Margins
    _doubted: set[str] = field(default_factory=set)  # ids of findings

    @property
    def runner(self) -> Runner:
        return self.counting.runner

    def _now(self) -> float:
        return self.runner.executor.now()

    def explain_new(self, seconds: float, *, is_all_time_left: bool) -> None:
        """Spend up to `seconds` on the findings that are new, and on those that come meanwhile."""
        deadline, done = self._now() + seconds, set[str]()
        whole = "duration" if self.settings.duration else "--race-budget"
        limit = whole if is_all_time_left else "explain"
        while waiting := [
            group
            for key, group in self.tally.groups.items()
            if not group.is_explained and key not in done
        ]:
            group = min(waiting, key=lambda group: group.urgency)
            done.add(group.finding.id)
            if group.same_as is not None:
                continue
            group.is_explained = True
            share = (deadline - self._now()) * (1.0 if len(waiting) == 1 else _FIRST_SHARE)
            explanation = f"no time was left to search for its cause: raise `{limit}`"
            with self._quick_hangs(group), contextlib.suppress(OutOfTime):
                explanation = self._explain(group, self._now() + share, limit)
            group.finding = replace(group.finding, explanation=explanation)

    def _run(self, schedule: Schedule, errand: Errand, group: Group) -> Outcome:
        """Make one run for `group`, and keep any other failure that it has."""
        outcome = self.counting.run(schedule, errand)
        found = outcome.finding
        if found is None or found.id == group.finding.id or found.id in self._doubted:
            return outcome
        again, limit = outcome, self.runner.executor.limit
        if outcome.hung and limit.fixed != self.settings.timeout:
            # Our own impatience may have failed it, so it has to come without that.
            self._doubted.add(found.id)
            short, limit.fixed = limit.fixed, self.settings.timeout
            try:
                patient = outcome.attempt().seeded_schedule
                again = self.counting.run(patient, Errand(Purpose.CHECK, "other failure"))
            finally:
                limit.fixed = short
        known = self.tally.groups.get(found.id)
        if known is not None and known.count:
            return outcome
        again = self.counting.judged(again)
        if again.finding and not again.is_timing and not self.counting.is_our_doing(again):
            self.tally.add_uncounted(again, again.finding)
        return outcome

    def name_timers(self) -> None:
        """Give their timers and margins to the findings that weren't explained."""
        for group in list(self.tally.groups.values()):
            samples = [one for one in group.samples if one.trace.waits]
            if samples and not group.has_margin and group.same_as is None:
                group.has_margin = True
                is_judged = group.is_timing and self.settings.timing not in ("warn", "fail")
                is_replay = self.settings.jitter == "pinned" and not is_judged
                seconds = 0.0 if is_replay else min(_TIMER_SECONDS, self.runner.seconds_left())
                self.margins.name_timer(group, samples[0], self._now() + seconds, {})

    def keep_schedule(self, group: Group) -> None:
        provoked = [sample for sample in group.samples if sample.schedule.provoked]
        provoked = [] if group.settled else provoked
        if provoked and not any(one.kind == "earlier_trial" for one in group.finding.conditions):
            sample, finding = trimmed(provoked[0]), group.finding
            needs_no_seed = finding.confirmed and not finding.conditions
            schedule = sample.schedule if needs_no_seed else sample.seeded_schedule
            token = self._token(group, schedule).encode()
            command = shlex.join(self.command(token))
            group.finding = replace(group.finding, schedule=token, schedule_command=command)
            is_told = finding.cause or finding.confirmed or group.needs_no_order
            if not is_told and sample.trace.waits:
                locator, surveys = self.runner.executor.locator, self.knowledge.surveys
                group.finding = wording.with_unconfirmed(group.finding, sample, locator, surveys)

    @contextlib.contextmanager
    def _quick_hangs(self, group: Group) -> Iterator[None]:
        limit = self.runner.executor.limit
        fixed, group.limit = limit.fixed, limit.seconds
        self._shorten_limit(group, self.knowledge.runtime)
        try:
            yield
        finally:
            limit.fixed = fixed

    def _shorten_limit(self, group: Group, runtime: float) -> None:
        if group.hung and runtime and group.limit is not None:
            short = max(_LEAST_HANG_SECONDS, _TIMES_RUNTIME * runtime)
            self.runner.executor.limit.fixed = min(group.limit, short)

    def _explain(self, group: Group, deadline: float, limit: str) -> str:
        """Fills in the finding, and returns what's left to say."""
        confirming: list[Outcome] = []  # the latest to show it
        passes: list[float] = []
        more = f"raise `{limit}`"

        def execute(schedule: Schedule, errand: Errand) -> Attempt:
            outcome = self._run(schedule, errand, group)
            if not self.knowledge.runtime and outcome.finding is None and outcome.ran:
                passes.append(outcome.seconds)  # the first trial hung, so these are all there are
                self._shorten_limit(group, max(passes))
            if errand.purpose is Purpose.CONFIRM and (finding := outcome.finding) is not None:
                group.symptoms.append(finding.id)
                confirming[:] = [outcome] if finding.id == group.finding.id else confirming
            return outcome.attempt()

        experiments = Experiments(
            execute,
            group.finding.id,
            lambda: deadline - self._now(),
            group.natural / max(2, self.tally.natural),
            group.timer,
            self.knowledge.surveys,
        )
        try:
            if self._needs_earlier_runs(group, experiments):
                group.needs_no_order = True
                return _blame_earlier_runs(group, group.earlier_runs or 0)
            unavoidable = self._whatever_runs_first(group, experiments)
        except OutOfTime:
            return self._if_always(group) or f"no time was left to search for its cause: {more}"
        if unavoidable is None:
            try:
                result = explain(experiments, self._samples(group, experiments))
            except _Settled:
                return group.settled
        elif (result := explain_by_contrast(experiments, unavoidable)) is None:
            group.needs_no_order = True
            with contextlib.suppress(OutOfTime):
                self._settle(group, experiments)
            return group.settled or self._without_pauses(group)
        if result is None or not result.runs:
            if not self.runner.is_concurrent:
                return "it fails without pauses, and no second actor was seen to race with"
            advice = f", in the time that it had: {more}" if experiments.has_run_out else ""
            return f"{_NO_ORDER}{advice}"
        if not result.makes_a_difference:
            again = f"failed again in {result.failures} of {words.count(result.runs, 'run')}"
            if result.control_failures:
                group.needs_no_order = True
                return f"{_NO_ORDER}: it fails about as often without pauses"
            if result.failures == result.runs:
                return f"its schedule {again}, and no time was left to confirm that: {more}"
            return f"{_NO_ORDER}: the best schedule {again}"
        surveys = [*self.knowledge.surveys, *filter(None, [experiments.passing_trace])]
        self._conclude(group, result, confirming[0], surveys)
        group.has_margin = True
        deadline = max(deadline, self._now() + _TIMER_SECONDS)
        self.margins.name_timer(group, result.attempt, deadline, experiments.least_lateness)
        if group.finding.timer is None and result.is_reliable:
            self.margins.note_order(result.attempt)
        remarks = [
            wording.describe_settings(result.schedule),
            *causes.cures(result.schedule.conditions),
        ]
        if result.passes_otherwise:
            remarks.append(f"without this order it passed {PASSING_RUNS} runs of {PASSING_RUNS}")
        if not result.is_reliable:
            remarks.append("no order was found that fails reliably; this one came nearest")
        return "; ".join(filter(None, remarks))

    def _samples(self, group: Group, experiments: Experiments) -> Iterator[Attempt]:
        """Failing runs to start from, the cheapest first."""
        yield from group.samples
        yield from self._watch(group, experiments)
        comes_unpaused = group.natural or any(not one.trace.waits for one in group.samples)
        if comes_unpaused and self._settle(group, experiments):
            raise _Settled
        yield from self._provoke(experiments)
        yield from self._draw_again(group, experiments)

    def _settle(self, group: Group, experiments: Experiments) -> bool:
        """Fill in the finding if it's a race with something that can't be paused."""
        trace = experiments.latest_trace or next(iter(self.knowledge.surveys), None)
        found = settling.find(experiments, trace) if trace else None
        if found is not None:
            group.needs_no_order = True
            group.finding = wording.with_settling(
                group.finding, found, self.runner.executor.locator
            )
            group.settled = (
                f"it needs no pause. It failed {found.failures} of {found.runs} runs with the "
                f"delay before that line, and none of {found.runs} with it after"
            )
        return found is not None

    def _is_unbroken(self, group: Group) -> bool:
        return not group.uncounted and group.count == self.tally.trials - group.first + 1

    def _whatever_runs_first(self, group: Group, experiments: Experiments) -> Attempt | None:
        """A failing run, if it fails with no pause every time, also when threads take turns."""
        if not self._is_unbroken(group) and group.natural < _ALWAYS * max(2, self.tally.natural):
            return None
        experiments.begin("control", Purpose.CONTROL)
        plain = NATURAL if group.natural or not group.came_on_clock else Schedule(records="nothing")
        schedules = [plain] * (1 if group.natural >= _PLAIN_RUNS else _PLAIN_RUNS)
        schedules += [] if plain is NATURAL else [NATURAL]
        if self.runner.is_concurrent:
            schedules += [Schedule(scatter=Scatter(1.0), patience=0.004), IN_TURNS]
        for schedule in schedules:
            if not experiments.shows(attempt := experiments.run(schedule)):
                return None
        return attempt

    def _if_always(self, group: Group) -> str:
        if not (group.natural and group.count == self.tally.trials):
            return ""
        if group.count > 1 or group.needs_no_order:
            return "it fails the same way every time, without pauses too, so this is no flake"
        return "it failed in its only trial, without pauses: run it again to see it"

    def _watch(self, group: Group, experiments: Experiments) -> Iterator[Attempt]:
        """Get a trace of a failure that comes by itself, by recording as little as will do."""
        rate = group.natural / max(1, self.tally.natural)
        deadline = self._now() + _WATCHING_SHARE * experiments.seconds_left()
        is_worth_it = rate and self.runner.is_concurrent
        for _ in range(
            min(_SEARCH_RUNS, math.ceil(_WATCHED_FAILURES / rate)) if is_worth_it else 0
        ):
            experiments.begin("watch", reserve=_PLAIN_RUNS)
            if self._now() > deadline:
                return
            if experiments.shows(attempt := experiments.run(Schedule(records="own"))):
                yield attempt
                return

    def _without_pauses(self, group: Group) -> str:
        """What to say of a failure that no order prevents."""
        is_unbroken = (
            self._is_unbroken(group) and group.finding.id not in self.counting.passed_since
        )
        if group.first == 1 or not is_unbroken or self.runner.executor.has_copies:
            return (
                self._if_always(group) or "it fails as often without pauses: run it again to see it"
            )
        return _blame_earlier_runs(group, group.first - 1)

    def _needs_earlier_runs(self, group: Group, experiments: Experiments) -> bool:
        """Whether it comes in a copy that has run the test before, and never in a new one."""
        earlier = group.earlier_runs or 0
        seconds = _REPEATS * (earlier + 2) * self.knowledge.runtime
        is_affordable = earlier == 1 or seconds < _WATCHING_SHARE * experiments.seconds_left()
        if not (earlier and self.runner.executor.has_copies and is_affordable):
            return False
        experiments.begin("earlier_runs", Purpose.CHECK)
        return all(
            experiments.shows(experiments.run(replace(NATURAL, earlier_runs=earlier)))
            and not experiments.shows(experiments.run(NATURAL))
            for _ in range(_REPEATS)
        )

    def _provoke(self, experiments: Experiments) -> Iterator[Attempt]:
        """More failures to start from, if those of the trials were natural or needed luck."""
        for _ in range(_SEARCH_RUNS):
            experiments.begin("search", reserve=_PLAIN_RUNS)
            attempt = experiments.run(self.portfolio.propose(self.rng)[0])
            self.portfolio.observe(attempt)
            if not self.runner.is_concurrent:
                return
            if experiments.shows(attempt):
                yield attempt

    def _draw_again(self, group: Group, experiments: Experiments) -> Iterator[Attempt]:
        has_seed = any("random_seed" in sample.seeds for sample in group.samples)
        deadline = self._now() + _DRAW_SECONDS
        for _ in range(0 if has_seed else _DRAW_RUNS):
            experiments.begin("draw_again", reserve=_PLAIN_RUNS)
            if self._now() + experiments.run_seconds > deadline:
                return
            if experiments.shows(attempt := experiments.run(NATURAL)):
                yield attempt
                return

    def _token(self, group: Group, schedule: Schedule) -> Token:
        limit = self.runner.executor.limit
        seconds = self.settings.timeout or (limit.learned if limit.has_learned else None)
        timeout = float(f"{seconds:.2g}") if group.hung and seconds else None
        # A replay's first run is natural, and if that crashed it would take pytest with it.
        may_crash = group.finding.kind == "crash" and self.runner.executor.has_copies
        isolate = self.settings.isolate is True or may_crash
        return Token(self.test, schedule, timeout, isolate, group.is_timing)

    def _conclude(
        self, group: Group, result: Confirmation, outcome: Outcome, surveys: Sequence[Trace]
    ) -> None:
        token = self._token(group, result.schedule)
        text, pinned = token.encode(), ""
        if token.pauses and result.schedule.scatter is None and not result.schedule.conditions:
            pinned = f"pauses={list(token.pauses)!r}"
            if token.timeout:
                pinned += f", timeout={token.timeout:g}"
            if token.is_timing:
                pinned += ', timing="fail"'
        control = Counts(result.control_runs, result.control_failures)
        command = shlex.join(self.command(text))
        # A known hang is cut short, so only the sample's timeline is as long as its message says.
        drawn = group.finding if group.hung else outcome.finding or group.finding
        finding = replace(
            group.finding,
            replay=Replay(text, result.runs, result.failures, control, command, pinned),
            timeline=drawn.timeline or group.finding.timeline,
        )
        locator = self.runner.executor.locator
        group.finding = wording.with_cause(finding, result, outcome.cause, locator, surveys)
        if not result.control_failures:
            self._join_twins(group)

    def _join_twins(self, group: Group) -> None:
        """One bug may fail in two ways, or in either of two actors."""

        def lines(finding: Finding) -> set[tuple[str, int]]:
            return {(step.file, step.line) for step in finding.order}

        for other in self.tally.groups.values():
            if other is group or other.same_as or other.is_timing or other.finding.is_target:
                continue
            if lines(group.finding) and lines(group.finding) == lines(other.finding):
                group.same_as = other.finding.id
            elif not (other.is_explained or other.natural) and other.finding.id in group.symptoms:
                other.same_as = group.finding.id


def _blame_earlier_runs(group: Group, count: int) -> str:
    group.finding = replace(
        group.finding,
        cause=wording.earlier_trial(count),
        conditions=(Condition("earlier_trial", count),),
    )
    return "undo what it leaves behind, or run each trial in a copy: isolate=True, --race-isolate"
