"""Gives a test its ranks: through the fixture, or by running its body in each of them."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from types import MethodType
from typing import Any

import pytest

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.execution import live
from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.in_ranks import sending
from pytest_raceprobe.plugin.in_ranks.running import RankFixture
from pytest_raceprobe.plugin.in_ranks.watching import Watching
from pytest_raceprobe.plugin.probing import Probing
from pytest_raceprobe.plugin.ranks import parameters, resources
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.ranks.api import Ranks
from pytest_raceprobe.ranks.carried import Carried
from pytest_raceprobe.ranks.frames import rebuilt_traceback
from pytest_raceprobe.ranks.results import RankFailure


class RankHooks:
    """The plugin object for tests that use ranks, whether or not they are probed."""

    def __init__(
        self,
        open_workspace: Callable[[], Workspace],
        current_probing: Callable[[], Probing | None],
        *,
        require_gpu: bool,
    ) -> None:
        self._open_workspace, self._current_probing = open_workspace, current_probing
        self._require_gpu = require_gpu
        self._bodies: dict[str, Any] = {}
        self._with_ranks: set[str] = set()
        self._watching = Watching(())
        self._sending: sending.Sending | None = None  # of the test that is running
        self._fixtures_running: list[str] = []

    def find_tests(self, config: pytest.Config, items: Iterable[pytest.Item]) -> None:
        """Its hooks are called for every trial, so only a run that has ranks gets them."""
        tests = list(filter(resources.uses_ranks, items))
        self._with_ranks = {item.nodeid for item in tests}
        self._bodies = {
            item.nodeid: item.function  # type: ignore[attr-defined]
            for item in tests
            if resources.runs_in_every_rank(item)
        }
        if tests and not config.pluginmanager.is_registered(self):
            self._watching = Watching(tests)
            config.pluginmanager.register(self, "raceprobe-ranks")

    def rank(self, request: pytest.FixtureRequest) -> RankFixture:
        __tracebackhide__ = True
        return sending.rank_itself(request, has_ranks=request.node.nodeid in self._bodies)

    @contextlib.contextmanager
    def open(self, item: pytest.Item) -> Iterator[Ranks]:
        __tracebackhide__ = True
        probing = self._current_probing()
        with contextlib.ExitStack() as stack:
            if probing is not None and live.current is not None:
                held = probing.trials.resources
                if held.launcher is None:
                    with live.current.suspended():
                        held.prepare(needs_launcher=True)
            else:
                held = resources.RankResources(item, 0, require_gpu=self._require_gpu)
                stack.callback(held.close)
                held.prepare(needs_launcher=True)
                stack.enter_context(live.ordinary_run(self._open_workspace()))
                stack.callback(held.close)
            assert held.launcher is not None
            assert live.current is not None
            yield Ranks(held.launcher, live.current, functools.partial(self._carry_over, item))

    def _carry_over(self, item: pytest.Item) -> Carried:
        with _unobserved():
            if _imports_afresh(item):
                self._watching.name_patches(item, functools.partial(self._record_warning, item))
            return self._watching.carried(item, has_trial_seed=_has_trial_seed())

    def _record_warning(self, item: pytest.Item, message: warnings.WarningMessage) -> None:
        """Past any `pytest.warns` or `recwarn` of the test's."""
        if (probing := self._current_probing()) is not None:
            probing.trials.traces.warned.append(message)
        else:
            resources.record_warning(item, message)

    def _run_body_in_ranks(self, item: pytest.Item) -> None:
        __tracebackhide__ = True
        assert self._sending is not None
        with self.open(item) as ranks:
            self._sending.run(self._bodies[item.nodeid], ranks)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: Any) -> None:
        self._sending = sending.Sending(item) if item.nodeid in self._bodies else None
        has_own_code_here = internals.is_unittest(item) or bool(getattr(item, "fixturenames", None))
        is_watched = item.nodeid in self._with_ranks and has_own_code_here and not _has_trial_seed()
        if is_watched and _imports_afresh(item):
            with _unobserved():
                self._watching.begin_test(item)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_teardown(self) -> None:
        self._sending = None
        self._watching.end_test()

    @pytest.hookimpl(tryfirst=True, specname="pytest_fixture_setup")
    def pytest_fixture_setup_in_ranks(self, fixturedef: Any, request: Any) -> RankFixture | None:
        __tracebackhide__ = True
        if self._sending is None or fixturedef.scope != "function":
            return None
        if (fixture := self._sending.put_off(fixturedef, request)) is not None:
            internals.set_fixture_value(fixturedef, request, fixture)
        return fixture

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        is_for_ranks = internals.test_of(request).nodeid in self._with_ranks
        self._fixtures_running.append(fixturedef.argname)
        try:
            with self._watching.fixture(fixturedef, is_for_ranks=is_for_ranks):
                value = yield
        finally:
            self._fixtures_running.pop()
        if type(value) is RankFixture and self._fixtures_running:
            raise UsageError(
                f"the fixture {self._fixtures_running[-1]} runs in pytest's own process, where "
                f"{value.name} has no value. Take {value.name} as an argument, and not through "
                "getfixturevalue, so that it runs in each rank"
            )
        return value

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        __tracebackhide__ = True
        if pyfuncitem.nodeid not in self._bodies:
            return None
        self._run_body_in_ranks(pyfuncitem)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: Any) -> Generator[None]:
        """The seeds are watched inside `runtest`, since pytest-randomly's are no test's own."""
        __tracebackhide__ = True
        if item.nodeid in self._bodies and internals.is_unittest(item):
            # Bound, since pytest 8.0 finds the instance through it.
            item.obj = MethodType(lambda _: self._run_body_in_ranks(item), item.instance)
        elif item.nodeid in self._bodies or item.nodeid not in self._with_ranks:
            return (yield)
        run = item.runtest

        def run_watched() -> None:
            __tracebackhide__ = True
            with self._watching.body():
                run()

        item.runtest = run_watched
        try:
            return (yield)
        finally:
            del item.runtest

    @pytest.hookimpl(wrapper=True)
    def pytest_exception_interact(
        self, call: pytest.CallInfo[Any], report: pytest.TestReport
    ) -> Generator[None, None, None]:
        """Have --pdb stop where the rank raised, and not where its failure was passed on."""
        passed_on = call.excinfo
        failure = passed_on.value if passed_on else None
        if not isinstance(failure, RankFailure) or not failure._frames:
            return (yield)
        error = failure.results[failure.rank].exception or failure
        error = error.with_traceback(rebuilt_traceback(failure._frames))
        told, call.excinfo = report.longrepr, pytest.ExceptionInfo.from_exception(error)
        report.longrepr = (
            f"{told}\n\nThe debugger is in the frames of rank{failure.rank}. That process has "
            "ended, so its variables are copies, and its collectives can't be called."
        )
        try:
            return (yield)
        finally:
            report.longrepr, call.excinfo = told, passed_on


def _imports_afresh(item: pytest.Item) -> bool:
    """Whether its ranks lack pytest's patches, and have no initializer to make them again."""
    with contextlib.suppress(UsageError):  # a bad marker is refused when the ranks are wanted
        settings = parameters.rank_settings(item)
        return settings.start_method != "fork" and settings.initializer is None
    return False


def _has_trial_seed() -> bool:
    """Every run of a probed test has one but its first."""
    return live.current is not None and "random_seed" in live.current.probe.conditions


def _unobserved() -> contextlib.AbstractContextManager[object]:
    return live.current.probe.unobserved() if live.current else contextlib.nullcontext()
