"""Measures how late one actor can be before a test fails. None of these runs enters a rate.

That lateness is the test's margin. Beyond `max_pause` it's a figure and no finding, unless it
brings on the target. A figure is given only once a second run has failed with it.
"""

import contextlib
import math
import shlex
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.engine import findings
from pytest_raceprobe.engine.findings import Explained
from pytest_raceprobe.engine.lab import Lab
from pytest_raceprobe.engine.tally import Group
from pytest_raceprobe.experiment import shrink
from pytest_raceprobe.experiment.budget import Budget, OutOfTime
from pytest_raceprobe.experiment.compare import Answer, Arm, compare, look_for
from pytest_raceprobe.explain import lateness
from pytest_raceprobe.explain.confirm import LEAST_RUNS
from pytest_raceprobe.model.attempt import Attempt, Purpose, RunLabel
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.model.trace import Trace
from pytest_raceprobe.report.causes import TooLate
from pytest_raceprobe.report.model import Counts, Finding, Margin, Replay
from pytest_raceprobe.report.text import causes
from pytest_raceprobe.search import orders, timers
from pytest_raceprobe.search.knowledge import Knowledge
from pytest_raceprobe.search.timers import Chance

# Lateness is tried up to the first where no deadline tells how much is needed, else to the second.
_BLIND_SECONDS, _LONGEST_SECONDS = 30.0, 130.0
_HEADROOM, _HEADROOM_SECONDS = 1.2, 0.03  # past a deadline, or past the least that has failed
_MOST_PLACES, _PLACES_PER_ACTOR, _MOST_LIKE_ACTORS = 8, 3, 8
_NEAR_SECONDS = 3.0  # a deadline further off than this is mostly a guard against a hang
_TIGHTER = 0.8  # another place is worth a search only if it fails at this share of the best
_SLOW_RUN_SECONDS = 1.0  # past this, what a trace says of a sleep is taken without more runs
_LONGEST_REAL_SECONDS = 5.0  # a longer lateness is confirmed on the trial clock alone
_TRIES_IN_REAL_TIME = 2
_SEARCHING_SHARE = 0.75  # of the time. The rest is for repeating what was found
_MARGIN = RunLabel(Purpose.MARGIN, "margin")


class Tightest(NamedTuple):
    """The least lateness that failed a test, and a run that failed with about that much."""

    chance: Chance
    seconds: float
    run: Outcome

    @property
    def schedule(self) -> Schedule:
        """With which it fails safely."""
        return _alone(self.chance, _HEADROOM * self.seconds + shrink.FINEST_SECONDS)


def _is_target(run: Outcome) -> bool:
    return run.finding is not None and run.finding.is_target


class Margins:
    """Searches for the least lateness that fails one test."""

    def __init__(self, lab: Lab) -> None:
        self._lab, self._locator = lab, lab.executor.locator
        self._run_seconds = 0.0
        self._latest: Outcome | None = None  # of the runs that failed
        self.of_passing_test: Margin | None = None

    def _fails(
        self, schedule: Schedule, counts: Callable[[Outcome], object], budget: Budget
    ) -> bool:
        budget.require(self._run_seconds)
        began = budget.now()
        outcome = self._lab.run(schedule, _MARGIN)
        self._run_seconds = budget.now() - began
        if any(wait.ending == "budget" for wait in outcome.evidence.trace.waits):
            raise OutOfTime  # time couldn't be skipped, so the answer would be slow to come
        self._latest = outcome if counts(outcome) else self._latest
        return self._latest is outcome

    def name_timer(
        self, group: Group, attempt: Attempt, budget: Budget, known_least: Mapping[str, float]
    ) -> None:
        """Give a finding the timer that this failing run outlasted, if any, and its margin."""
        if (late := lateness.estimate(attempt, group.timer)) is None:
            return
        is_evident = late.timer.kind == "sleep" and late.wait.kind == "order"
        sleeping, self._run_seconds = lateness.as_sleep(attempt, late.wait), attempt.seconds

        def fails(seconds: float) -> bool:
            return self._fails(
                sleeping(seconds), lambda run: run.failure == group.finding.id, budget
            )

        least = known_least.get(late.wait.site)
        if least is None and not (is_evident and attempt.seconds > _SLOW_RUN_SECONDS):
            most = _HEADROOM * max(late.seconds, attempt.trace.paused_seconds()) + _HEADROOM_SECONDS
            least = shrink.least(fails, late.seconds, most)
        # What the trace says of the timer stands, unless a second run bears the search out.
        if least is not None and not _agree(least, late.seconds):
            with contextlib.suppress(OutOfTime):
                if fails(_HEADROOM * least + shrink.FINEST_SECONDS):
                    late = replace(late, seconds=least)
        elif least is not None:
            late = replace(late, seconds=least)
        explained = (group.explained or Explained(group.finding))._replace(finding=group.finding)
        explained = findings.with_timer(explained, late, self._locator, is_timing=group.is_timing)
        group.tell(explained)
        group.margin = findings.margin(
            late.wait.actor, late.wait.site, late.seconds, late.trace, self._locator
        )
        if not (group.is_timing or group.finding.confirmed):
            group.finding = causes.hedged(group.finding)

    def probe(
        self, knowledge: Knowledge, passes: int, budget: Budget, *, for_target: bool
    ) -> Tightest | None:
        """Try lateness beyond `max_pause`, at the places that the survey's timers count on.

        `passes` is how many trials have passed, against which the result is confirmed.
        """
        counts: Callable[[Outcome], object] = _is_target if for_target else lambda run: run.finding
        survey, searching, best = knowledge.surveys[0], budget.part(_SEARCHING_SHARE), None
        self._lab.target.has_tried_lateness |= for_target
        with contextlib.suppress(OutOfTime):
            chances = _spread(survey, knowledge)
            # Each improvement takes several runs to measure, so begin with the tight ones.
            for most in (_NEAR_SECONDS, _LONGEST_SECONDS):
                for chance in chances if best is None else ():
                    if (tighter := self._tighter(chance, best, most, counts, searching)) is None:
                        continue
                    best = tighter
                    for like in _like_actors(chance, survey):
                        best = self._tighter(like, best, most, counts, searching) or best
                chances = [one for one in chances if (one.seconds or math.inf) > _NEAR_SECONDS]
        if best is None:
            return None
        late = Arm(partial(self._fails, best.schedule, counts, self._lab.with_grace))
        on_time = Arm(
            partial(self._fails, Schedule(disarmed=True), counts, self._lab.with_grace), passes
        )
        answer = compare(late, on_time, self._lab.with_grace, unless=lambda: late.passes > 1)
        if answer is not Answer.MORE:
            return None
        if not for_target:
            event = best.chance.event
            self.of_passing_test = findings.margin(
                event.actor, event.site, best.seconds, survey, self._locator
            )
        return best

    def _tighter(
        self,
        chance: Chance,
        best: Tightest | None,
        longest: float,
        counts: Callable[[Outcome], object],
        budget: Budget,
    ) -> Tightest | None:
        """Find the least lateness at one place, if that is clearly less than the best so far."""
        most = _HEADROOM * chance.seconds + _HEADROOM_SECONDS if chance.seconds else _BLIND_SECONDS
        most = most if chance.seconds and chance.seconds <= longest else min(most, longest)
        most = min(most, _TIGHTER * best.seconds) if best else most

        def fails(seconds: float) -> bool:
            return self._fails(_alone(chance, seconds), counts, budget)

        if most < (chance.seconds or 0.0) or not fails(most):
            return None
        assert self._latest is not None
        guess = chance.seconds or _first_expiry(self._latest.evidence.trace) or most / 8
        return Tightest(chance, shrink.least(fails, guess, most) or most, self._latest)

    def late_target(
        self,
        found: Tightest,
        token: Token,
        command: Callable[[str], Sequence[str]],
        control: Counts,
    ) -> Finding | None:
        """Make a finding of the lateness that brings on the target. `token` lacks its schedule."""
        assert found.run.finding is not None
        schedule, budget = found.schedule, self._lab.with_grace
        is_real = found.seconds <= _LONGEST_REAL_SECONDS
        label = RunLabel(Purpose.CONFIRM, "late target")
        plain = Arm(
            lambda: _is_target(self._lab.run(replace(schedule, real_time=True, cold=True), label))
        )
        if is_real and look_for(plain, _TRIES_IN_REAL_TIME, budget) is False:
            return None
        replay = Arm(
            partial(self._fails, schedule, _is_target, budget), plain.trials, plain.failures
        )
        with contextlib.suppress(OutOfTime):
            while replay.trials < LEAST_RUNS:
                replay.run()
        text = replace(token, schedule=schedule, is_timing=True).encode()
        event, trace = found.chance.event, found.run.evidence.trace
        least = findings.margin(event.actor, event.site, found.seconds, trace, self._locator)
        explained = Explained(replace(found.run.finding, shortest_ms=least.ms), (TooLate(least),))
        if (missed := lateness.estimate(found.run.attempt())) is not None:
            missed = replace(missed, seconds=found.seconds)
            explained = findings.with_timer(explained, missed, self._locator, is_timing=True)
        finding = explained.in_words()
        return replace(
            finding,
            kind="timing",
            count=0,
            uncounted=max(1, replay.failures),
            notes=(
                *finding.notes,
                *causes.remarks_on_late_target(is_in_real_time=plain.failures > 0),
            ),
            replay=Replay(text, replay.trials, replay.failures, control, shlex.join(command(text))),
        )


def _agree(measured: float, estimated: float) -> bool:
    return abs(measured - estimated) <= 2 * shrink.PRECISION * estimated + shrink.FINEST_SECONDS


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


def _like_actors(chance: Chance, survey: Trace) -> list[Chance]:
    """List the same place in the actors that run the same code, since one may have less time."""
    held = chance.event
    events = {
        event.actor: event
        for event in survey.events
        if event.place == held.place and event.phase == "start" and event.actor != held.actor
        if orders.kin(event.actor) == orders.kin(held.actor)
    }
    return [Chance(event, None, chance.worth) for event in events.values()][-_MOST_LIKE_ACTORS:]


def _spread(survey: Trace, knowledge: Knowledge) -> list[Chance]:
    """Take the likeliest places, but only a few of one actor's, and none that the trials tried."""

    def is_short(chance: Chance) -> bool:
        return (chance.seconds or math.inf) < knowledge.max_pause

    def worth(chance: Chance) -> float:
        """The search prefers short pauses, which cost it less. Here the clock skips them."""
        return chance.worth * (1 + min(chance.seconds or 0.0, _NEAR_SECONDS))

    chosen: list[Chance] = []
    for chance in sorted(timers.chances(survey), key=worth, reverse=True):
        event, seconds = chance.event, chance.seconds
        same = [one for one in chosen if one.event.actor == event.actor]
        is_known = any(
            one.event.place == event.place
            or (one.seconds and seconds and abs(one.seconds / seconds - 1) < 0.2)
            for one in same
        )
        is_known |= (
            is_short(chance) and (orders.family(event.actor), *event.place) in knowledge.held
        )
        if len(same) < _PLACES_PER_ACTOR and not is_known and (seconds or 0) < _LONGEST_SECONDS:
            chosen.append(chance)
    chosen = chosen[:_MOST_PLACES]
    # A thread that is started anew has less time left with each start.
    blind = (one for one in chosen if not one.seconds)
    latest = [like for one in blind for like in _like_actors(one, survey)[-1:]]
    return sorted(
        [*latest, *chosen], key=lambda one: (is_short(one), one.seconds or _BLIND_SECONDS)
    )
