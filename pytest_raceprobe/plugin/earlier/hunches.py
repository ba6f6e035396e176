"""Guesses which tests share state with another, by the names in their code. Only a run can tell."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType

import pytest

from pytest_raceprobe.plugin import internals
from pytest_raceprobe.system import source
from pytest_raceprobe.system.attributes import stored

_MOST = 8
_DEPTH = 3  # of the calls that are followed


def likeliest(item: pytest.Item, others: Sequence[pytest.Item]) -> list[pytest.Item]:
    """Rank a few of many tests: a word that they share with `item` counts more if it's rare."""
    if len(others) <= _MOST:
        return []
    ours = _words_of_test(item)
    shared = {test: ours & _words_of_test(test) for test in others}
    users = Counter(word for words in shared.values() for word in words)
    scores = {test: sum(1 / users[word] for word in words) for test, words in shared.items()}
    return sorted(filter(scores.get, reversed(others)), key=lambda test: -scores[test])[:_MOST]


def _words_of_test(item: pytest.Item) -> frozenset[str]:
    functions = [getattr(item, "function", None)]
    for name in getattr(item, "fixturenames", ()):
        functions += internals.fixtures_in_effect(item, name)
    return frozenset().union(*(_words_of(one, _DEPTH) for one in functions))


def _words_of(value: object, depth: int) -> frozenset[str]:
    for wrapper in ("__func__", "__wrapped__"):
        value = stored(value, wrapper, value)
    return _words_of_function(value, depth) if type(value) is FunctionType else frozenset()


@functools.cache
def _words_of_function(function: FunctionType, depth: int) -> frozenset[str]:
    """Gather the words of a function of the project's own, and of those that it may call."""
    if source.classify(function.__code__.co_filename, (), ()) != source.OWN:
        return frozenset()
    words = frozenset(_words_in(function.__code__))
    named = [function.__globals__[word] for word in words & function.__globals__.keys() if depth]
    named += [stored(owner, word) for owner in named for word in words]
    return words.union(*(_words_of(one, depth - 1) for one in named if one is not None))


def _words_in(code: CodeType) -> Iterator[str]:
    yield from filter(str.isidentifier, code.co_names)  # not those of pytest's rewritten asserts
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _words_in(constant)
        elif type(constant) is str:
            yield constant
