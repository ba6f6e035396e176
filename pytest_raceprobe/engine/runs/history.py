"""Remembers under which circumstances each of a test's failures has come, and it has passed."""

from collections import Counter

from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.model.schedule import Tracing


class RunHistory:
    """Of all the runs of one test, trials or not. Failures are known by their findings' ids."""

    def __init__(self) -> None:
        self.came_plainly: set[str] = set()  # with cold children, on the real clock
        self.came_unpaused: set[str] = set()
        self.passed_since: set[str] = set()  # some run has passed after these
        self.least_tracing: dict[str, Tracing] = {}  # with which each has come
        self.passes_under = Tracing.NONE  # the most with which the test has passed
        self.natural_passes = 0
        self.longest_unpaused: dict[bool, float] = {}  # seconds of a pass, by whether it was cold
        self.failures: Counter[str] = Counter()
        self._thread_errors: Counter[str] = Counter()  # in natural runs that passed

    def add(self, outcome: Outcome, tracing: Tracing) -> None:
        if (finding := outcome.finding) is not None:
            self.failures[finding.id] += 1
            least = self.least_tracing.get(finding.id, tracing)
            self.least_tracing[finding.id] = min(least, tracing)
            if not outcome.has_shortcut:
                self.came_plainly.add(finding.id)
            if not outcome.was_provoked:
                self.came_unpaused.add(finding.id)
        elif outcome.ran:
            self.passed_since.update(self.failures)
            self.passes_under = max(self.passes_under, tracing)
            if not outcome.was_provoked:
                cold, longest = outcome.schedule.cold, self.longest_unpaused
                longest[cold] = max(longest.get(cold, 0.0), outcome.seconds)
            if not outcome.schedule.provoked:
                self.natural_passes += 1
                self._thread_errors.update(outcome.in_threads)

    @property
    def thread_errors(self) -> dict[str, bool]:
        """Each exception in a thread of a passing natural run, and whether half of those had it."""
        errors = self._thread_errors.items()
        return {identity: 2 * count >= self.natural_passes for identity, count in errors}
