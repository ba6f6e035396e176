"""In pytest's process: puts off the fixtures that run in the ranks, and sends a test there."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import pytest

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.in_ranks import builtin, running
from pytest_raceprobe.plugin.in_ranks.remote import Lender
from pytest_raceprobe.plugin.in_ranks.running import FixtureFunction, RankFixture, SentRequest
from pytest_raceprobe.ranks.api import Ranks
from pytest_raceprobe.ranks.worker import Job

_LENT_FIXTURES = ("record_property", "record_xml_attribute", "record_testsuite_property")
_LENT_TYPES = (pytest.Config, pytest.Cache, pytest.TempPathFactory)


def rank_itself(request: pytest.FixtureRequest, *, has_ranks: bool) -> RankFixture:
    __tracebackhide__ = True
    if has_ranks:
        return RankFixture(running.RANK, running.RANK)
    asking = internals.asked_by(request)
    who = f"the fixture {asking}" if asking else "this test"
    if "ranks" in request.fixturenames:
        advice = (
            "a test with the `ranks` fixture runs in pytest's own process. Drop that fixture to "
            "run the body in each rank, or take the rank in the function that ranks.spawn calls"
        )
    else:
        advice = "the test has no ranks. Mark it with @pytest.mark.ranks(2) to run it in each rank"
    raise UsageError(f"{who} needs `rank`, but {advice}")


class Sending:
    """For one run of one test."""

    def __init__(self, item: Any) -> None:
        self._item, self._lender = item, Lender()

    def put_off(self, definition: Any, request: pytest.FixtureRequest) -> RankFixture | None:
        """Return the fixture's value here, if it depends on `rank`."""
        __tracebackhide__ = True
        values = {name: request.getfixturevalue(name) for name in definition.argnames}
        if not any(type(value) is RankFixture for value in values.values()):
            return None
        name, function = definition.argname, definition.func
        plain = inspect.unwrap(function)
        if inspect.iscoroutinefunction(plain) or inspect.isasyncgenfunction(plain):
            raise UsageError(
                f"the fixture {name} is async and needs `rank`, but a rank can set up only plain "
                "fixtures. Make it a plain one, or await its work in the test's body"
            )
        is_method = inspect.ismethod(function) and isinstance(
            request.instance, type(function.__self__)
        )
        function = FixtureFunction(function.__func__ if is_method else function)
        return RankFixture(name, id(definition), function, self._all_as_sent(values), is_method)

    def _all_as_sent(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: self._as_sent(name, value) for name, value in values.items()}

    def _as_sent(self, name: str, value: Any) -> Any:
        lend, kind = self._lender.lend, type(value)
        if issubclass(kind, pytest.FixtureRequest):
            lookup = lambda name: self._as_sent(name, value.getfixturevalue(name))  # noqa: E731
            return SentRequest(lend(value), lend(lookup))
        if issubclass(kind, _LENT_TYPES) or name in _LENT_FIXTURES:
            if kind is pytest.TempPathFactory:
                value.getbasetemp()  # or each forked rank would make its own
            return lend(value)
        return _of_each_rank(name, value) or value

    def run(self, function: Callable[..., Any], ranks: Ranks) -> None:
        __tracebackhide__ = True
        item = self._item
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError("a test can't be a generator: none of its body would run")
        names = () if internals.is_unittest(item) else internals.argument_names(item)
        arguments = self._all_as_sent({name: item.funcargs[name] for name in names})
        takes_self = item.instance is not None and not isinstance(
            inspect.getattr_static(item.cls, item.originalname, None), staticmethod
        )
        fixtures = [value for value in item.funcargs.values() if type(value) is RankFixture]
        body = running.Body(function, _instance_to_send(item), takes_self, fixtures)
        ranks._run(
            Job(running.run_body, (body,), arguments),
            answer=self._lender.answer,
            tears_down=running.has_teardown(body, arguments),
        )


def _of_each_rank(name: str, value: Any) -> RankFixture | None:
    """Return a rank's own instance of a fixture of pytest's that concerns one process."""
    kind, arguments = type(value), {}
    function: Callable[..., Any]
    if kind is pytest.MonkeyPatch and name == "monkeypatch":
        function = builtin.monkeypatch
    elif kind is pytest.WarningsRecorder:
        function = internals.new_recwarn
    elif kind is pytest.LogCaptureFixture:
        function, arguments = internals.new_caplog, internals.caplog_arguments(value)
    elif kind is pytest.CaptureFixture:
        function, arguments = internals.new_capture, internals.capture_arguments(value)
    elif name == "subtests" and kind.__name__.lower() == "subtests":
        function = builtin.Subtests
    else:
        return None
    return RankFixture(name, kind.__name__, FixtureFunction(function), arguments)


def _instance_to_send(item: Any) -> object:
    if not internals.is_unittest(item):
        return item.instance
    # Without its way back to pytest, so that a failing subTest raises.
    instance = copy.copy(item.instance)
    for name in (item.name, "_asyncioTestContext", "_asyncioRunner"):
        vars(instance).pop(name, None)
    instance._outcome, instance._cleanups = None, []
    return instance
