"""Notes which tests ran where, and how they failed. It's all that a green run loads or pays for."""

import traceback
from collections import defaultdict
from collections.abc import Generator
from typing import NamedTuple

import pytest

# An attribute of a test's reports from its first failure on, which xdist passes on.
_ATTEMPTS = "raceprobe_failed_attempts"


class Failure(NamedTuple):
    """One failed attempt, as a JUnit file would have it."""

    message: str
    text: str

    @classmethod
    def of(cls, report: pytest.TestReport) -> "Failure":
        crash = getattr(report.longrepr, "reprcrash", None)
        return cls(crash.message if crash else report.longreprtext, report.longreprtext)


class Attempts:
    """A plugin for where tests run. Some rerunning plugins report no attempt but the last."""

    def __init__(self) -> None:
        self._failed: list[Failure] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.failed:
            failure = Failure.of(report)
            if call.excinfo and item.config.getoption("tbstyle") in ("no", "line"):
                lines = traceback.format_exception(call.excinfo.value)
                failure = failure._replace(text="".join(lines))
            self._failed.append(failure)
        if self._failed:
            setattr(report, _ATTEMPTS, list(map(list, self._failed)))
        if report.when == "teardown":
            self._failed = []
        return report


class Recording:
    """A plugin for the process that reports. Without xdist, the one worker is None."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds  # for all the probing
        self.orders: dict[object, dict[str, float]] = defaultdict(dict)  # with each test's seconds
        self.failures: dict[tuple[object, str], list[Failure]] = {}
        self.failed_for_good: set[str] = set()
        self.was_stopped = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        worker, test = getattr(report, "node", None), report.nodeid
        order = self.orders[worker]
        order[test] = order.get(test, 0.0) + report.duration
        attempts = [Failure(*attempt) for attempt in getattr(report, _ATTEMPTS, ())]
        # An attempt that will be repeated has an outcome of the plugin's own, such as "rerun".
        if not attempts and report.longrepr and not (report.passed or report.skipped):
            attempts.append(Failure.of(report))
        if attempts:
            known = self.failures.setdefault((worker, test), [])
            known += [attempt for attempt in attempts if attempt not in known]
        if report.failed:
            self.failed_for_good.add(test)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        """xdist ends a run at -x with a subclass."""
        self.was_stopped = excinfo.type in (KeyboardInterrupt, pytest.exit.Exception)
