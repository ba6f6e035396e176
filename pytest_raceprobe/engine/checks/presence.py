"""Finds out whether a failure comes of our merely being there: of tracing, or of the templates.

A test can feel both. It may ask for sys.gettrace(), count its garbage, or list its children. Such
a failure comes in every run that has the tracer or the templates, whatever the order, and in no
other. So one run that passes with them clears them, and nearly always there has been one already.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.engine.runner import Runner
from pytest_raceprobe.explain.contrast import likeliest_conflicts
from pytest_raceprobe.model.attempt import Errand, Purpose
from pytest_raceprobe.model.schedule import NATURAL, Scatter, Schedule, Tracing
from pytest_raceprobe.search import orders
from pytest_raceprobe.search.flips import flips

# A failure that has nothing to do with us is unlikely to come in so many runs with us, and then in
# none of as many without.
_RUNS_EACH_WAY = 3
_MOST_STARVED = 3
_UNTRACED = Schedule(records="nothing")
_CAUGHT_UP = Schedule(records="nothing", catches_up=True)
_WHAT_IS_LEFT = {
    Tracing.ALL: "only the test's own code was traced",
    Tracing.OWN: "only the functions that a pause names were traced",
    Tracing.NAMED: "nothing was traced, so only `jitter` calls could be paused",
}


class Presence:
    """Remembers with how much of us each failure has come, and with how much the test passes."""

    def __init__(self, runner: Runner, run: Callable[[Schedule, Errand], Outcome]) -> None:
        self._runner, self._run = runner, run
        self._passes_under = Tracing.NONE
        self._passes_beside_templates = self._passes_behind = False
        self._least_tracing: dict[str, Tracing] = {}  # by the id of a finding
        self._seen_alone: set[str] = set()  # with no template running
        self._seen_in_time: set[str] = set()  # with no earlier trial's clock ahead
        self._cleared: set[str] = set()
        self.notes: list[str] = []

    def note(self, outcome: Outcome) -> None:
        tracing = min(outcome.schedule.tracing, self._runner.most_tracing)
        if (finding := outcome.finding) is not None:
            least = self._least_tracing.get(finding.id, tracing)
            self._least_tracing[finding.id] = min(least, tracing)
            if not outcome.beside_templates:
                self._seen_alone.add(finding.id)
            if not outcome.is_behind:
                self._seen_in_time.add(finding.id)
        elif outcome.ran:
            self._passes_under = max(self._passes_under, tracing)
            self._passes_beside_templates |= outcome.beside_templates
            self._passes_behind |= outcome.is_behind

    def is_the_cause(self, outcome: Outcome) -> bool:
        """Whether we bring this failure on. If so, later runs do without what does it."""
        assert outcome.finding is not None
        identity, summary = outcome.finding.id, outcome.finding.summary
        if identity in self._cleared or outcome.is_timing:
            return False
        if self._is_of_tracing(outcome, identity):
            least = self._least_tracing.pop(identity)
            self._runner.most_tracing = Tracing(least - 1)
            self.notes.append(
                f"{summary} came whenever the test was traced, and never without, so it's "
                f"raceprobe's doing. That isn't counted, and from then on {_WHAT_IS_LEFT[least]}"
            )
            return True
        if self._is_of_templates(outcome, identity):
            self._runner.executor.end_templates(for_good=True)
            self.notes.append(
                f"{summary} came only beside the interpreters that start children warm, so it's "
                "raceprobe's doing. That isn't counted, and the rest were started cold"
            )
            return True
        if self._is_of_a_skipped_time(outcome, identity):
            self._runner.real_time_reason = (
                f"{summary} came only until real time had caught up with an earlier trial's clock"
            )
            return True
        self._cleared.add(identity)
        return False

    def _shows(self, schedule: Schedule, identity: str) -> bool:
        finding = self._run(schedule, Errand(Purpose.CHECK, "presence")).finding
        return finding is not None and finding.id == identity

    def _is_of_tracing(self, outcome: Outcome, identity: str) -> bool:
        if self._least_tracing[identity] <= self._passes_under:
            return False
        control = outcome.schedule.control()
        for _ in range(_RUNS_EACH_WAY):
            if not self._shows(control, identity) or self._shows(_UNTRACED, identity):
                return False
        return all(self._shows(schedule, identity) for schedule in _other_orders(outcome))

    def _is_of_templates(self, outcome: Outcome, identity: str) -> bool:
        if self._passes_beside_templates or identity in self._seen_alone:
            return False
        if not all(self._shows(NATURAL, identity) for _ in range(_RUNS_EACH_WAY)):
            return False
        self._runner.executor.end_templates(for_good=False)
        return not any(self._shows(NATURAL, identity) for _ in range(_RUNS_EACH_WAY))

    def _is_of_a_skipped_time(self, outcome: Outcome, identity: str) -> bool:
        """A cache or a rate limit that outlives a trial may hold a time that is yet to come."""
        if self._passes_behind or not outcome.is_behind or identity in self._seen_in_time:
            return False
        # To wait for real time is slow, so first see whether the time makes any difference.
        if not self._shows(NATURAL, identity) or self._shows(_CAUGHT_UP, identity):
            return False
        self._runner.executor.catch_up()
        return not any(self._shows(NATURAL, identity) for _ in range(_RUNS_EACH_WAY))


def _other_orders(outcome: Outcome) -> Iterator[Schedule]:
    """Yield schedules under one of which a race would pass, if tracing only tips its order."""
    attempt = outcome.attempt()
    plain = Schedule(records=outcome.schedule.records, patience=0.025)
    for flip in flips(likeliest_conflicts(attempt), attempt.trace):
        if flip.pause.ms is None and not flip.pause.is_order:
            yield replace(plain, pauses=(flip.pause,))
    actors = list(dict.fromkeys(event.actor for event in attempt.trace.events if event.site))
    for actor in actors[:_MOST_STARVED] if len(actors) > 1 else ():
        yield replace(plain, scatter=Scatter(1.0, actor=orders.literal(actor)))
