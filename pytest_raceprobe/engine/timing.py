"""Decides by experiment whether a provoked failure is only `timing`. It is if all of these hold:

1. The test passes with no pause.
2. A limit or a polling loop ran out, or a clock was read; and the same schedule passes when our
   pauses aren't charged to that.
3. The actor that gave up did no more than report it.

The second is a claim, so `compare` has to show it: the schedule fails more often as it was.
A plain sleep is no limit, since nothing can end it early. To lose one is a bug.
"""

from collections.abc import Iterator
from dataclasses import replace

from pytest_raceprobe.diagnose import giving_up
from pytest_raceprobe.diagnose.evidence import Incident
from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.engine.lab import Lab
from pytest_raceprobe.experiment.budget import OutOfTime
from pytest_raceprobe.experiment.compare import Answer, Arm, compare
from pytest_raceprobe.explain import lateness
from pytest_raceprobe.model.attempt import Purpose, RunLabel
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.tasks import thread_of
from pytest_raceprobe.model.trace import Timer, Trace, Wait

_MOST_OTHER_THREADS = 2
# A pause this short can outlast a limit of the failing actor's, but seldom a bystander's clock.
_LEAST_FOR_OTHERS = 0.1
# A failure that only just came may need a little more lateness to come again.
_LONGER = 2
# A schedule is given up once it has passed this many times more often than it has failed.
_MISSES_IN_ALL = 2
_LEFT_OF_NATIVE_LIMIT = 0.6  # when the pause ends, in the run that spares it
_SLOW_RUN_SECONDS = 1.0
_UNCHECKED = (
    "the test's time ran out before experiments could tell whether this is more than a limit that "
    "the pause outlasted: give the test more time, or run its schedule"
)


class Timing:
    """Judges the failures of one test."""

    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self._control: Trace | None = None
        self._real: set[str] = set()  # the ids of findings that are more than timing
        self._timing: set[str] = set()
        self._seldom_fail: list[tuple[str | None, Schedule]] = []  # whichever limit is in question

    def judged(self, outcome: Outcome) -> Outcome:
        """Return the outcome with the timer that decided it, if one did."""
        finding, failure = outcome.finding, outcome.cause
        if finding is None or finding.id in self._real:
            return outcome
        if outcome.schedule.provoked and failure is not None and not outcome.hung:
            try:
                outcome = self._experiment(outcome, failure)
            except OutOfTime:
                return self._judged_by_its_trace(outcome, failure)
        (self._timing if outcome.is_timing else self._real).add(finding.id)
        return outcome

    def _judged_by_its_trace(self, outcome: Outcome, failure: Incident) -> Outcome:
        """With no time for the experiments, go by whether our pause was seen to use up a limit."""
        assert outcome.finding is not None
        finding, trace, control = outcome.finding, outcome.evidence.trace, self._control or Trace()
        if finding.id in self._timing:
            return replace(outcome, is_timing=True)
        used_up = [
            one for one in giving_up.suspects(trace, control, failure) if _is_used_up(one, trace)
        ]
        if not used_up or giving_up.has_acted(used_up, failure, trace, control):
            return outcome
        finding = replace(finding, notes=(*finding.notes, _UNCHECKED))
        return replace(outcome, finding=finding, timer=used_up[-1], is_timing=True)

    def _run(self, schedule: Schedule) -> Outcome:
        return self._lab.run(replace(schedule, cold=False), RunLabel(Purpose.CHECK, "timing"))

    def _passing_control(self, outcome: Outcome) -> Trace | None:
        for _ in range(0 if self._control else 2):
            control = self._run(Schedule(disarmed=True, conditions=outcome.attempt().seeds))
            if control.ran and control.finding is None:
                self._control = control.evidence.trace
                break
        return self._control

    def _experiment(self, outcome: Outcome, failure: Incident) -> Outcome:
        trace = outcome.evidence.trace
        if outcome.on_clock and not trace.waits:
            return outcome  # none of its time was ours
        began = trace.waits[0].began if trace.waits else 0.0
        readings = [one for one in trace.timers if one.is_reading]
        readings = [one for one in readings[1:] if began < one.began <= failure.time]
        unfiltered = giving_up.suspects(trace, Trace(), failure)
        if not any(_ways_to_ease(failure, unfiltered, readings, trace)):
            return outcome
        if (control := self._passing_control(outcome)) is None:
            return outcome
        suspects = giving_up.suspects(trace, control, failure)
        schedule = outcome.attempt().seeded_schedule
        ways = list(_ways_to_ease(failure, suspects, readings, trace))
        is_shown = outcome.failure in self._timing
        # If time on all of them doesn't help, time on some won't. That saves a comparison for each.
        if len(ways) > 1 and outcome.seconds > _SLOW_RUN_SECONDS and not is_shown:
            widest = max(ways, key=len)
            if self._passes_eased(schedule, widest, outcome) is None:
                return outcome
            if not (is_shown := self._needs_the_limit(outcome, widest)):
                return outcome
        for given_up in ways:
            passed = self._passes_eased(schedule, given_up, outcome)
            if passed is not None and (is_shown or self._needs_the_limit(outcome, given_up)):
                return self._conclude(outcome, given_up, passed)
        return outcome

    def _passes_eased(
        self, schedule: Schedule, given_up: list[Timer], failed: Outcome
    ) -> Outcome | None:
        """Run with more time on these timers, and return the run unless it fails as before."""
        names = [thread_of(one.actor) for one in given_up]
        names += [one.key for one in given_up if not one.is_reading]
        if native := [one for one in given_up if one.is_native]:
            schedule = _ending_before(native[0], failed)
        eased = replace(schedule, eased=tuple(dict.fromkeys(names)))
        outcome = self._run(eased)
        # A busy machine can outlast a limit just as our pause plainly did, but seldom twice.
        timers, trace = outcome.evidence.trace.timers, failed.evidence.trace
        was_outlasted = any(one.has_expired and one.key in names for one in timers)
        may_be_load = was_outlasted and any(_is_used_up(one, trace) for one in given_up)
        if outcome.failure == failed.failure and may_be_load:
            outcome = self._run(eased)
        return outcome if outcome.ran and outcome.failure != failed.failure else None

    def _needs_the_limit(self, failed: Outcome, given_up: list[Timer]) -> bool:
        """Whether it fails more often as it was than with more time. Raises OutOfTime.

        It may have only just come, or of many short pauses, so one longer pause is tried too.
        """

        def arms(schedule: Schedule) -> tuple[Arm, Arm]:
            as_it_was = Arm(lambda: self._run(schedule).failure == failed.failure)
            return as_it_was, Arm(lambda: self._passes_eased(schedule, given_up, failed) is None)

        schedules = [failed.attempt().seeded_schedule, *_with_one_long_pause(failed, given_up[-1])]
        schedules = [one for one in schedules if (failed.failure, one) not in self._seldom_fail]
        pairs = list(map(arms, schedules))
        for patience in (0, _MISSES_IN_ALL):
            for as_it_was, eased in sorted(pairs, key=lambda pair: -pair[0].failures):
                if self._fails_more(as_it_was, eased, patience):
                    return True
                if eased.failures:
                    return False
                self._lab.with_grace.require()
        self._seldom_fail += [(failed.failure, schedule) for schedule in schedules]
        return False

    def _fails_more(self, as_it_was: Arm, eased: Arm, patience: int) -> bool:
        def is_hopeless() -> bool:
            return eased.failures > 0 or as_it_was.passes > patience * (1 + as_it_was.failures)

        return compare(as_it_was, eased, self._lab.with_grace, unless=is_hopeless) is Answer.MORE

    def _conclude(self, outcome: Outcome, given_up: list[Timer], passed: Outcome) -> Outcome:
        trace, failure = outcome.evidence.trace, outcome.cause
        assert failure is not None
        outcome = replace(outcome, timer=given_up[-1])
        if giving_up.has_acted(given_up, failure, trace, passed.evidence.trace):
            return outcome
        may_hide_more = outcome.schedule.records != "all" and not given_up[-1].is_native
        if may_hide_more and outcome.failure not in self._timing:
            return self._look_into_libraries(outcome, passed)
        return replace(outcome, is_timing=True)

    def _look_into_libraries(self, outcome: Outcome, passed: Outcome) -> Outcome:
        """What the actor went on to do may lie in code that wasn't recorded."""
        eased = replace(passed.schedule, records="all")
        again = self._run(replace(eased, eased=()))
        if (
            again.failure == outcome.failure
            and again.cause is not None
            and self._control is not None
        ):
            trace = again.evidence.trace
            expired = giving_up.suspects(trace, self._control, again.cause)
            if given_up := [one for one in expired if one.key in eased.eased]:
                passed = self._run(eased)
                if giving_up.has_acted(given_up, again.cause, trace, passed.evidence.trace):
                    return outcome
        return replace(outcome, is_timing=True)


def _ending_before(limit: Timer, failed: Outcome) -> Schedule:
    """A limit in native code can't be given more time, so the pause that outlasted it gets less."""
    waits = (one for one in failed.evidence.trace.waits if one.began < limit.ended)
    wait = max(waits, key=lambda one: one.began + one.seconds)
    seconds = max(0.0, limit.due - wait.began - _LEFT_OF_NATIVE_LIMIT * limit.seconds)
    return lateness.as_sleep(failed.attempt(), wait)(seconds)


def _with_one_long_pause(failed: Outcome, last: Timer) -> Iterator[Schedule]:
    """Yield the schedule with its likeliest pause made a sleep that outlasts the timer."""
    trace = failed.evidence.trace
    waits = [one for one in trace.waits if one.began < last.began + last.seconds]
    waits = [one for one in waits if one.kind != "hand over"]
    own = [one for one in waits if one.strand == last.strand] if last.is_reading else []
    wait = own[-1] if own else max(waits, key=lambda one: one.seconds, default=None)
    # With no pause, tracing has made an actor late, and a pause can do the same.
    late = (one for one in trace.events if one.site and one.phase == "start")
    late = (one for one in late if one.strand != last.strand and one.time > last.began)
    if wait is None and (event := next(late, None)) is not None:
        wait = Wait(event.time, event.actor, event.strand, *event.place, None, "sleep", 0.0, "time")
    if wait is not None:
        seconds = _LONGER * max(trace.paused_seconds(), last.seconds)
        yield lateness.as_sleep(failed.attempt(), wait)(seconds)


def _ways_to_ease(
    failure: Incident, expired: list[Timer], readings: list[Timer], trace: Trace
) -> Iterator[list[Timer]]:
    """Yield what to give more time: the failing thread's clock and timers, others', and all."""
    is_long = trace.paused_seconds() >= _LEAST_FOR_OTHERS or not trace.waits
    latest_first = sorted([*expired, *readings], key=lambda one: (one.kind == "limit", one.began))
    others = [thread_of(one.actor) for one in latest_first[::-1] if is_long or one.kind == "limit"]
    threads = list(dict.fromkeys([failure.actor, *others]))
    ways: list[list[Timer]] = []
    for thread in threads[: 1 + _MOST_OTHER_THREADS]:
        ways.append([one for one in readings if thread_of(one.actor) == thread])
        own = [one for one in expired if thread_of(one.actor) == thread]
        ways.append(own and [*ways[-1], *sorted(own, key=lambda one: one.ended)])
    ways.append([one for one in (*readings, *expired) if thread_of(one.actor) in threads])
    for number, way in enumerate(ways):
        if way and set(way) not in map(set, ways[:number]):
            yield way


def _is_used_up(timer: Timer, trace: Trace) -> bool:
    if timer.is_reading:
        return False
    is_held_at_end = any(one.began < timer.ended <= one.began + one.seconds for one in trace.waits)
    return is_held_at_end or 2 * trace.paused_seconds(timer.began, timer.ended) >= timer.seconds
