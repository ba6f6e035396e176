"""Turns a fork of a template into the child that multiprocessing meant to start."""

import atexit
import contextlib
import ctypes
import fcntl
import gc
import os
import signal
import sys
import threading
from io import FileIO
from types import ModuleType
from typing import NoReturn

from pytest_raceprobe.agent.session import state
from pytest_raceprobe.processes.warm import fork_safety
from pytest_raceprobe.processes.warm.requests import Fork
from pytest_raceprobe.system.kernel import OUR_THREADS_NAME
from pytest_raceprobe.system.unpatched import os as real_os

# Those of a group that nobody destroyed, and the pool that RPC leaves when it has shut down. Most
# tests leave one, and a real exit costs them fourfold.
_IDLE_THREADS = (b"gloo_", b"pt_gloo_", b"pt_tcpstore", b"pt_thread_pool", OUR_THREADS_NAME)
_flush_c_streams = ctypes.CDLL(None).fflush


def run(request: Fork, descriptors: list[int]) -> None:
    __tracebackhide__ = True
    _renumber(descriptors, request.descriptors)
    _take_on(request)
    fork_safety.reseed()
    inherited, pid = set(sys.modules), os.getpid()
    program = request.command.index("-c") + 1
    sys.orig_argv[:], sys.argv[:] = request.command, ["-c", *request.command[program + 1 :]]
    try:
        exec(request.command[program], vars(sys.modules["__main__"]))
    except SystemExit as stop:
        if type(stop.code) is int and real_os.getpid() == pid and not _needs_real_exit():
            _exit_quickly(stop.code, inherited)
        gc.unfreeze()  # or what the template's modules refer to would never be finalized
        raise


def _renumber(received: list[int], numbers: list[int]) -> None:
    aside = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(numbers) + 1) for fd in received]
    for fd in received:
        os.close(fd)
    for fd, number in zip(aside, numbers, strict=True):
        os.dup2(fd, number)
        os.close(fd)


def _take_on(request: Fork) -> None:
    """What a new interpreter would have inherited."""
    waiter = real_os.getppid()
    os.getppid = lambda: request.parent if (real := real_os.getppid()) == waiter else real
    os.setpgid(0, request.process_group)
    os.chdir(request.folder)
    for name, value in request.variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    os.sched_setaffinity(0, request.cpus)
    signal.pthread_sigmask(signal.SIG_SETMASK, request.blocked_signals)
    if os.isatty(1):
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]


def _needs_real_exit() -> bool:
    provoker = getattr(state.probe, "provoker", None)
    return (provoker is not None and provoker.exits.must_be_real) or _has_company()


def _has_company() -> bool:
    """Whether a thread could race with the interpreter's exit, which must then be the real one."""
    names = set()
    for task in real_os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), FileIO(f"/proc/self/task/{task}/comm") as file:
            names.add(file.read())
    # Threads with no name of their own, such as OpenMP's, have the main thread's.
    others = [name for name in names if not name.startswith(_IDLE_THREADS)]
    return len(others) > 1 or threading.active_count() > 1


def _exit_quickly(status: int, inherited: set[str]) -> NoReturn:
    """As the interpreter would, but for tearing down the template's modules: that takes longer
    than most tests do."""
    atexit._run_exitfuncs()
    own = [sys.modules.pop(name) for name in list(sys.modules) if name not in inherited]
    _finalize(own)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    _flush_c_streams(None)
    real_os._exit(status)


def _finalize(modules: list[ModuleType]) -> None:
    """So that a file which a global holds is flushed, and a __del__ is called."""
    for module in reversed(modules):
        namespace = getattr(module, "__dict__", {}) if isinstance(module, ModuleType) else {}
        # Last first, since an object's finalizer may use what was imported above it.
        for name in reversed([name for name in namespace if not name.startswith("__")]):
            namespace[name] = None
    gc.collect()
