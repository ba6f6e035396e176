"""Runs schedules for the passes that explain one finding. They search, and claim nothing."""

from collections import deque
from collections.abc import Sequence

from pytest_raceprobe.experiment.budget import Budget, OutOfTime
from pytest_raceprobe.experiment.compare import runs_to_rule_out
from pytest_raceprobe.model.attempt import Attempt, Purpose, Run, RunLabel
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.trace import Timer, Trace

# A pass keeps a schedule once luck would give its run of failures less often than this.
_LUCK = 0.02
_MOST_REPEATS = 12
_OFTEN = 0.5
_PASSING_TRACES = 3
# Runs this quick are repeated anyway, to turn away schedules that fail only now and then.
_REPEAT_SECONDS = 0.15
_LONGEST_SECONDS = 1.0  # slow runs are believed sooner: confirming will show if that was wrong


class Experiments:
    """The runs that explain one finding."""

    def __init__(
        self,
        execute: Run,
        finding: str,
        budget: Budget,
        natural_rate: float = 0.0,
        timer: Timer | None = None,
        surveys: Sequence[Trace] = (),
    ) -> None:
        self._execute, self._finding, self.budget = execute, finding, budget
        self.timer = timer  # that an experiment has shown to be needed
        self.surveys = surveys  # which show what a held actor would have gone on to do
        self._label = RunLabel(Purpose.SIMPLIFY, "explain")
        self.run_seconds = self._latest_seconds = 0.0
        self.latest_failure: Attempt | None = None  # of those that recorded everything
        self.least_lateness: dict[str, float] = {}  # that fails, by the site of a sleep
        self.has_run_out = False
        self.passing_traces: deque[Trace] = deque(maxlen=_PASSING_TRACES)  # the latest first
        self._unpaused_failures, self._natural_rate = 0, natural_rate
        self.unpaused_pass: Attempt | None = None  # the latest
        self.seeds_decide_nothing = False  # the same seeds have passed and failed
        self.reserve = 0.0  # the runs that are kept back for later
        self.repeats = min(_MOST_REPEATS, runs_to_rule_out(max(0.1, 1 - natural_rate), _LUCK))

    @property
    def comes_often_unpaused(self) -> bool:
        return self._natural_rate >= _OFTEN or self._unpaused_failures > 1

    def begin(self, name: str, purpose: Purpose = Purpose.SIMPLIFY, *, reserve: float = 0) -> None:
        """Say what the next runs are for, and how many runs' time to keep back for later."""
        self._label, self.reserve = RunLabel(purpose, name), reserve

    def run(self, schedule: Schedule) -> Attempt:
        if not self.budget.allows(self.run_seconds * (1 + self.reserve)):
            self.has_run_out = True
            raise OutOfTime
        attempt = self._execute(schedule, self._label)
        # A warm run is far quicker than a cold one, and most are warm.
        self.run_seconds = min(attempt.seconds, self._latest_seconds or attempt.seconds)
        self._latest_seconds = attempt.seconds
        if self.shows(attempt) and attempt.schedule.records == "all":
            self.latest_failure = attempt
        if attempt.trace.events and not (attempt.failure or attempt.trace.waits):
            self.passing_traces.appendleft(attempt.trace)
        if schedule.records == "nothing" and not (schedule.pauses or schedule.conditions):
            self._unpaused_failures += self.shows(attempt)
            self.unpaused_pass = self.unpaused_pass if attempt.failure else attempt
        return attempt

    def shows(self, attempt: Attempt) -> bool:
        return attempt.failure == self._finding

    def reproduce(self, schedule: Schedule, *, needs_all: bool = True) -> Attempt | None:
        """An attempt that failed, if the schedule fails again and again and reaches its pauses."""
        failures, spent = 0, 0.0
        while self.shows(attempt := self.run(schedule)):
            if needs_all and len(attempt.trace.reached()) < len(schedule.pauses):
                break
            failures, spent = failures + 1, spent + attempt.seconds
            is_enough = failures >= self.repeats or (failures >= 2 and spent > _LONGEST_SECONDS)
            if is_enough and (failures >= 3 or spent > _REPEAT_SECONDS):
                return attempt
        return None
