"""Decides whether an earlier finding is fixed. None of these runs enters a rate.

    the step                                               the verdict, if the failure comes
    ----------------------------------------------------   ---------------------------------
    its replay                                             still_fails
    its pauses, aimed at the lines as they now read        still_fails
    a fresh search: with new seeds, its fault, or pauses   still_fails
    far more lateness, which a longer sleep can't bear     still_fails, unless it's timing

It's `fixed` only after all four, and `unknown` if there were too few runs for them. A timing
finding needs only a wider margin.

The search has to pass so many runs that luck would give them less than 5% of the time, going by
how long the failure took to come before. Fewer do once the old order itself has been seen to pass.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from random import Random
from typing import Any, NoReturn

from pytest_raceprobe.config.settings import Settings
from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.engine import pins
from pytest_raceprobe.engine.findings import as_measured
from pytest_raceprobe.engine.lab import Lab
from pytest_raceprobe.engine.retracing import retrace
from pytest_raceprobe.engine.tally import Group
from pytest_raceprobe.engine.triage import Triage
from pytest_raceprobe.experiment import shrink
from pytest_raceprobe.experiment.budget import OutOfTime
from pytest_raceprobe.experiment.compare import (
    ALPHA_OF_ABSENCE,
    Answer,
    Arm,
    compare,
    passes_to_beat,
    runs_to_rule_out,
    weigh,
)
from pytest_raceprobe.explain import lateness, seeds
from pytest_raceprobe.explain.confirm import LEAST_RUNS, MOST_RUNS
from pytest_raceprobe.model import sites
from pytest_raceprobe.model.attempt import Purpose, RunLabel
from pytest_raceprobe.model.schedule import NATURAL, Schedule
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.model.trace import Trace
from pytest_raceprobe.report import pairing, words
from pytest_raceprobe.report.model import Counts, Entry, Finding, Recheck, Verdict
from pytest_raceprobe.report.verdict import is_tolerated
from pytest_raceprobe.search.knowledge import Knowledge
from pytest_raceprobe.search.portfolio import Portfolio
from pytest_raceprobe.system import source

# Where the old order was tried and passed, the search has only to look beside it. A window that has
# moved there is taken to show in a third of its runs.
_RUNS_NEARBY = runs_to_rule_out(1 / 3, ALPHA_OF_ABSENCE)
# It may make this many runs for each of the test's trials, and take this share of its time.
RUNS_PER_TRIAL, _TIME_SHARE, _LEAST_SECONDS = 2, 0.5, 5.0
_PATIENT_SECONDS = 10.0  # quick runs go on for so long, however few the trials
# These rule out a failure that a quarter of all hash seeds have.
_INTERPRETERS = runs_to_rule_out(1 / 4, ALPHA_OF_ABSENCE)
_UNSEEN_RUNTIMES, _LEAST_UNSEEN_SECONDS = 2, 0.5
_FAR_SECONDS, _LONGEST_REAL_SECONDS = 130.0, 30.0
# A margin is measured to about a tenth, so it has widened once it bears this much lateness.
_WIDER, _WIDER_SECONDS = 1.3, 0.01
_FAULTS = {"port_taken": "ports", "killed": "kill", "wall_clock": "clock", "short_read": "reads"}
_REPLAY = RunLabel(Purpose.RECHECK, "recheck")


class _Decided(Exception):
    """The verdict is in."""


def recheck(
    finding: Finding, lab: Lab, triage: Triage, settings: Settings, rng: Random
) -> Recheck | None:
    """Return None if the test didn't run. Raises UsageError for a replay that may not be run."""
    assert finding.replay is not None
    token = Token.decode(finding.replay.token)
    pins.refuse_if_unwelcome(token, finding, lab.share.seconds_left, settings.faults)
    limit = lab.executor.limit
    fixed, limit.fixed = limit.fixed, limit.fixed or token.timeout
    try:
        return _Rechecking(finding, token, lab, triage, settings, rng).run()
    finally:
        limit.fixed = fixed


def under_other_hash_seeds(
    replayed: Recheck, runs: Iterator[tuple[int, Entry]], trials: int | None
) -> Recheck:
    """Judge a finding whose replay passes, but needs the test's own process to have a hash seed.

    Each of `runs` is one trial in a new interpreter, with the seed that it had.
    """
    if RUNS_PER_TRIAL * (trials or _INTERPRETERS) < _INTERPRETERS:
        more = f"--race-trials={math.ceil(_INTERPRETERS / RUNS_PER_TRIAL)} or more"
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
        self,
        finding: Finding,
        token: Token,
        lab: Lab,
        triage: Triage,
        settings: Settings,
        rng: Random,
    ) -> None:
        assert finding.replay is not None
        self._finding, self._replay, self._token = finding, finding.replay, token
        self._lab, self._triage, self._settings, self._rng = lab, triage, settings, rng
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
        self._was_order_tried = False
        self._budget = lab.share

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
        if self._lab.has_refused and self._result.verdict != "still_fails":
            self._note(verdict="unknown", reason="the time ran out: give it more")
        return self._result

    def _note(self, **facts: Any) -> None:
        self._result = replace(self._result, **facts)

    def _decide(self, verdict: Verdict, reason: str) -> NoReturn:
        self._note(verdict=verdict, reason=reason)
        raise _Decided

    def _judged(self, outcome: Outcome) -> Outcome:
        """Return a run as it counts: as a pass, if its failure is our doing."""
        judged = self._triage.judge(outcome)
        if judged is None or judged.finding is None:
            return outcome.as_passed()
        group = Group(judged.finding, first=0)
        group.add_sample(judged)
        if not self._triage.comes_of_shortcuts(group):
            return judged
        self._triage.do_without(group)
        return judged.as_passed()

    def _fails(self, outcome: Outcome) -> bool:
        return outcome.finding is not None and (self._token.is_timing or not outcome.is_timing)

    def _run_replay(self) -> bool:
        """Run it until more runs would tell nothing. Returns whether the test ran."""
        record, failed = pins.PinRecord(self._token.pauses), list[Outcome]()
        patience, runs = self._lab.share.part(most=_PATIENT_SECONDS), 0
        while runs < MOST_RUNS and (not runs or self._lab.share.allows()):
            outcome = self._judged(self._lab.run(self._token.schedule, _REPLAY))
            if not outcome.ran and not runs:
                return False
            runs += 1
            record.add(outcome)
            failed += [outcome] * self._fails(outcome)
            is_steady = runs >= LEAST_RUNS and len(failed) in (0, runs)
            is_pointless = not patience.allows() or (not failed and record.unreached())
            has_enough = sum(map(self._is_it, failed)) >= (self._settings.stop_after or math.inf)
            if has_enough or (is_steady and is_pointless):
                break
        is_itself = any(map(self._is_it, failed))
        is_telling = is_itself or self._fails_in_another_way(Counts(runs, len(failed)))
        failures = [one.finding for one in failed if one.finding and is_telling]
        self._note(
            trials=runs,
            failures=len(failures),
            reached=not record.unreached(),
            expected=all(failure.expected for failure in failures),
        )
        if failures and not is_itself:
            self._note(shows_as=failures[0].summary)
            self._decide("still_fails", f"it now shows as {failures[0].summary}")
        elif failures:
            self._decide("still_fails", "")
        if self._result.reached:
            self._held = outcome
            before = Counts(self._replay.trials, self._replay.failures)
            self._was_order_tried = weigh(before, Counts(runs), ALPHA_OF_ABSENCE) is Answer.MORE
        return True

    def _fails_in_another_way(self, runs: Counts) -> bool:
        """A test's other flake may strike the replay's runs, as it may any trial. So the replay has
        to fail in all of them, or more often than the test does left alone."""
        if runs.failures in (0, runs.trials):
            return runs.failures > 0
        control, label = self._token.schedule.control(), RunLabel(Purpose.CONTROL, "recheck")
        left_alone = Arm(lambda: self._lab.run(control, label).finding)
        replay = Arm(None, runs.trials, runs.failures)
        answer = compare(
            replay, left_alone, self._lab.share, unless=lambda: left_alone.trials > runs.trials
        )
        return answer is Answer.MORE

    def _is_it(self, outcome: Outcome) -> bool:
        """Whether a run had the earlier failure, at its statement or at the one in its place."""
        earlier, now = self._finding, outcome.finding
        if now is None or now.id == earlier.id or pairing.is_same(earlier, now):
            return now is not None
        locator = self._lab.executor.locator
        frame = outcome.cause and locator.blame(outcome.cause.frames)
        lines = map(str.strip, source.source_lines(frame[0]) if frame else ())
        is_elsewhere = earlier.symptom is not None and earlier.symptom.statement in lines
        return pairing.is_alike(earlier, now) and not is_elsewhere

    @property
    def _most_runs(self) -> float:
        return RUNS_PER_TRIAL * (self._settings.trials or math.inf)

    def _begin_search(self) -> None:
        if self._most_runs < _RUNS_NEARBY:
            self._fall_short(_RUNS_NEARBY)
        self._budget = self._lab.share.part(_TIME_SHARE, least=_LEAST_SECONDS)

    def _fall_short(self, needed: int) -> NoReturn:
        more = f"--race-trials={-(-needed // RUNS_PER_TRIAL)} or more"
        more = more if needed > self._most_runs else "more time"
        made = f"{self._result.searched} of the {needed} passing runs that it needs"
        self._decide("unknown", f"the search for it had {made}: give it {more}")

    def _try(self, schedule: Schedule, how: str) -> Outcome:
        """Make one run of the search. If it has the failure, that decides."""
        outcome = self._lab.run(schedule, RunLabel(Purpose.SIMPLIFY, "recheck"))
        outcome = self._judged(outcome) if self._is_it(outcome) else outcome
        if self._is_it(outcome) and not outcome.is_timing:
            self._keep(outcome.attempt().seeded_schedule, outcome)
            self._decide("still_fails", f"it came again {how}")
        has_passed = outcome.ran and (outcome.finding is None or outcome.is_timing)
        # Such a run may have let a pause end too soon, so it shows nothing by itself.
        if has_passed and (self._was_order_tried or not _has_unseen_waits(outcome)):
            self._note(searched=self._result.searched + 1)
        return outcome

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
        needed = passes_to_beat(_earlier_rate(self._finding))
        draws = (self._try(fresh, "with another seed") for _ in itertools.count())
        self._pass(draws, lambda: needed)

    def _pass(self, runs: Iterator[object], needed: Callable[[], int]) -> None:
        """Go on until so many more of these runs have passed, or else say `unknown`."""
        start, patience = self._result.searched, self._budget.part(most=_PATIENT_SECONDS)
        for made, _ in enumerate(runs, 1):
            if self._result.searched >= start + needed():
                return
            is_over = made >= self._most_runs and not patience.allows()
            if is_over or made >= 2 * needed() or not self._budget.allows():
                self._fall_short(needed())

    def _search(self) -> None:
        if self._result.searched and not (self._token.pauses or self._faults):
            return  # it was a matter of seeds alone
        self._outlast_unseen_waits()
        self._pass(self._searching_runs(), self._needed)

    def _outlast_unseen_waits(self) -> None:
        """Where the system hides a thread's waits, the old pause may have ended while that thread
        could still go on. So hold its line for longer than the whole test takes."""
        held = self._held
        if held is None or not _has_unseen_waits(held):
            return
        seconds = max(_LEAST_UNSEEN_SECONDS, _UNSEEN_RUNTIMES * held.seconds)
        for wait in [one for one in held.evidence.trace.waits if one.ending == "unseen"][:1]:
            schedule = replace(lateness.as_sleep(held.attempt(), wait)(seconds), real_time=True)
            outcome = self._try(schedule, "with a longer pause")
            self._was_order_tried &= all(
                one.ending != "budget" for one in outcome.evidence.trace.waits
            )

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
                    # Several pauses may each have moved to a like line, and make another order.
                    is_the_old_order = len(schedule.pauses) == 1 and not _has_unseen_waits(outcome)
                    self._was_order_tried = is_the_old_order and self._finding.confirmed is not None
                yield
        while True:
            schedule = self._portfolio.propose(self._rng)[0]
            self._portfolio.observe(self._try(schedule, "in a fresh search").attempt())
            yield

    def _needed(self) -> int:
        """Return how many runs of the search must pass, by what has been seen so far."""
        knowledge = self._knowledge
        # Its cause was one pair of accesses that can be seen, and no such pair is left untried.
        is_exhausted = (
            bool(self._finding.resource and knowledge.surveys) and len(self._token.pauses) == 1
        )
        is_exhausted &= knowledge.pairs <= knowledge.both_ways | knowledge.ordered
        if self._was_order_tried or is_exhausted or self._faults or self._lab.is_alone:
            return _RUNS_NEARBY
        return max(_RUNS_NEARBY, passes_to_beat(Counts(max(1, self._finding.first_trial), 1)))

    def _late_by(self, seconds: float, purpose: Purpose = Purpose.MARGIN) -> Outcome:
        """Run with the held actor that late. Raises OutOfTime if it couldn't be."""
        assert self._held is not None
        waits = [one for one in self._held.evidence.trace.waits if one.kind != "hand over"]
        wait = max(waits, key=lambda one: one.seconds, default=None)
        if wait is None or wait.kind in ("cuda", "collective"):
            raise OutOfTime
        schedule = lateness.as_sleep(self._held.attempt(), wait)(seconds)
        outcome = self._lab.run(schedule, RunLabel(purpose, "recheck"))
        if any(one.ending == "budget" for one in outcome.evidence.trace.waits):
            raise OutOfTime
        return outcome

    def _measure(self, guess: float, most: float) -> float:
        """Note and return the least lateness that fails, which is at most `most`."""
        least = shrink.least(lambda seconds: self._is_it(self._late_by(seconds)), guess, most)
        self._note(margin_ms=as_measured(1000 * (least or most)))
        return least or most

    def _measure_far(self) -> float | None:
        """The same, if any lateness fails at all. It needs a clock that can skip time."""
        if any(pause.is_native for pause in self._token.pauses):
            return None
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
            late = self._late_by(_WIDER * least + _WIDER_SECONDS)
            if (judged := self._triage.judge(late)) is not None and judged.is_timing:
                return
            if least <= _LONGEST_REAL_SECONDS and self._is_it(late):
                schedule = late.attempt().seeded_schedule
                if self._is_it(outcome := self._judged(self._lab.run(schedule, _REPLAY))):
                    self._keep(schedule, outcome)
                    self._decide(
                        "still_fails",
                        "it came again with more lateness, so the window has only moved",
                    )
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
        label = RunLabel(Purpose.MARGIN, "recheck")
        outcome = self._lab.run(self._token.schedule, label)
        self._note(reached=_reaches_all(outcome))
        if outcome.ran and not self._result.reached:
            survey = self._lab.run(Schedule(records="all"), label).evidence.trace
            for schedule, is_close in retrace(self._token.schedule, survey)[:1]:
                outcome = self._lab.run(schedule, label) if is_close else outcome
        self._held = outcome if outcome.ran and _reaches_all(outcome) else None


def _places(schedule: Schedule) -> list[tuple[str, str]]:
    return [(pause.actor, pause.at) for pause in schedule.pauses]


def _has_unseen_waits(outcome: Outcome) -> bool:
    return any(wait.ending == "unseen" for wait in outcome.evidence.trace.waits)


def _reaches_all(outcome: Outcome) -> bool:
    return len(outcome.evidence.trace.reached()) == len(outcome.schedule.pauses)


def _longest_expired(trace: Trace) -> float:
    return max((timer.seconds for timer in trace.timers if timer.has_expired), default=0.0)


def _lines_near(finding: Finding, survey: Trace) -> set[tuple[str, int]]:
    """List today's lines of the functions in a finding's cause, where a fix is likeliest to be."""
    functions = {step.function for step in finding.order}
    functions |= {sites.split(pause.at)[1] for pause in finding.pauses}
    return {(one.file, one.line) for one in survey.points.values() if one.function in functions}
