"""How one trial ended."""

from dataclasses import dataclass

from pytest_raceprobe.diagnose.evidence import Evidence
from pytest_raceprobe.diagnose.symptom import Failure
from pytest_raceprobe.plan import Plan
from pytest_raceprobe.report.model import Finding, Xfail


@dataclass(frozen=True)
class Result:
    """As pytest, or the command's exit status, sees it."""

    failure: Failure | None = None
    skipped: str | None = None
    gave_up: str | None = None
    error: str | None = None  # no trial of this test can run
    xfail: Xfail | None = None
    expects_anything: bool = False  # its xfail names no exception type
    interrupt: BaseException | None = None


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    result: Result
    evidence: Evidence
    seconds: float
    finding: Finding | None = None
    hung: bool = False
    tolerated: tuple[str, ...] = ()  # ids of the thread exceptions in a passing natural trial
    suspended: float = 0.0  # not in `seconds`: waiting for GPUs, or setting up wider fixtures

    @property
    def ran(self) -> bool:
        """Whether it counts: a trial that was skipped or cut short neither passed nor failed."""
        result = self.result
        cut_short = (result.skipped, result.gave_up, result.interrupt) != (None, None, None)
        return result.error is None and (self.finding is not None or not cut_short)
