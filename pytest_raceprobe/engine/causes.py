"""What to say of a cause that is no order, and how it's usually cured."""

from collections.abc import Mapping

from pytest_raceprobe.model.schedule import ConditionValue

_SENTENCES = {
    "hash_seed": "the order of a set, which differs with each interpreter's hash seed, decides it",
    "random_seed": "what it draws from a global generator (random, NumPy or torch) decides it",
}
_CURES = {
    "hash_seed": "walk sorted(...) where the order of a set matters. A fixed seed only hides it",
    "random_seed": "seed the generator in the test, or make the test hold for every draw",
}


def sentences(conditions: Mapping[str, ConditionValue]) -> list[str]:
    return [_SENTENCES[kind] for kind in conditions if kind in _SENTENCES]


def cures(conditions: Mapping[str, ConditionValue]) -> list[str]:
    return [_CURES[kind] for kind in conditions if kind in _CURES]
