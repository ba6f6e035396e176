"""Runs in our forkserver as it starts: imports once what every rank would import."""

import contextlib
import gc
import importlib
import os
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any

from pytest_raceprobe.agent import source
from pytest_raceprobe.ranks import group

_TRUSTED = ("torch", "numpy", "pytest", "_pytest", "pytest_raceprobe")
PER_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# By exit status: whether an import seeds one of these shows only if it was loaded beforehand.
_GENERATORS = {101: "torch", 102: "numpy.random"}
# They only pass on a question that their caller asked.
_GO_BETWEENS = ("os", "collections.abc", "uuid", "secrets", "random", "tempfile")


def preload(names: list[str], path: list[str]) -> None:
    sys.path[:] = path
    for name in sorted(names, key=lambda name: not _is_trusted(name)):
        if _is_trusted(name) or _imports_cleanly(name):
            with contextlib.suppress(Exception):  # the rank's own import will say what's wrong
                importlib.import_module(name)
    gc.freeze()  # or each child's first collection would copy every page


def _is_trusted(name: str) -> bool:
    package = name.partition(".")[0]
    return package in _TRUSTED or package in sys.stdlib_module_names


def _imports_cleanly(name: str) -> bool:
    """Tried in a child that's thrown away. A module whose import does anything that differs from
    process to process, or that a fork would share or lose, is left for each rank to import."""
    if name in sys.modules:
        return True
    pid = os.fork()
    if pid:
        verdict = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if verdict in _GENERATORS:
            importlib.import_module(_GENERATORS[verdict])
            return _imports_cleanly(name)
        return verdict == 0
    try:
        before = _holdings()
        environ: Any = type(os.environ)
        environ.__getitem__ = _forbidden_to_the_project(environ.__getitem__)
        os.getpid = _forbidden_to_the_project(os.getpid)
        os.getcwd = _forbidden_to_the_project(os.getcwd)
        os.urandom = _forbidden_to_the_project(os.urandom)
        importlib.import_module(name)
        after = _holdings()
        for verdict, generator in _GENERATORS.items():
            if generator in after and generator not in before:
                os._exit(verdict)
        is_same = all(after[what] == before[what] for what in before)
        os._exit(0 if is_same and not group.fork_breaks_cuda() else 1)
    finally:
        os._exit(1)


def _forbidden_to_the_project(function: Callable[..., Any]) -> Callable[..., Any]:
    """Libraries read their own settings as they load, so they're held only to a rank's."""

    def watched(*args: Any) -> Any:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__") in _GO_BETWEENS:
            frame = frame.f_back
        file = source.real_file(frame.f_code.co_filename)
        is_projects = not source.is_installed(file) and not source.is_harness(file)
        if is_projects or (args and args[-1] in PER_RANK):
            os._exit(1)
        return function(*args)

    return watched


def _holdings() -> dict[str, object]:
    import psutil

    process = psutil.Process()
    held: dict[str, object] = {
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
        "random": random.getstate(),
    }
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        held["locks and shared memory"] = maps.read().count(b" rw-s ")
    if "torch" in sys.modules:
        held["torch"] = sys.modules["torch"].get_rng_state().tolist()
    if "numpy.random" in sys.modules:
        held["numpy.random"] = pickle.dumps(sys.modules["numpy.random"].get_state())
    return held
