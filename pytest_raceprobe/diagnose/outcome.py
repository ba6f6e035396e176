"""How one trial ended."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from pytest_raceprobe.diagnose.evidence import Evidence, Incident
from pytest_raceprobe.diagnose.failing_step import up_to_failure
from pytest_raceprobe.diagnose.symptom import Failure
from pytest_raceprobe.model.attempt import Attempt
from pytest_raceprobe.model.schedule import ConditionValue, Schedule
from pytest_raceprobe.model.trace import Timer
from pytest_raceprobe.report.model import Finding, Xfail


class RunInterrupted(KeyboardInterrupt):
    """Ends a test's runs from inside a check, for a Ctrl-C or a `pytest.exit` that came in one."""

    def __init__(self, interrupt: BaseException) -> None:
        self.interrupt = interrupt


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
    is_abandoned: bool = False  # it was still at work well after the test's time had run out

    @property
    def is_cut_short(self) -> bool:
        reasons = (self.skipped, self.gave_up, self.error, self.interrupt)
        return self.is_abandoned or any(reason is not None for reason in reasons)


@dataclass(frozen=True)
class Outcome:
    """One run, and what it left."""

    schedule: Schedule
    result: Result
    evidence: Evidence
    seconds: float
    finding: Finding | None = None
    cause: Incident | None = None  # the one that its finding is named for
    hung: bool = False
    timer: Timer | None = None  # with more time on this, the same schedule passed
    is_timing: bool = False  # and the actor that gave up did no more than report that
    in_threads: tuple[str, ...] = ()  # ids of threads' exceptions that the test itself didn't mind
    suspended: float = 0.0  # not in `seconds`: waiting for GPUs, or setting up wider fixtures
    warm: int = 0  # how many of its children were started from a template
    on_clock: bool = False  # the trial clock may have made a difference to it
    is_in_copy: bool = False
    has_left_actors: bool = False  # threads or processes, in pytest's own process
    earlier_runs: int = 0  # of this test, in the same process. Known for failures, and in copies
    # If its finding is named for another actor's exception: diagnoses it again, since later runs
    # may show that the test has that exception when it passes too.
    diagnose_again: "Callable[[], Outcome] | None" = None

    @property
    def failure(self) -> str | None:
        """The id of its finding."""
        return self.finding.id if self.finding else None

    @property
    def has_shortcut(self) -> bool:
        return self.warm > 0 or self.on_clock

    def as_passed(self) -> "Outcome":
        """Return it without its failure, which has turned out to be none."""
        result = replace(self.result, failure=None)
        return replace(self, result=result, finding=None, cause=None, hung=False)

    @property
    def ran(self) -> bool:
        """Whether it counts: a trial that was skipped or cut short neither passed nor failed."""
        result = self.result
        return result.error is None and (self.finding is not None or not result.is_cut_short)

    @property
    def was_provoked(self) -> bool:
        """Whether anything was really done to it. A survey only watches."""
        schedule, trace = self.schedule, self.evidence.trace
        return bool(trace.waits or trace.faults or schedule.switch_interval or schedule.one_cpu)

    def attempt(self) -> Attempt:
        seeds: dict[str, ConditionValue] = {}
        if self.evidence.hash_seeds:
            seeds["hash_seed"] = dict(sorted(self.evidence.hash_seeds.items()))
        if self.evidence.random_seed is not None:
            seeds["random_seed"] = self.evidence.random_seed
        trace = self.evidence.trace
        if self.cause is not None:
            trace = up_to_failure(trace, self.cause)
        return Attempt(
            self.schedule, trace, self.seconds, self.failure, self.is_timing, seeds, self.timer
        )
