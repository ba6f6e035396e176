"""Seeds, saves and restores the global random generators of `random`, NumPy, torch and trio."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

SEEDS = 2**32  # as many as NumPy takes
# Each generator by its module: its attribute, and how to seed, save and restore it. Not the
# module's functions, which a test may have mocked, nor torch.manual_seed, which reaches for CUDA.
GENERATORS = {
    "random": ("_inst", "seed", "getstate", "setstate"),
    "numpy.random.mtrand": ("_rand", "seed", "get_state", "set_state"),
    "torch": ("default_generator", "manual_seed", "get_state", "set_state"),
    "trio._core._run": ("_r", "seed", "getstate", "setstate"),  # it shuffles the ready tasks
}
_SEED, _SAVE, _RESTORE = 1, 2, 3


def _call(module: str, action: int, *args: Any) -> Any:
    names = GENERATORS[module]
    generator = getattr(sys.modules.get(module), names[0], None)
    # The module may be half imported, or another of that name.
    method = getattr(generator, names[action], None)
    return None if method is None else method(*args)


def seed(value: int, modules: Iterable[str] = GENERATORS) -> None:
    for module in modules:
        _call(module, _SEED, value)


def left_to_chance() -> list[str]:
    """List the generators that a fork doesn't take over seeded. `random` is always one."""
    numpy = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
    torch = getattr(sys.modules.get("torch"), "default_generator", None)
    is_unseeded = {
        "random": True,
        "numpy.random.mtrand": getattr(getattr(numpy, "_bit_generator", None), "seed_seq", None),
        "torch": type(first := torch and torch.initial_seed()) is int and first >= SEEDS,
    }
    return [module for module in GENERATORS if is_unseeded.get(module)]


def save() -> dict[str, Any]:
    """Return the states of the generators that are imported."""
    states = {module: _call(module, _SAVE) for module in GENERATORS}
    return {module: saved for module, saved in states.items() if saved is not None}


def restore(states: dict[str, Any]) -> None:
    for module, saved in states.items():
        _call(module, _RESTORE, saved)
