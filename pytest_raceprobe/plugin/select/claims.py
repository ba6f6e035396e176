"""What each test asks of --race-budget, by its past, its code and why it was chosen."""

import functools
import inspect
from collections.abc import Hashable, Mapping, Sequence
from types import CodeType, FunctionType
from typing import NamedTuple

import pytest

from pytest_raceprobe.report.history import Past

# Against 1 for a test with an average past. One that has flaked gets twice what any other can.
_FLAKED_WEIGHT, _MOST_WEIGHT, _LEAST_WEIGHT = 4.0, 2.0, 0.5
# Of a test that is nearer to an edit than most. Nearness is a guess, so the others keep some time.
_MOST_NEAR_WEIGHT = 20.0
_CONCURRENT_NAMES = frozenset(
    {"threading", "Thread", "Timer", "concurrent", "ThreadPoolExecutor", "ProcessPoolExecutor"}
    | {"multiprocessing", "Process", "Pool", "fork", "spawn", "subprocess", "Popen", "asyncio"}
)
_HELPERS_DEEP = 3


class Claim(NamedTuple):
    """What one test asks of the budget."""

    weight: float = 1.0
    is_concurrent: bool = True  # a guess
    seconds: float | None = None  # of one trial, as recorded
    is_optional: bool = False  # it needn't run at all, if there's no time

    @property
    def is_pressing(self) -> bool:
        """Whether it's to be probed even if the others then get only their one trial."""
        return self.weight > _MOST_WEIGHT


class Record(NamedTuple):
    """What the budget needs of a test's past. Plain values, since workers are sent it."""

    has_flaked: bool = False
    trials: int = 0
    used_its_time: bool | None = None
    seconds: float | None = None

    @classmethod
    def of(cls, past: Past) -> "Record":
        return cls(bool(past.known), past.trials, past.used_its_time, past.seconds)


def claims(
    tests: Sequence[pytest.Item],
    records: Mapping[str, Record],
    durations: Mapping[pytest.Item, float],
    optional: Mapping[pytest.Item, int],
) -> list[Claim]:
    """More for a test that has flaked, and for one that has had fewer trials than most.

    `optional` tests come with their remoteness from an edit. The nearest have about as much
    weight as the rest of them, and the other tests at least as much as all of them.
    """
    steps = [optional[test] for test in tests if test in optional]
    fewest_steps = min(steps, default=0)
    nearest = steps.count(fewest_steps)
    near_weight = min(_MOST_NEAR_WEIGHT, (len(steps) - nearest) / max(1, nearest))
    extras = len(steps) + nearest * max(0.0, near_weight - 1)
    required = max(1, len(tests) - len(steps))
    least_weight = max(_FLAKED_WEIGHT, near_weight, extras / required) if steps else 0.0
    own = [records.get(test.nodeid, Record()) for test in tests]
    # A test that stopped early had all the trials that it needed.
    wanting = [one.trials for one in own if one.used_its_time is not False]
    average = sum(wanting) / max(1, len(wanting))
    guesses: dict[object, bool] = {}
    found = []
    for test, record in zip(tests, own, strict=True):
        weight = min(_MOST_WEIGHT, max(_LEAST_WEIGHT, (average + 1) / (record.trials + 1)))
        key = function_of(test)
        if key not in guesses:
            guesses[key] = _looks_concurrent(test)
        is_concurrent = guesses[key] if record.used_its_time is None else record.used_its_time
        if record.has_flaked:
            weight, is_concurrent = _FLAKED_WEIGHT, True
        if test not in optional:
            weight = max(weight, least_weight)
        elif optional[test] == fewest_steps and near_weight > 1:
            weight, is_concurrent = max(weight, near_weight), True
        seconds = durations.get(test) if record.seconds is None else record.seconds
        found.append(Claim(weight, is_concurrent, seconds, test in optional))
    return found


def function_of(test: pytest.Item) -> Hashable:
    return test.parent, getattr(test, "originalname", test.name)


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
