"""Measures how late one actor can be before a test fails. None of these runs enters a rate."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.diagnose.stacks import Locator
from pytest_raceprobe.engine import wording
from pytest_raceprobe.engine.counting import Counting
from pytest_raceprobe.engine.tally import Group
from pytest_raceprobe.explain import lateness
from pytest_raceprobe.explain.experiments import OutOfTime
from pytest_raceprobe.model.attempt import Attempt, Errand, Purpose
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.trace import Trace
from pytest_raceprobe.report.model import Margin
from pytest_raceprobe.search import timers
from pytest_raceprobe.search.timers import Chance

# Lateness is tried up to the first where no deadline tells how much is needed, else to the second.
_BLIND_SECONDS, _LONGEST_SECONDS = 30.0, 130.0
_PAST_DEADLINE = 1.2
_MOST_PLACES, _PLACES_PER_ACTOR = 8, 3
_TIGHTER = 0.8  # another place is worth a search only if it fails at this share of the best
_SLOW_RUN_SECONDS = 1.0  # past this, what a trace says of a sleep is taken without more runs


class Margins:
    """Searches for the least lateness that fails one test."""

    def __init__(self, counting: Counting) -> None:
        self._counting, self._executor = counting, counting.runner.executor
        self._run_seconds = 0.0
        self._latest = Trace()
        self.least: Margin | None = None
        self.failing_runs: list[Outcome] = []

    @property
    def _locator(self) -> Locator:
        return self._executor.locator

    def _note(self, margin: Margin) -> None:
        if self.least is None or margin.ms < self.least.ms:
            self.least = margin

    def _fails(
        self, schedule_for: Callable[[float], Schedule], finding: str | None, deadline: float
    ) -> Callable[[float], bool]:
        def fails(seconds: float) -> bool:
            began = self._executor.now()
            if began + self._run_seconds > deadline:
                raise OutOfTime
            outcome = self._counting.run(schedule_for(seconds), Errand(Purpose.MARGIN, "margin"))
            self._run_seconds = self._executor.now() - began
            if any(wait.ending == "budget" for wait in outcome.evidence.trace.waits):
                raise OutOfTime  # time couldn't be skipped, so the answer would be slow to come
            self._latest = outcome.evidence.trace
            self.failing_runs += [outcome] if outcome.finding and finding is None else []
            return outcome.finding is not None and finding in (None, outcome.finding.id)

        return fails

    def name_timer(
        self, group: Group, attempt: Attempt, deadline: float, known_least: Mapping[str, float]
    ) -> None:
        """Give a finding the timer that this failing run outlasted, if any, and its margin."""
        if (late := lateness.estimate(attempt, group.timer)) is None:
            return
        is_evident = late.timer.kind == "sleep" and late.wait.kind == "order"
        if late.wait.site in known_least:
            late = replace(late, seconds=known_least[late.wait.site])
        elif not (is_evident and attempt.seconds > _SLOW_RUN_SECONDS):
            self._run_seconds = attempt.seconds
            fails = self._fails(lateness.as_sleep(attempt, late.wait), group.finding.id, deadline)
            most = _PAST_DEADLINE * max(late.seconds, attempt.trace.paused_seconds()) + 0.03
            late = replace(late, seconds=lateness.least(fails, late.seconds, most) or late.seconds)
        # That a wait came before what it waited for says nothing.
        finding = replace(group.finding, resource=None) if group.is_timing else group.finding
        group.finding = wording.with_timer(finding, late, self._locator, is_timing=group.is_timing)
        self._note(
            wording.margin(late.wait.actor, late.wait.site, late.seconds, late.trace, self._locator)
        )

    def note_order(self, attempt: Attempt) -> None:
        """A race that one pause brings on needs as much lateness as that pause lasted."""
        waits = [wait for wait in attempt.trace.waits if wait.kind != "hand over"]
        if len(waits) == 1 and not attempt.schedule.conditions:
            [wait] = waits
            self._note(
                wording.margin(wait.actor, wait.site, wait.seconds, attempt.trace, self._locator)
            )

    def probe(self, survey: Trace, deadline: float) -> None:
        """Try lateness beyond `max_pause`, at the places that the survey's timers count on."""
        for chance in _spread(timers.chances(survey)):
            guess = chance.seconds or _BLIND_SECONDS
            most = _PAST_DEADLINE * guess + 0.03 if chance.seconds else guess
            if self.least is not None:
                most = min(most, _TIGHTER * self.least.ms / 1000)
            if chance.seconds and most < chance.seconds:
                continue
            fails = self._fails(partial(_alone, chance), None, deadline)
            try:
                if not fails(most):
                    continue
            except OutOfTime:
                return
            guess = chance.seconds or _first_expiry(self._latest) or most / 8
            seconds = lateness.least(fails, guess, most) or most
            event = chance.event
            self._note(wording.margin(event.actor, event.site, seconds, survey, self._locator))


def _first_expiry(trace: Trace) -> float | None:
    """Return how far into a pause the first timer ran out that was no loop's."""
    for wait in trace.waits[:1]:
        expired = timers.expired_during(wait, trace)
        rounds = Counter(one.key for one in expired)
        ends = (one.ended for one in expired if rounds[one.key] < timers.POLLING_ROUNDS)
        return min((ended - wait.began for ended in ends), default=None)
    return None


def _alone(chance: Chance, seconds: float) -> Schedule:
    return Schedule((chance.pause(seconds),))


def _spread(chances: list[Chance]) -> list[Chance]:
    """Take the likeliest, but only a few of one actor's, and those with a near deadline first."""
    chosen: list[Chance] = []
    for chance in chances:
        same = [one for one in chosen if one.event.actor == chance.event.actor]
        is_known = any(
            one.event.place == chance.event.place
            or (one.seconds and chance.seconds and abs(one.seconds / chance.seconds - 1) < 0.2)
            for one in same
        )
        if (
            len(same) < _PLACES_PER_ACTOR
            and not is_known
            and (chance.seconds or 0) < _LONGEST_SECONDS
        ):
            chosen.append(chance)
    return sorted(chosen[:_MOST_PLACES], key=lambda one: one.seconds or _BLIND_SECONDS)
