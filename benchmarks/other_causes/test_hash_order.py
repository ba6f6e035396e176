"""No race at all: the test assumes that one name never comes first in a set of strings.

That holds or fails for a whole interpreter, by its hash seed, so repeating the test in one process
gives all passes or all failures. The right cause is the hash seed.

Source: the unordered-collection class in Gruber et al. (ICST 2021)
Cause: hash_seed
"""

HOOKS = {"seed", "load", "shard", "shuffle", "batch", "pin", "step", "log", "save", "close"}


def test_racy():
    assert next(iter(HOOKS)) != "close"


def test_fixed():
    assert min(HOOKS) != "close"
