"""Mends what a fork breaks in a copy, and does at its end what an interpreter's exit would."""

import atexit
import contextlib
import ctypes
import faulthandler
import gc
import random
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing import forkserver, resource_tracker, util
from typing import Any

from pytest_raceprobe.execution import child_signal
from pytest_raceprobe.system import source
from pytest_raceprobe.system.attributes import stored
from pytest_raceprobe.system.unpatched import os

_OPENMP_PAUSE_SOFT = 1
# The priorities of multiprocessing's finalizers that unlink semaphores, sockets and folders. The
# others wait for workers and queues, which a failed trial may have left stuck.
_RELEASING = (0, -100)

_private_generators: list[Callable[[int], object]] = []  # each one's way to be seeded
_has_lost_openmp = False


def before_snapshot() -> None:
    """A fork hangs in its first large op if it takes over torch's idle OpenMP threads. They are
    started again on their next use."""
    global _has_lost_openmp
    if (library := stored(sys.modules.get("torch._C"), "__file__")) and type(library) is str:
        try:
            ctypes.CDLL(library).omp_pause_resource_all(_OPENMP_PAUSE_SOFT)
        except (OSError, AttributeError):
            _has_lost_openmp = True


def in_snapshot() -> None:
    threading.current_thread()._set_native_id()  # type: ignore[attr-defined]
    # If pytest has such a timer running, these would wait for ever for its thread to stop.
    for name in ("dump_traceback_later", "cancel_dump_traceback_later"):
        setattr(faulthandler, name, lambda *args, **kwargs: None)
    _private_generators[:] = _find_generators()
    forget_exit_handlers()


def forget_exit_handlers() -> None:
    """They are pytest's to run, as one that removes a fixture's folder is."""
    atexit._clear()
    finalize: Any = weakref.finalize
    finalize._registered_with_atexit = False
    for registered in list(finalize._registry.values()):
        registered.atexit = False


def _find_generators() -> Iterator[Callable[[int], object]]:
    numpy, torch = (sys.modules.get(name) for name in ("numpy.random", "torch"))
    bits, tensors = stored(numpy, "BitGenerator"), stored(torch, "Generator")
    kinds = {*_lineage(random.Random), *_lineage(bits)} - {random.SystemRandom}
    # The global ones are seeded for every trial, in pytest's own process too.
    numpys = getattr(stored(stored(numpy, "mtrand"), "_rand"), "_bit_generator", None)
    shared = {id(stored(random, "_inst")), id(numpys)}
    for one in [one for one in gc.get_objects() if type(one) in kinds and id(one) not in shared]:
        yield one.seed if issubclass(type(one), random.Random) else partial(_seed_bits, one)
    # The collector doesn't know torch's.
    for module in list(sys.modules.values()) if isinstance(tensors, type) else ():
        if type(file := stored(module, "__file__")) is str and not source.is_installed(file):
            yield from (one.manual_seed for one in vars(module).values() if type(one) is tensors)


def _seed_bits(generator: Any, seed: int) -> None:
    generator.state = type(generator)(seed).state


def _lineage(kind: object) -> Iterator[type]:
    if isinstance(kind, type):
        yield kind
        subclasses: list[type] = type.__subclasses__(kind)
        for subclass in subclasses:
            yield from _lineage(subclass)


def seed_private_generators(seed: int) -> None:
    """In one process they would draw new numbers in each run. In copies they'd draw the same."""
    for number, seed_it in enumerate(_private_generators):
        with contextlib.suppress(Exception):  # a subclass that takes other seeds
            seed_it((seed << 16) + number)


def tracker_descriptors() -> list[int]:
    """Return the pipe to multiprocessing's resource tracker, if this process has started one."""
    fd = resource_tracker._resource_tracker._fd  # type: ignore[attr-defined]
    with contextlib.suppress(OSError, TypeError):
        os.fstat(fd)
        return [fd]
    return []


def in_copy(tracker: list[int]) -> None:
    threading.current_thread()._set_native_id()  # type: ignore[attr-defined]
    for fd in tracker:
        os.set_inheritable(fd, False)
    vars(resource_tracker._resource_tracker).update(_fd=next(iter(tracker), None), _pid=None)
    # The program's own server is no child of this process, which starts another if it needs one.
    vars(forkserver._forkserver).update(
        _forkserver_pid=None, _forkserver_address=None, _forkserver_alive_fd=None
    )
    if _has_lost_openmp:
        sys.modules["torch"].set_num_threads(1)


def run_exit_handlers() -> None:
    """Run those that the trial has registered."""
    child_signal.muffle_after(lambda: True)
    atexit._run_exitfuncs()
    registry: dict[Any, Any] = util._finalizer_registry  # type: ignore[attr-defined]
    for key in sorted((key for key in list(registry) if key[0] in _RELEASING), reverse=True):
        with contextlib.suppress(Exception):
            registry[key]()  # which does nothing if another process registered it
