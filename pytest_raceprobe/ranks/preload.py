"""Runs in our forkserver as it starts: imports once what every rank would import."""

import contextlib
import gc
import importlib
import os
import sys
import threading
from typing import Any

from pytest_raceprobe.agent import source, torch_hooks

_TRUSTED = ("torch", "numpy", "pytest", "_pytest", "pytest_raceprobe")
_PER_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def preload(names: list[str], path: list[str]) -> None:
    sys.path[:] = path
    for name in names:
        package = name.partition(".")[0]
        if package in _TRUSTED or package in sys.stdlib_module_names or _imports_cleanly(name):
            with contextlib.suppress(Exception):  # the rank's own import will say what's wrong
                importlib.import_module(name)
    gc.freeze()  # or each child's first collection would copy every page


def _imports_cleanly(name: str) -> bool:
    """Tried in a child that's thrown away. A module that reads the environment, starts a thread
    or touches CUDA as it's imported has to be imported by each rank for itself."""
    if name in sys.modules:
        return True
    pid = os.fork()
    if pid:
        return os.waitpid(pid, 0)[1] == 0
    try:
        lookup = type(os.environ).__getitem__

        def watched(environ: Any, key: str) -> Any:
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
                frame = frame.f_back
            file = source.real_file(frame.f_code.co_filename)
            if key in _PER_RANK or not source.is_installed(file):
                os._exit(1)
            return lookup(environ, key)

        type(os.environ).__getitem__ = watched  # type: ignore[method-assign]
        importlib.import_module(name)
        os._exit(int(threading.active_count() > 1 or torch_hooks.cuda_in_use()))
    finally:
        os._exit(1)
