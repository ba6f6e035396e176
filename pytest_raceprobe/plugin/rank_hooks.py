"""Gives a test its ranks: through the fixture, or by running its body in each of them."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from types import MethodType
from typing import Any

import pytest

from pytest_raceprobe.execution import live
from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.probing import Probing
from pytest_raceprobe.plugin.ranks import resources
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.ranks.api import Ranks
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

    def find_bodies(self, items: Iterable[pytest.Item]) -> None:
        self._bodies = {
            item.nodeid: item.function  # type: ignore[attr-defined]
            for item in items
            if resources.runs_in_every_rank(item)
        }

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
            yield Ranks(held.launcher, live.current)

    def _run_body_in_ranks(self, item: pytest.Item) -> None:
        __tracebackhide__ = True
        with self.open(item) as ranks:
            resources.run_body_in_ranks(item, self._bodies[item.nodeid], ranks)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        __tracebackhide__ = True
        if pyfuncitem.nodeid not in self._bodies:
            return None
        self._run_body_in_ranks(pyfuncitem)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: Any) -> None:
        if item.nodeid in self._bodies and internals.is_unittest(item):
            # Bound, since pytest 8.0 finds the instance through it.
            item.obj = MethodType(lambda _: self._run_body_in_ranks(item), item.instance)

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
