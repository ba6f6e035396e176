"""Holds back the result of a test that has a follow-up, until the session's fixtures are down."""

from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Protocol

import pytest

from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.compat.xdist import Worker
from pytest_raceprobe.plugin.late.follow_up import FollowUp
from pytest_raceprobe.plugin.output.result import ProbeResult
from pytest_raceprobe.report import verdict


class Deliver(Protocol):
    """Hands a whole result to the reporters."""

    def __call__(self, test: pytest.Item, result: ProbeResult, *, is_last: bool) -> None: ...


@dataclass
class _Held:
    """One test, and what the run knew when its turn was over."""

    test: pytest.Item
    follow_up: FollowUp
    teardown_errors: list[str | None]
    has_failed: bool
    failures_before: int


class HeldResults:
    """A plugin. pytest's reporters hear of a held test once, when its result is whole."""

    def __init__(
        self,
        config: pytest.Config,
        worker: Worker | None,
        *,
        follow_up: Callable[[pytest.Item, FollowUp], ProbeResult],
        deliver: Deliver,
    ) -> None:
        self._worker, self._follow_up, self._deliver = worker, follow_up, deliver
        self._held: deque[_Held] = deque()
        self._session: pytest.Session | None = None
        steps = config.getoption("stepwise", False) + config.getoption("stepwise_skip", False)
        self._most_failures: int = config.getoption("maxfail", 0) or steps

    def _failures(self, session: pytest.Session) -> int:
        return session.testsfailed + sum(one.has_failed for one in self._held)

    def ends_the_run(self, session: pytest.Session, result: ProbeResult) -> bool:
        """Whether this result is the last that -x, --maxfail or --stepwise allows."""
        return 0 < self._most_failures <= self._failures(session) + _has_failed(result)

    def add(self, test: pytest.Item, follow_up: FollowUp, so_far: ProbeResult) -> None:
        self._session = test.session
        before = self._failures(test.session)
        self._held.append(
            _Held(test, follow_up, [so_far.teardown_error], _has_failed(so_far), before)
        )
        if self._worker is not None:
            self._worker.hold(so_far)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """pytest's own count of failures lacks those that are held."""
        if report.failed and self._held and self._session is not None and self._worker is None:
            failures = self._failures(self._session)
            if 0 < self._most_failures <= failures:
                self._session.shouldfail = f"stopping after {failures} failures"

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            try:
                result = yield
            except session.Failed:
                self.settle()
                raise
            self.settle()
            return result
        finally:
            self.give_up()

    def settle(self) -> None:
        """Tear down what is still up, and then finish each test and report it."""
        if not self._held:
            return
        last = self._held[-1]
        last.teardown_errors.append(internals.tear_down_to(last.test, None))
        if self._worker is not None:
            self._worker.wait_for_the_others(last.test.session)
        new_failures = 0
        while self._held:
            held = self._held[0]
            # Had those failures been known at once, -x would have ended the run before this test.
            is_cut_off = 0 < self._most_failures <= held.failures_before + new_failures
            if is_cut_off and not held.has_failed:
                result = held.follow_up.so_far()
            else:
                result = self._follow_up(held.test, held.follow_up)
            self._held.popleft()
            new_failures += _has_failed(result) and not held.has_failed
            interrupt = held.follow_up.interrupt
            self._deliver(
                held.test,
                result.with_teardown_error(*held.teardown_errors),
                is_last=bool(interrupt),
            )
            if interrupt is not None:
                raise interrupt

    def give_up(self) -> None:
        """Report each test as it stands, since the run is ending early."""
        while self._held:
            held = self._held.popleft()
            self._deliver(
                held.test,
                held.follow_up.so_far().with_teardown_error(*held.teardown_errors),
                is_last=False,
            )


def _has_failed(result: ProbeResult) -> bool:
    return verdict.has_surely_failed(result.entry)
