"""Decides whether an earlier finding is fixed. None of these runs enters a rate.

    the step                                               the verdict, if the failure comes
    ----------------------------------------------------   ---------------------------------
    its replay                                             still_fails
    its pauses, aimed at the lines as they now read        still_fails
    a fresh search: with new seeds, its fault, or pauses   still_fails
    far more lateness, which a longer sleep can't bear     still_fails, unless it's timing

It's `fixed` only after all four, and `unknown` if there were too few runs for them. A timing
finding needs only a wider margin.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import Any, NoReturn

from pytest_raceprobe.config.settings import Settings
from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.engine import pins
from pytest_raceprobe.engine.counting import Counting
from pytest_raceprobe.engine.rechecking.retracing import retrace
from pytest_raceprobe.explain import lateness, seeds
from pytest_raceprobe.explain.experiments import OutOfTime
from pytest_raceprobe.model import sites
from pytest_raceprobe.model.attempt import Errand, Purpose
from pytest_raceprobe.model.schedule import NATURAL, Schedule
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.model.trace import Trace
from pytest_raceprobe.report import fixes, pairing, words
from pytest_raceprobe.report.model import Counts, Entry, Finding, Recheck, Verdict
from pytest_raceprobe.report.verdict import is_tolerated
from pytest_raceprobe.search.knowledge import Knowledge
from pytest_raceprobe.search.portfolio import Portfolio
from pytest_raceprobe.system import source

# The search needs this many passes where the old order was tried and passed.
LEAST_RUNS = 8
# Where it wasn't: a few times as many as each failure took in the earlier run, within these.
_TIMES_EARLIER, _LEAST_BLIND_RUNS, _MOST_BLIND_RUNS = 3, 24, 100
# It may make this many runs for each of the test's trials, and take this share of its time.
RUNS_PER_TRIAL, _TIME_SHARE, _LEAST_SECONDS = 2, 0.5, 5.0
_DRAW_SECONDS = 10.0  # fresh seeds are tried for so long, however few the trials
_INTERPRETERS = 12  # these miss a failure that a quarter of all hash seeds have once in 32
_TRIES_TO_CONFIRM = 3
_FAR_SECONDS, _LONGEST_REAL_SECONDS = 130.0, 30.0
# A margin is measured to about a tenth, so it has widened once it bears this much lateness.
_WIDER, _WIDER_SECONDS = 1.3, 0.01
_FAULTS = {"port_taken": "ports", "killed": "kill", "wall_clock": "clock", "short_read": "reads"}


class _Decided(Exception):
    """The verdict is in."""


def recheck(
    finding: Finding, counting: Counting, settings: Settings, rng: Random
) -> Recheck | None:
    """Return None if the test didn't run. Raises UsageError for a replay that may not be run."""
    assert finding.replay is not None
    token = Token.decode(finding.replay.token)
    pins.refuse_if_unwelcome(token, finding, counting.runner.seconds_left(), settings.faults)
    limit = counting.runner.executor.limit
    fixed, limit.fixed = limit.fixed, limit.fixed or token.timeout
    try:
        return _Rechecking(finding, token, counting, settings, rng).run()
    finally:
        limit.fixed = fixed


def under_other_hash_seeds(
    replayed: Recheck, runs: Iterator[tuple[int, Entry]], trials: int | None
) -> Recheck:
    """Judge a finding whose replay passes, but needs the test's own process to have a hash seed.

    Each of `runs` is one trial in a new interpreter, with the seed that it had.
    """
    if RUNS_PER_TRIAL * (trials or _INTERPRETERS) < _INTERPRETERS:
        more = f"--race-trials={_INTERPRETERS // RUNS_PER_TRIAL} or more"
        return replace(replayed, reason=f"no other hash seed was tried: give it {more}")
    for passes, (seed, entry) in enumerate(itertools.islice(runs, _INTERPRETERS)):
        replayed = replace(replayed, searched=passes)
        if any(pairing.is_alike(replayed, finding) for finding in entry.findings):
            schedule = Schedule(records="nothing", conditions={"hash_seed": {"main": seed}})
            token = replace(Token.decode(replayed.token), schedule=schedule).encode()
            reason = "it came again with another seed"
            return replace(replayed, verdict="still_fails", reason=reason, found=token)
        if entry.failures or not entry.trials:
            return replace(replayed, reason=f"the test doesn't pass with the hash seed {seed}")
    reason = f"it didn't come with {_INTERPRETERS} other hash seeds"
    return replace(replayed, verdict="fixed", reason=reason, searched=_INTERPRETERS)


def _earlier_rate(finding: Finding) -> Counts:
    """Count how often a finding came under fresh seeds, in trials and in its replay's controls."""
    control = finding.replay.control if finding.replay else Counts()
    return Counts(finding.out_of + control.trials, max(1, finding.count + control.failures))


class _Rechecking:
    """The runs for one earlier finding."""

    def __init__(
        self, finding: Finding, token: Token, counting: Counting, settings: Settings, rng: Random
    ) -> None:
        assert finding.replay is not None
        self._finding, self._replay, self._token = finding, finding.replay, token
        self._counting, self._settings, self._rng = counting, settings, rng
        self._now = counting.runner.executor.now
        self._faults = [_FAULTS[kind] for kind in token.schedule.conditions if kind in _FAULTS]
        self._knowledge = Knowledge(settings.max_pause)
        self._portfolio = Portfolio(
            self._knowledge, self._faults or settings.strategy, self._faults
        )
        self._result = Recheck(
            finding.summary,
            finding.replay.token,
            0,
            0,
            symptom=finding.symptom,
            margin_before_ms=finding.shortest_ms if finding.timer else None,
        )
        self._held: Outcome | None = None  # a run that held the old line, or the one in its place
        self._deadline = 0.0

    def run(self) -> Recheck | None:
        with contextlib.suppress(_Decided, OutOfTime):
            if self._finding.kind == "timing":
                self._judge_margin()
            elif self._run_replay():
                self._begin_search()
                self._draw_fresh_seeds()
                self._search()
                self._try_far_later()
                searched = words.count(self._result.searched, "run")
                self._decide("fixed", f"it didn't come in {searched} of a fresh search")
            return None
        if self._counting.runner.has_refused and self._result.verdict != "still_fails":
            self._note(verdict="unknown", reason="the time ran out: give it more")
        return self._result

    def _note(self, **facts: Any) -> None:
        self._result = replace(self._result, **facts)

    def _decide(self, verdict: Verdict, reason: str) -> NoReturn:
        self._note(verdict=verdict, reason=reason)
        raise _Decided

    def _run_replay(self) -> bool:
        """Return whether the test ran."""
        if (runs := pins.replay(self._token, self._counting, self._has_failed_enough)) is None:
            return False
        is_itself = any(map(self._is_it, runs.failed))
        # A test's other flake may strike a few of these runs, as it may any trial.
        is_telling = is_itself or 2 * len(runs.failed) >= runs.total
        failures = [one.finding for one in runs.failed if one.finding and is_telling]
        self._note(
            trials=runs.total,
            failures=len(failures),
            reached=runs.is_reached,
            expected=all(failure.expected for failure in failures),
        )
        if failures and not is_itself:
            self._note(shows_as=failures[0].summary)
            self._decide("still_fails", f"it now shows as {failures[0].summary}")
        elif failures:
            self._decide("still_fails", "")
        self._held = runs.last if runs.is_reached else None
        return True

    def _has_failed_enough(self, failed: list[Outcome]) -> bool:
        return sum(map(self._is_it, failed)) >= (self._settings.stop_after or math.inf)

    def _is_it(self, outcome: Outcome) -> bool:
        """Whether a run had the earlier failure, at its statement or at the one in its place."""
        earlier, now = self._finding, outcome.finding
        if now is None or now.id == earlier.id or pairing.is_same(earlier, now):
            return now is not None
        locator = self._counting.runner.executor.locator
        frame = outcome.cause and locator.blame(outcome.cause.frames)
        lines = map(str.strip, source.source_lines(frame[0]) if frame else ())
        is_elsewhere = earlier.symptom is not None and earlier.symptom.statement in lines
        return pairing.is_alike(earlier, now) and not is_elsewhere

    @property
    def _most_runs(self) -> float:
        return RUNS_PER_TRIAL * (self._settings.trials or math.inf)

    def _begin_search(self) -> None:
        if self._most_runs < LEAST_RUNS:
            self._fall_short(LEAST_RUNS)
        seconds = _TIME_SHARE * self._counting.runner.seconds_left()
        self._deadline = self._now() + max(_LEAST_SECONDS, seconds)

    def _fall_short(self, needed: int) -> NoReturn:
        more = f"--race-trials={-(-needed // RUNS_PER_TRIAL)} or more"
        more = more if needed > self._most_runs else "more time"
        made = f"{self._result.searched} of the {needed} passing runs that it needs"
        self._decide("unknown", f"the search for it had {made}: give it {more}")

    def _try(self, schedule: Schedule, how: str) -> Outcome:
        """Make one run of the search. If it has the failure, that decides."""
        outcome = self._counting.run(schedule, Errand(Purpose.SIMPLIFY, "recheck"))
        if outcome.finding is not None:
            outcome = self._counting.judged(outcome)
        if self._is_it(outcome) and not outcome.is_timing:
            self._confirm(outcome, how)
        if outcome.ran and (outcome.finding is None or outcome.is_timing):
            self._note(searched=self._result.searched + 1)
        return outcome

    def _confirm(self, outcome: Outcome, how: str) -> None:
        """Believe a failure once it has come on the real clock, and without being our doing."""
        schedule = outcome.attempt().seeded_schedule
        for _ in range(_TRIES_TO_CONFIRM if outcome.warm or outcome.on_clock else 0):
            outcome = self._counting.run(schedule, Errand(Purpose.RECHECK, "recheck"))
            if self._is_it(outcome):
                break
        if not self._is_it(outcome):
            self._decide("unknown", f"it came once {how}, but not in a run that confirms it")
        if not (outcome.is_timing or self._counting.is_our_doing(outcome)):
            self._keep(schedule, outcome)
            self._decide("still_fails", f"it came again {how}")

    def _keep(self, schedule: Schedule, failed: Outcome) -> None:
        token = replace(self._token, schedule=schedule).encode()
        self._note(found=token, expected=bool(failed.finding and failed.finding.expected))

    def _draw_fresh_seeds(self) -> None:
        """One more draw before the bad one is enough to make a seed's replay pass."""
        schedule = self._token.schedule
        if not (self._finding.confirmed and seeds.has_seeds(schedule)):
            return
        fresh = seeds.without_seeds(schedule)
        # Warm children have only a few hash seeds among them.
        fresh = replace(fresh, cold="hash_seed" in schedule.conditions)
        fresh = fresh if fresh.pauses or fresh.conditions else NATURAL
        needed = fixes.passes_needed(_earlier_rate(self._finding))
        patience = self._now() + _DRAW_SECONDS
        for runs in itertools.count():
            if self._result.searched >= needed:
                return
            is_over = runs >= self._most_runs and self._now() > patience
            if is_over or runs >= 2 * needed or self._now() > self._deadline:
                self._fall_short(needed)
            self._try(fresh, "with another seed")

    def _search(self) -> None:
        schedule = self._token.schedule
        if self._result.searched and not (schedule.pauses or self._faults):
            return  # it was a matter of seeds alone
        goal = self._result.searched
        for runs, _ in enumerate(self._searching_runs(), 1):
            if self._result.searched >= goal + self._needed():
                return
            is_over = runs >= min(self._most_runs, 2 * self._needed())
            if is_over or self._now() > self._deadline:
                self._fall_short(self._needed())

    def _searching_runs(self) -> Iterator[None]:
        """Make a survey, then the old pauses' nearest likes, and then what the strategies say."""
        survey = self._try(self._portfolio.propose(self._rng)[0], "with no pause")
        self._knowledge.leads |= _lines_near(self._finding, survey.evidence.trace)
        self._portfolio.observe(survey.attempt())
        yield
        for schedule, is_close in retrace(self._token.schedule, survey.evidence.trace):
            if schedule != self._token.schedule:
                is_moved = _places(schedule) != _places(self._token.schedule)
                how = "its pause moved to the code as it is now" if is_moved else "a longer pause"
                outcome = self._try(schedule, f"with {how}")
                if is_close and self._held is None and _reaches_all(outcome):
                    self._held = outcome
                yield
        while True:
            schedule = self._portfolio.propose(self._rng)[0]
            self._portfolio.observe(self._try(schedule, "in a fresh search").attempt())
            yield

    def _needed(self) -> int:
        """Return how many runs of the search must pass, by what has been seen so far."""
        replay, knowledge, runner = self._replay, self._knowledge, self._counting.runner
        luck = fixes.luck(Counts(replay.trials, replay.failures), self._result.trials)
        was_tried = self._held is not None and luck < fixes.LUCK
        is_alone = not (runner.is_concurrent or runner.executor.has_older_actors)
        # Its cause was a pair of accesses that can be seen, and no such pair is left untried.
        is_exhausted = self._finding.resource and knowledge.pairs <= (
            knowledge.both_ways | knowledge.ordered
        )
        if was_tried or self._faults or is_alone or (is_exhausted and knowledge.surveys):
            return LEAST_RUNS
        earlier = _TIMES_EARLIER * self._finding.out_of // max(1, self._finding.count)
        return min(_MOST_BLIND_RUNS, max(_LEAST_BLIND_RUNS, earlier))

    def _late_by(self, seconds: float, purpose: Purpose = Purpose.MARGIN) -> Outcome:
        """Run with the held actor that late. Raises OutOfTime if it couldn't be."""
        assert self._held is not None
        waits = [one for one in self._held.evidence.trace.waits if one.kind != "hand over"]
        wait = max(waits, key=lambda one: one.seconds, default=None)
        if wait is None or wait.kind in ("cuda", "collective"):
            raise OutOfTime
        schedule = lateness.as_sleep(self._held.attempt(), wait)(seconds)
        outcome = self._counting.run(schedule, Errand(purpose, "recheck"))
        if any(one.ending == "budget" for one in outcome.evidence.trace.waits):
            raise OutOfTime
        return outcome

    def _measure(self, guess: float, most: float) -> float:
        """Note and return the least lateness that fails, which is at most `most`."""
        least = lateness.least(lambda seconds: self._is_it(self._late_by(seconds)), guess, most)
        self._note(margin_ms=float(f"{1000 * (least or most):.3g}"))
        return least or most

    def _measure_far(self) -> float | None:
        """The same, if any lateness fails at all. It needs a clock that can skip time."""
        with contextlib.suppress(OutOfTime):
            if self._held is not None and self._is_it(far := self._late_by(_FAR_SECONDS)):
                guess = _longest_expired(far.evidence.trace) or _FAR_SECONDS / 8
                return self._measure(guess, _FAR_SECONDS)
        return None

    def _try_far_later(self) -> None:
        """A sleep orders nothing, however long it is. A wait with a limit does."""
        if (least := self._measure_far()) is None:
            return
        with contextlib.suppress(OutOfTime):
            outcome = self._counting.judged(self._late_by(_WIDER * least + _WIDER_SECONDS))
            if outcome.is_timing:
                return
            if least <= _LONGEST_REAL_SECONDS and self._is_it(outcome):
                self._confirm(outcome, "with more lateness, so the window has only moved")
        self._decide("unknown", "on the trial clock, more lateness still brings it on")

    def _judge_margin(self) -> None:
        """A longer limit is a fair fix for a timing finding."""
        self._begin_search()
        self._hold_its_line()
        before = (self._finding.shortest_ms or 0.0) / 1000
        if self._held is None or not before:
            self._decide("unknown", "the line at which it was late is gone")
        self._note(margin_before_ms=self._finding.shortest_ms)
        wider = _WIDER * before + _WIDER_SECONDS
        try:
            outcome = self._late_by(wider, Purpose.RECHECK)
        except OutOfTime:
            self._decide("unknown", "no run could be made late enough to tell")
        if outcome.finding is None:
            self._measure_far()
            borne = words.milliseconds(1000 * wider)
            self._decide("fixed", f"it now passes with {borne} of lateness")
        least = self._measure(before, wider)
        if not is_tolerated(self._settings.timing, 1000 * least):
            self._keep(outcome.schedule, outcome)
        self._decide("still_fails", "its margin is no wider")

    def _hold_its_line(self) -> None:
        errand = Errand(Purpose.MARGIN, "recheck")
        outcome = self._counting.run(self._token.schedule, errand)
        self._note(reached=_reaches_all(outcome))
        if outcome.ran and not self._result.reached:
            survey = self._counting.run(Schedule(records="all"), errand).evidence.trace
            for schedule, is_close in retrace(self._token.schedule, survey)[:1]:
                outcome = self._counting.run(schedule, errand) if is_close else outcome
        self._held = outcome if outcome.ran and _reaches_all(outcome) else None


def _places(schedule: Schedule) -> list[tuple[str, str]]:
    return [(pause.actor, pause.at) for pause in schedule.pauses]


def _reaches_all(outcome: Outcome) -> bool:
    return len(outcome.evidence.trace.reached()) == len(outcome.schedule.pauses)


def _longest_expired(trace: Trace) -> float:
    return max((timer.seconds for timer in trace.timers if timer.has_expired), default=0.0)


def _lines_near(finding: Finding, survey: Trace) -> set[tuple[str, int]]:
    """List today's lines of the functions in a finding's cause, where a fix is likeliest to be."""
    functions = {step.function for step in finding.order}
    functions |= {sites.split(pause.at)[1] for pause in finding.pauses}
    return {(one.file, one.line) for one in survey.points.values() if one.function in functions}
