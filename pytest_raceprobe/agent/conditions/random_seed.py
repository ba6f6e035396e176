"""Seeds the global generators of `random`, NumPy and torch, so that a trial's draws can come again.

It always comes before the test's own seeding, which therefore wins. No library is imported for it.
"""

from __future__ import annotations

import sys
from _thread import get_ident

from pytest_raceprobe.agent import source, state
from pytest_raceprobe.agent.conditions.condition import Condition
from pytest_raceprobe.agent.patches import Patches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

SEEDS = 2**32  # as many as NumPy takes
# Each generator by its module: its attribute, and how to seed, save and restore it. Not the
# module's functions, which a test may have mocked, nor torch.manual_seed, which reaches for CUDA.
_GENERATORS = {
    "random": ("_inst", "seed", "getstate", "setstate"),
    "numpy.random.mtrand": ("_rand", "seed", "get_state", "set_state"),
    "torch": ("default_generator", "manual_seed", "get_state", "set_state"),
}
_SEED, _SAVE, _RESTORE = 1, 2, 3
# It runs before the child has its parent's sys.path.
_EARLY = """import sys
sys.path.insert(0, {home!r})
try:
    from {module} import seed_early
finally:
    del sys.path[0]
seed_early({seed}, {is_fork})"""

_early_patches = Patches()
_early_seed: int | None = None


def _call(module: str, action: int, *args: Any) -> Any:
    names = _GENERATORS[module]
    generator = getattr(sys.modules.get(module), names[0], None)
    # The module may be half imported, or another of that name.
    method = getattr(generator, names[action], None)
    return None if method is None else method(*args)


def _seed(seed: int, modules: Iterable[str] = _GENERATORS) -> None:
    for module in modules:
        _call(module, _SEED, seed)


def _seed_when_imported(seed: Callable[[], int], patches: Patches) -> None:
    def watch(name: str) -> None:
        patches.when_imported(name, lambda _: _seed(seed(), [name]))

    for name in _GENERATORS:
        if name not in sys.modules:
            watch(name)


def _for_process(seed: int, name: str) -> int:
    """`main` has the seed as it's reported, so that a user can seed with it too."""
    if name == "main":
        return seed
    return (seed + int.from_bytes(name.encode(errors="replace"), "big") % (SEEDS - 5)) % SEEDS


def _left_to_chance() -> list[str]:
    """The generators that a fork doesn't take over seeded. `random` seeds itself anew in each."""
    numpy = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
    torch = getattr(sys.modules.get("torch"), "default_generator", None)
    is_unseeded = {
        "random": True,
        "numpy.random.mtrand": getattr(getattr(numpy, "_bit_generator", None), "seed_seq", None),
        "torch": type(seed := torch and torch.initial_seed()) is int and seed >= SEEDS,
    }
    return [module for module in _GENERATORS if is_unseeded[module]]


def save() -> dict[str, Any]:
    """The states of the generators that are imported."""
    states = {module: _call(module, _SAVE) for module in _GENERATORS}
    return {module: saved for module, saved in states.items() if saved is not None}


def restore(states: dict[str, Any]) -> None:
    for module, saved in states.items():
        _call(module, _RESTORE, saved)


def seed_early(seed: int, is_fork: bool) -> None:
    """In a child of multiprocessing, which imports the test's modules before it joins the trial."""
    global _early_seed
    _early_seed = seed
    _seed(seed, ["random"] if is_fork else _GENERATORS)
    _seed_when_imported(lambda: seed, _early_patches)


def seed_again() -> None:
    """After we have made a fork of a server draw its own numbers."""
    if _early_seed is not None:
        _seed(_early_seed)


class _EarlySeeding:
    """Rides in the first thing that a child of multiprocessing unpickles."""

    def __init__(self, seed: int, is_fork: bool) -> None:
        home = source.PACKAGE_DIR.rstrip("/").rpartition("/")[0]
        self._program = _EARLY.format(home=home, module=__name__, seed=seed, is_fork=is_fork)

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (self._program, {})


def _around_preparation(prepare: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
    __tracebackhide__ = True
    data, probe = prepare(name), state.probe
    child = probe.forking.get(get_ident()) if probe is not None else None
    if probe is not None and child and (seed := probe.conditions.get(RandomSeed.kind)) is not None:
        popen = sys._getframe(2).f_locals.get("self")
        is_fork = getattr(popen, "method", None) != "spawn"
        data["raceprobe"] = _EarlySeeding(_for_process(seed, child[0]), is_fork)
    return data


class RandomSeed(Condition):
    """Each new process gets a seed of its own, from the trial's seed and its name.

    Older ones are left alone: ranks that a fixture seeded alike must stay in step.
    """

    kind = "random_seed"

    def _own(self) -> int:
        return _for_process(self.value, self.probe.process)

    def begin(self, *, is_fork: bool) -> None:
        probe = self.probe
        _early_patches.undo()
        if self.value is None:
            return
        if probe.process == "main":
            _seed(self._own(), _left_to_chance() if is_fork else _GENERATORS)
        elif is_fork:
            _seed(self._own(), ["random"])  # the others go on from the parent's state, as ever

    def attach(self) -> None:
        probe = self.probe
        if self.value is None:
            return
        if probe.supervises or probe.is_new:
            _seed_when_imported(self._own, probe.patches)
        probe.patches.when_imported(
            "multiprocessing.spawn",
            lambda spawn: probe.patches.wrap(spawn, "get_preparation_data", _around_preparation),
        )
