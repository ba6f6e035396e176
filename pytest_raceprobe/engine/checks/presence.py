"""Finds out whether a failure comes of the test's merely being traced.

A test can feel that. It may ask for sys.gettrace(), or count its garbage. Such a failure comes in
every run that has the tracer, whatever the order, and in no other. So one traced run that passes
clears the tracer, and nearly always there has been one already.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.engine.runner import Runner
from pytest_raceprobe.explain.contrast import likeliest_conflicts
from pytest_raceprobe.model.attempt import Errand, Purpose
from pytest_raceprobe.model.schedule import Scatter, Schedule, Tracing
from pytest_raceprobe.search import orders
from pytest_raceprobe.search.flips import flips

# A failure that has nothing to do with us is unlikely to come in so many runs with us, and then in
# none of as many without.
_RUNS_EACH_WAY = 3
_MOST_STARVED = 3
_UNTRACED = Schedule(records="nothing")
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
        self._least_tracing: dict[str, Tracing] = {}  # by the id of a finding
        self._cleared: set[str] = set()
        self.notes: list[str] = []

    def note(self, outcome: Outcome) -> None:
        tracing = min(outcome.schedule.tracing, self._runner.most_tracing)
        if (finding := outcome.finding) is not None:
            least = self._least_tracing.get(finding.id, tracing)
            self._least_tracing[finding.id] = min(least, tracing)
        elif outcome.ran:
            self._passes_under = max(self._passes_under, tracing)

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
