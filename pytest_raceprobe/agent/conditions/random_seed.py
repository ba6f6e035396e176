"""Seeds the global random generators, so that a trial's draws can come again.

It always comes before the test's own seeding, which therefore wins. No library is imported for it.
"""

from __future__ import annotations

import sys
from _thread import get_ident

from pytest_raceprobe.agent.adapters import generators
from pytest_raceprobe.agent.adapters.generators import GENERATORS, SEEDS
from pytest_raceprobe.agent.conditions.condition import Condition
from pytest_raceprobe.agent.host import caller
from pytest_raceprobe.agent.session import state
from pytest_raceprobe.system import source
from pytest_raceprobe.system.patches import Patches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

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


def _seed_when_imported(seed: Callable[[], int], patches: Patches) -> None:
    def watch(name: str) -> None:
        patches.when_imported(name, lambda _: generators.seed(seed(), [name]))

    for name in GENERATORS:
        if name not in sys.modules:
            watch(name)


def _for_process(seed: int, name: str) -> int:
    """`main` has the seed as it's reported, so that a user can seed with it too."""
    if name == "main":
        return seed
    return (seed + int.from_bytes(name.encode(errors="replace"), "big") % (SEEDS - 5)) % SEEDS


def seed_early(seed: int, is_fork: bool) -> None:
    """In a child of multiprocessing, which imports the test's modules before it joins the trial."""
    global _early_seed
    _early_seed = seed
    generators.seed(seed, ["random"] if is_fork else GENERATORS)
    _seed_when_imported(lambda: seed, _early_patches)


def seed_again() -> None:
    """After we have made a fork of a server draw its own numbers."""
    if _early_seed is not None:
        generators.seed(_early_seed)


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
        from pytest_raceprobe.agent.accesses import peek  # here, since most children start none

        popen = peek.argument(caller(), "self")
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
            generators.seed(self._own(), generators.left_to_chance() if is_fork else GENERATORS)
        elif is_fork:
            generators.seed(
                self._own(), ["random"]
            )  # the others go on from the parent's state, as ever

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
