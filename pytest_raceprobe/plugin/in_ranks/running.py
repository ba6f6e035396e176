"""In a rank: sets up the fixtures that run there, calls the test's body, and tears them down."""

import contextlib
import functools
import inspect
import pkgutil
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, NamedTuple

from pytest_raceprobe.plugin.in_ranks.remote import borrowed
from pytest_raceprobe.ranks import inside

RANK = "rank"


@dataclass(frozen=True, repr=False)
class RankFixture:
    """What a fixture that runs in the ranks has for its value in pytest's process."""

    name: str
    key: object  # one fixture is set up once, however often it has been pickled
    function: Any = None  # None for `rank` itself
    arguments: Mapping[str, Any] = field(default_factory=dict)
    is_method: bool = False

    def __repr__(self) -> str:
        return f"<the fixture {self.name}, which has a value only in a rank>"

    def parts_to_send(self) -> dict[str, Any]:
        """Name them, for the error if one can't be pickled."""
        used = {f"{name}, which {self.name} uses,": one for name, one in self.arguments.items()}
        return {**used, f"the fixture {self.name}": getattr(self.function, "function", None)}


class FixtureFunction:
    """Is pickled by its name, so that it shares its module's variables with the test's body."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __reduce__(self) -> tuple[Any, ...]:
        name = f"{self.function.__module__}:{getattr(self.function, '__qualname__', '')}"
        with contextlib.suppress(AttributeError, ImportError, ValueError):
            if _undecorated(name).function is self.function:
                return _undecorated, (name,)
        return FixtureFunction, (self.function,)


def _undecorated(name: str) -> FixtureFunction:
    """Find the function beneath a `@pytest.fixture`."""
    module, _, path = name.partition(":")
    owner, _, last = path.rpartition(".")
    found = inspect.getattr_static(pkgutil.resolve_name(f"{module}:{owner}"), last)
    return FixtureFunction(found.__wrapped__)


class SentRequest(NamedTuple):
    """A `request` on its way to a rank. Both are lent."""

    request: Any
    get_fixture_value: Any


class Body(NamedTuple):
    """All that a rank needs to run one test."""

    function: Callable[..., Any]
    instance: object
    takes_self: bool
    fixtures: Sequence[RankFixture]  # in pytest's order, with those that no argument names

    def parts_to_send(self) -> dict[str, Any]:
        fixtures = {fixture.name: fixture for fixture in self.fixtures}
        return {"self": self.instance, **fixtures, "the test": self.function}


class _Request:
    """`request` in a rank. All but its fixtures and finalizers are those of pytest's process."""

    def __init__(self, sent: SentRequest, fixtures: "_Fixtures", owner: str) -> None:
        self._sent, self._fixtures, self._owner = sent, fixtures, owner
        self.instance = fixtures.instance

    def __getattr__(self, name: str) -> Any:
        __tracebackhide__ = True
        return getattr(borrowed(self._sent.request), name)

    def addfinalizer(self, finalizer: Callable[[], object]) -> None:
        self._fixtures.finalizers.append((self._owner, finalizer))

    def getfixturevalue(self, argname: str) -> Any:
        __tracebackhide__ = True
        return self._fixtures.resolve(borrowed(self._sent.get_fixture_value)(argname), self._owner)


class _Fixtures:
    """Those of one test in one rank."""

    def __init__(self, rank: int, instance: object, rank_side: inside.Inside) -> None:
        self.instance, self._inside = instance, rank_side
        self._values: dict[object, Any] = {RANK: rank}
        self.finalizers: list[tuple[str, Callable[[], object]]] = []  # with whose each is

    def resolve(self, value: Any, owner: str) -> Any:
        __tracebackhide__ = True
        if type(value) is SentRequest:
            return _Request(value, self, owner)
        if type(value) is not RankFixture:
            return borrowed(value)
        if value.key not in self._values:
            self._values[value.key] = self._set_up(value)
        return self._values[value.key]

    def _set_up(self, fixture: RankFixture) -> Any:
        __tracebackhide__ = True
        owner = f"the fixture {fixture.name}"
        arguments = {name: self.resolve(one, owner) for name, one in fixture.arguments.items()}
        function = fixture.function.function
        function = MethodType(function, self.instance) if fixture.is_method else function
        outer, self._inside.doing = self._inside.doing, f"the set-up of {owner}"
        value = function(**arguments)
        if inspect.isgeneratorfunction(function):
            generator, value = value, _first_value(value, owner)
            self.finalizers.append((owner, functools.partial(_finish, generator, owner)))
        self._inside.doing = outer
        return value

    def tear_down(self) -> None:
        """Call every finalizer, and then raise the first of their errors."""
        __tracebackhide__ = True
        errors: list[tuple[str, BaseException]] = []
        while self.finalizers:
            owner, finalizer = self.finalizers.pop()
            try:
                finalizer()
            except BaseException as error:
                errors.append((owner, error))
        if errors:
            self._inside.doing = f"the teardown of {errors[0][0]}"
            raise errors[0][1]


def _first_value(generator: Generator[Any], owner: str) -> Any:
    __tracebackhide__ = True
    for value in generator:
        return value
    raise ValueError(f"{owner} didn't yield a value")


def _finish(generator: Generator[Any], owner: str) -> None:
    __tracebackhide__ = True
    for _ in generator:
        raise ValueError(f"{owner} has more than one yield")


def run_body(rank: int, body: Body, /, **sent: Any) -> None:
    __tracebackhide__ = True
    rank_side = inside.current
    assert rank_side is not None
    fixtures = _Fixtures(rank, body.instance, rank_side)
    if has_teardown(body, sent):
        rank_side.tear_down = fixtures.tear_down
        rank_side.outlive_dismissal()
    for fixture in body.fixtures:
        fixtures.resolve(fixture, "the test")
    arguments = {name: fixtures.resolve(value, "the test") for name, value in sent.items()}
    with rank_side.interruptible():
        returned = body.function(*[body.instance] * body.takes_self, **arguments)
        if inspect.iscoroutine(returned):
            import asyncio

            asyncio.run(returned)
    fixtures.tear_down()


def has_teardown(body: Body, arguments: Mapping[str, Any]) -> bool:
    return any(
        type(value) is SentRequest or (type(value) is RankFixture and value.key != RANK)
        for value in (*body.fixtures, *arguments.values())
    )
