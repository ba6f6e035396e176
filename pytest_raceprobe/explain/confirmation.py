"""The counts by which a cause is believed."""

from dataclasses import dataclass

from pytest_raceprobe.model.attempt import Attempt
from pytest_raceprobe.model.schedule import Schedule

MOST_RUNS = 20
LEAST_RUNS = 5
# Confirming stops after this long, if every run so far has failed.
CONFIRMING_SECONDS = 0.6
_RELIABLE = 0.85


@dataclass
class Confirmation:
    """How often a schedule failed on fresh runs, and how often the test failed left alone."""

    schedule: Schedule
    attempt: Attempt  # one that failed, with as much recorded as could be
    runs: int = 0
    failures: int = 0
    control_runs: int = 0
    control_failures: int = 0
    passes_otherwise: bool = False  # it fails left alone too, but not without this order

    @property
    def is_reliable(self) -> bool:
        return self.failures >= max(2, _RELIABLE * self.runs)

    @property
    def makes_a_difference(self) -> bool:
        has_edge = self.failures >= 2 and self.failures / self.runs - self.control_rate >= 0.2
        return has_edge or self.passes_otherwise

    @property
    def control_rate(self) -> float:
        return self.control_failures / max(1, self.control_runs)
