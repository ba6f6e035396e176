"""Tells whether some code has seeded a global generator, or has only drawn from it.

Each generator gets a mark that changes no number, and that any way of seeding it wipes out.
"""

import _random
import random
import secrets
import sys
from collections.abc import Callable
from typing import Any, Protocol

from pytest_raceprobe.system.patches import Patches


class _Mark(Protocol):
    @property
    def is_wiped(self) -> bool: ...

    def remove(self) -> None: ...


class _Counting(_random.Random):
    """Comes between `random.Random` and its base class, to which all seeding goes in the end."""

    seedings = 0

    def seed(self, value: Any = None, /) -> None:
        _Counting.seedings += value is not None
        super().seed(value)


class _CountedRandom(random.Random, _Counting):
    """The class of `random`'s own generator while it's marked."""


class _RandomMark:
    def __init__(self, module: Any) -> None:
        self._generator, self._seedings = module._inst, _Counting.seedings
        self._class = type(self._generator)
        if self._class is random.Random:
            self._generator.__class__ = _CountedRandom

    @property
    def is_wiped(self) -> bool:
        return _Counting.seedings > self._seedings

    def remove(self) -> None:
        self._generator.__class__ = self._class


class _NumPyMark:
    """A new bit generator in the same state. To seed one is to drop its `seed_seq`."""

    def __init__(self, module: Any) -> None:
        self._module, self._earlier = module, module.get_bit_generator()
        self._marked = type(self._earlier)()
        self._swap_in(self._marked)

    def _swap_in(self, bit_generator: Any) -> None:
        state = self._module.get_state(legacy=False)
        self._module.set_bit_generator(bit_generator)
        self._module.set_state(state)

    @property
    def is_wiped(self) -> bool:
        is_replaced = self._module.get_bit_generator() is not self._marked
        return is_replaced or self._marked.seed_seq is None

    def remove(self) -> None:
        if not self.is_wiped:
            self._swap_in(self._earlier)


class _TorchMark:
    """Another `initial_seed`, with which its state begins and on which no draw depends."""

    def __init__(self, torch: Any) -> None:
        self._generator = torch.default_generator
        self._earlier, self._mark = self._generator.initial_seed(), secrets.randbits(63)
        self._name_seed(self._mark)

    def _name_seed(self, seed: int) -> None:
        state = self._generator.get_state()
        for place, byte in enumerate(seed.to_bytes(8, sys.byteorder)):
            state[place].fill_(byte)
        self._generator.set_state(state)

    @property
    def is_wiped(self) -> bool:
        return bool(self._generator.initial_seed() != self._mark)

    def remove(self) -> None:
        if not self.is_wiped:
            self._name_seed(self._earlier)


_MARKS: dict[str, Callable[[Any], _Mark]] = {
    "random": _RandomMark,
    "numpy.random.mtrand": _NumPyMark,
    "torch": _TorchMark,
}


class SeedWatch:
    """Watches from its making until `close`, also a generator that is imported meanwhile."""

    def __init__(self) -> None:
        self._marks: dict[str, _Mark] = {}
        self._imports = Patches()
        for name in _MARKS:
            self._imports.when_imported(name, self._mark)

    def _mark(self, module: Any) -> None:
        try:
            self._marks[module.__name__] = _MARKS[module.__name__](module)
        except (AttributeError, TypeError):
            return  # a test's stand-in for the library, or a NumPy from before 1.25

    @property
    def seeded(self) -> set[str]:
        """The modules of the generators that have been."""
        return {name for name, mark in self._marks.items() if mark.is_wiped}

    def close(self) -> None:
        self._imports.undo()
        for mark in self._marks.values():
            mark.remove()
