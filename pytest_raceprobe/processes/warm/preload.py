"""Imports once, in an interpreter that will be forked, what is safe for its children to share.

An import is rehearsed in a fork that's thrown away. One that does anything that differs from
process to process, or that a fork would share or lose, is left for each child to make.
"""

import contextlib
import importlib
import importlib.util
import os
import pickle
import pkgutil
import random
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

from pytest_raceprobe import agent
from pytest_raceprobe.processes.warm import fork_safety, variables
from pytest_raceprobe.system import source

# Known to be safe to share, except that parts of torch start CUDA's driver.
_TRUSTED = ("torch", "numpy", "pytest", "_pytest", "pytest_raceprobe")
# A call from one of these counts as its caller's.
_WRAPPERS = ("os", "collections.abc", "uuid", "secrets", "random", "tempfile", "pathlib")


class Rehearsal(NamedTuple):
    """What a throwaway fork found as it imported some modules in turn."""

    clean: int  # how many of them came before the first that can't be shared
    trusted: list[str]  # the trusted modules which that one imported, outermost first


def preload(names: Iterable[str]) -> set[str]:
    """Returns the environment variables that the imports read."""
    # All of the agent, which otherwise loads what only provoked trials need in each child anew.
    parts = pkgutil.walk_packages(agent.__path__, f"{agent.__name__}.")
    names, read = (
        list(dict.fromkeys([*names, *(part.name for part in parts if ".boot" not in part.name)])),
        set[str](),
    )
    with variables.watching(read.add):
        import_shareable(names)
    fork_safety.get_ready_to_fork()
    return read


def import_shareable(names: Sequence[str]) -> None:
    _import_trusted(list(filter(_is_trusted, names)))
    for name in names:
        if not _is_trusted(name) and _is_next(name, names) and _can_be_shared(name):
            _import(name)


def is_the_projects(name: str) -> bool:
    """Whether a module's package is anything but an installed one."""
    try:
        spec = importlib.util.find_spec(name.partition(".")[0])
    except (ImportError, ValueError):
        return True
    if spec is None or _is_trusted(name):
        return spec is None
    return not source.is_installed(spec.origin or "".join(spec.submodule_search_locations or ()))


def _is_trusted(name: str) -> bool:
    package = name.partition(".")[0]
    return package in _TRUSTED or package in sys.stdlib_module_names


def _import(name: str) -> None:
    with contextlib.suppress(Exception):  # the child's own import will say what's wrong
        importlib.import_module(name)


def _is_next(name: str, names: Sequence[str]) -> bool:
    """Not if it's loaded or missing, or if its package has had its turn and was refused."""
    package = name.rpartition(".")[0]
    if name in sys.modules:
        return False
    if package and package not in sys.modules:
        return package not in names[: names.index(name)]
    try:
        return importlib.util.find_spec(name) is not None
    except (ImportError, ValueError):
        return False


def _import_trusted(names: list[str]) -> None:
    """Of one that starts the driver, as torch's test harness does, all that it imports but that."""
    if any(name.partition(".")[0] == "torch" for name in names):
        _import("torch")
    refused: set[str] = set()
    while names := [name for name in names if name not in sys.modules and name not in refused]:
        found = Rehearsal(len(names), [])
        if fork_safety.is_built_for_cuda():
            found = _rehearse(names, is_strict=False)
        for name in names[: found.clean]:
            _import(name)
        refused.update(names[: found.clean + 1])
        names = found.trusted + names[found.clean :]


def _can_be_shared(name: str) -> bool:
    found = _rehearse([name], is_strict=True)
    if not found.clean and found.trusted:
        # They are worth having either way, and may have been what started a thread or a generator.
        _import_trusted(found.trusted)
        found = _rehearse([name], is_strict=True)
    return bool(found.clean)


def _rehearse(names: Sequence[str], *, is_strict: bool) -> Rehearsal:
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            _import_in_turn(names, writer, is_strict=is_strict)
        finally:
            os._exit(1)
    os.close(writer)
    with open(reader, "rb") as pipe:
        try:
            found: Rehearsal = pickle.load(pipe)
        except EOFError:
            found = Rehearsal(0, [])  # the import ended its process
    os.waitpid(pid, 0)
    return found


def _import_in_turn(names: Sequence[str], pipe: int, *, is_strict: bool) -> None:
    clean, begun = 0, list[str]()

    def answer() -> NoReturn:
        trusted = [name for name in begun if _is_trusted(name) and name in sys.modules]
        os.write(pipe, pickle.dumps(Rehearsal(clean, trusted)))
        os._exit(0)

    before = _holdings() if is_strict else {}
    sys.addaudithook(lambda event, args: begun.append(args[0]) if event == "import" else None)
    with _guarded(answer) if is_strict else contextlib.nullcontext():
        for name in names:
            if name not in sys.modules:
                _import(name)
                if is_strict and (name not in sys.modules or _holdings() != before):
                    break
                if fork_safety.fork_breaks_cuda():
                    break
            clean += 1
            begun.clear()
    answer()


def _guarded(refuse: Callable[[], NoReturn]) -> contextlib.AbstractContextManager[None]:
    """Libraries read their own settings as they load, so they're held only to a rank's."""

    def forbid_to_the_project() -> None:
        frame: Any = sys._getframe(1)
        while (module := frame.f_globals.get("__name__")) in (__name__, variables.__name__) or (
            str(module).partition("._")[0] in _WRAPPERS
        ):
            if frame.f_code is _import_in_turn.__code__:
                return
            frame = frame.f_back
        file = source.real_file(frame.f_code.co_filename)
        if not source.is_installed(file) and not source.is_harness(file):
            refuse()

    def watch(function: Callable[..., Any]) -> Any:
        def watched(*args: Any) -> Any:
            forbid_to_the_project()
            return function(*args)

        return watched

    for name in ("getpid", "getppid", "getcwd", "urandom"):
        setattr(os, name, watch(getattr(os, name)))
    sys.addaudithook(lambda event, _: forbid_to_the_project() if event == "open" else None)
    return variables.watching(
        lambda name: refuse() if name in variables.PER_RANK else forbid_to_the_project()
    )


def _holdings() -> dict[str, object]:
    held: dict[str, object] = {
        "descriptors": len(os.listdir("/dev/fd")),
        "threads": len(sys._current_frames()),
        "random": random.getstate(),
    }
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        held["locks and shared memory"] = maps.read().count(b" rw-s ")
        held["native threads"] = len(os.listdir("/proc/self/task"))
    if "torch" in sys.modules:
        held["torch"] = sys.modules["torch"].get_rng_state().tolist()
    if "numpy.random" in sys.modules:
        held["numpy.random"] = pickle.dumps(sys.modules["numpy.random"].get_state())
    return held
