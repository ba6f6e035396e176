"""Shares --race-budget among the tests that this process will probe.

Tests run one after another, so time goes back only to later ones. For an early test to gain
too, we guess which of the later ones have no concurrency and will stop early. A wrong guess moves
time, and never changes a verdict.
"""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import NamedTuple

import pytest

from pytest_raceprobe.report.history import Past
from pytest_raceprobe.system.clock import now

# Against 1 for a test with an average past. One that has flaked gets twice what any other can.
_FLAKED_WEIGHT, _MOST_WEIGHT, _LEAST_WEIGHT = 4.0, 2.0, 0.5
# In case tests that look sequential aren't, time is kept for this part of them, but never more
# than half as much as the others get.
_CAUTION, _MOST_CAUTION = 0.1, 0.5
_CONCURRENT_NAMES = frozenset(
    {"threading", "Thread", "Timer", "concurrent", "ThreadPoolExecutor", "ProcessPoolExecutor"}
    | {"multiprocessing", "Process", "Pool", "fork", "spawn", "subprocess", "Popen", "asyncio"}
)
_HELPERS_DEEP = 3


class Claim(NamedTuple):
    """What one test asks of the budget."""

    weight: float = 1.0
    is_concurrent: bool = True  # a guess


@dataclass
class _TestKind:
    """The tests that look concurrent, or those that don't."""

    tests_left: float = 0.0
    weight_left: float = 0.0
    finished: int = 0
    used_it_all: int = 0
    seconds_of_the_rest: float = 0.0

    def demand(self, prior: float) -> tuple[float, float]:
        """Of those to come: the weight that will use all it gets, and the seconds of the others."""
        part = (self.used_it_all + prior) / (self.finished + 1)
        each = self.seconds_of_the_rest / max(1, self.finished - self.used_it_all)
        return part * max(0.0, self.weight_left), (1 - part) * max(0.0, self.tests_left) * each


class Budget:
    """Gives each test its part of the time that is left."""

    def __init__(
        self,
        seconds: float,
        claims: Mapping[pytest.Item, Claim],
        workers: int = 1,
        batch_of: Callable[[pytest.Item], Hashable] = id,
    ) -> None:
        """A worker isn't told ahead which items it will get. It expects an even part of them,
        and the whole of any batch that it has begun."""
        self._seconds, self._claims, self._batch_of = seconds, claims, batch_of
        self._kinds = {True: _TestKind(), False: _TestKind()}
        self._left_in_batch: Counter[Hashable] = Counter(map(batch_of, claims))
        for claim in claims.values():
            self._kinds[claim.is_concurrent].tests_left += 1 / workers
            self._kinds[claim.is_concurrent].weight_left += claim.weight / workers
        self._most_caution = _MOST_CAUTION * self._kinds[True].weight_left
        self._ends: float | None = None
        self._began = 0.0

    def take(self, item: pytest.Item) -> float:
        """The seconds for this item."""
        self._began = now()
        self._ends = self._ends or self._began + self._seconds
        left = max(0.0, self._ends - self._began)
        weight, is_concurrent = self._claims[item]
        concurrent, sequential = self._kinds[True], self._kinds[False]
        self._kinds[is_concurrent].tests_left -= 1
        self._kinds[is_concurrent].weight_left -= weight
        self._left_in_batch[self._batch_of(item)] -= 1
        expected = max(0.0, concurrent.tests_left) + max(0.0, sequential.tests_left)
        unexpected = max(0.0, self._left_in_batch[self._batch_of(item)] - expected)

        everyone = max(0.0, concurrent.weight_left) + max(0.0, sequential.weight_left)
        even = left * weight / (weight + everyone + unexpected)
        rivals, seconds = concurrent.demand(prior=1)
        # If this one looks sequential and needs the time, so may its like.
        hidden_rivals, more_seconds = sequential.demand(prior=0 if is_concurrent else 1)
        caution = min(_CAUTION * sequential.weight_left, self._most_caution)
        rivals += max(hidden_rivals, caution) + unexpected
        return max(even, (left - seconds - more_seconds) * weight / (weight + rivals))

    def settle(self, item: pytest.Item, *, used_it_all: bool) -> None:
        kind = self._kinds[self._claims[item].is_concurrent]
        kind.finished += 1
        kind.used_it_all += used_it_all
        kind.seconds_of_the_rest += 0 if used_it_all else now() - self._began


class Record(NamedTuple):
    """What the budget needs of a test's past. Plain values, since workers are sent it."""

    has_flaked: bool = False
    trials: int = 0
    used_its_time: bool | None = None

    @classmethod
    def of(cls, past: Past) -> "Record":
        return cls(bool(past.known), past.trials, past.used_its_time)


def claims(tests: Sequence[pytest.Item], records: Mapping[str, Record]) -> list[Claim]:
    """More for a test that has flaked, and for one that has had fewer trials than most."""
    own = [records.get(test.nodeid, Record()) for test in tests]
    # A test that stopped early had all the trials that it needed.
    wanting = [one.trials for one in own if one.used_its_time is not False]
    average = sum(wanting) / max(1, len(wanting))
    guesses: dict[object, bool] = {}
    found = []
    for test, record in zip(tests, own, strict=True):
        weight = min(_MOST_WEIGHT, max(_LEAST_WEIGHT, (average + 1) / (record.trials + 1)))
        key = (test.parent, getattr(test, "originalname", test.name))
        if key not in guesses:
            guesses[key] = _looks_concurrent(test)
        is_concurrent = guesses[key] if record.used_its_time is None else record.used_its_time
        found.append(Claim(_FLAKED_WEIGHT) if record.has_flaked else Claim(weight, is_concurrent))
    return found


def _looks_concurrent(test: pytest.Item) -> bool:
    if not isinstance(test, pytest.Function):
        return False
    if any(marker.name in ("raceprobe", "ranks") for marker in test.iter_markers()):
        return True
    function = inspect.unwrap(test.function)
    if "ranks" in test.fixturenames or inspect.iscoroutinefunction(function):
        return True
    level = [function, getattr(test.cls, "setUp", None)]
    seen: set[FunctionType] = set()
    for _ in range(_HELPERS_DEEP + 1):
        functions = {one for value in level for one in _functions(value)} - seen
        seen |= functions
        names = {one: _names(one.__code__) for one in functions}
        if any(used & _CONCURRENT_NAMES for used in names.values()):
            return True
        level = [one.__globals__.get(name) for one, used in names.items() for name in used]
        level += [inspect.getattr_static(test.cls, name, None) for name in names.get(function, ())]
    return False


def _functions(value: object) -> list[FunctionType]:
    """Itself, or a class's methods. By `type`, since `isinstance` would wake a lazy proxy."""
    members = vars(value).values() if issubclass(type(value), type) else [value]
    return [member for member in members if type(member) is FunctionType]


@functools.cache
def _names(code: CodeType) -> frozenset[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(code.co_names).union(*inner)
