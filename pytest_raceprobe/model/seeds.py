"""Which trials are natural, each trial's seed, and each worker's share of them."""

import hashlib
import itertools
from collections.abc import Iterable
from typing import NamedTuple

NATURAL_EVERY = 5
_OPEN_ENDED_STRIDE = 10**9


def seed_for(seed: int, test: str, *parts: object) -> int:
    digest = hashlib.blake2b(ascii((seed, test, *parts)).encode(), digest_size=7).digest()
    return int.from_bytes(digest, "little")


def is_natural(seed: int, test: str, index: int) -> bool:
    """A seeded place in each five, so that no period in the test can line up with ours."""
    block, place = divmod(index, NATURAL_EVERY)
    return place == (seed_for(seed, test, "natural", block) % NATURAL_EVERY if block else 0)


class Part(NamedTuple):
    """The `number`-th of `of` parts of a test's trials, counted from 0."""

    number: int = 0
    of: int = 1

    def split(self, inner: "Part") -> "Part":
        return Part(self.number * inner.of + inner.number, self.of * inner.of)

    def span(self, trials: int) -> range:
        """Rounds up, so that with few trials it's the first parts that have any."""
        start, stop = (-(-trials * number // self.of) for number in (self.number, self.number + 1))
        return range(start, stop)

    def size(self, trials: int | None) -> int | None:
        return None if trials is None else len(self.span(trials))

    def indexes(self, trials: int | None) -> Iterable[int]:
        if trials is None:
            return itertools.count(self.number * _OPEN_ENDED_STRIDE)
        return self.span(trials)
