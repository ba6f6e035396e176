"""Leases GPUs among all the runs on this host."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from multiprocessing import spawn
from typing import Any

from pytest_raceprobe.config.gpu_inventory import MIG, VISIBLE, Gpu, installed_gpus, usable_gpus
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.processes import environment
from pytest_raceprobe.ranks.group import GPU_COUNT_VARIABLE
from pytest_raceprobe.system.patches import Patches

# Not TMPDIR, which two runs on one host needn't agree on.
_LEASE_DIR, _LEASE_DIR_VARIABLE = "/tmp/raceprobe-gpu-leases", "RACEPROBE_LEASE_DIR"
_RETRY_SECONDS, _TELLING_SECONDS = 0.1, 60.0
_LEASE_VARIABLES = (VISIBLE, "CUDA_DEVICE_ORDER", GPU_COUNT_VARIABLE, _LEASE_DIR_VARIABLE)
_SET_VARIABLES = """import os
for name, value in variables.items():
    os.environ.pop(name, None) if value is None else os.environ.update({name: value})"""
# From the first lease on, since a server that started under one outlives it.
_patches = Patches()


Locks = contextlib.ExitStack


class TooFewGpus(Exception):
    """Fewer can be seen than a test asks for."""


def _shown_as(leased: Sequence[Gpu]) -> dict[str, str]:
    """By index where that is exact, since some libraries parse the variable as numbers."""
    installed = installed_gpus()
    uses_uuids = os.environ.get(VISIBLE, "").lstrip().startswith(("GPU-", MIG))
    if uses_uuids or any(gpu.instances for gpu in installed):
        return {VISIBLE: ",".join(gpu.uuid for gpu in leased)}
    indexes = ",".join(str(installed.index(gpu)) for gpu in leased)
    # That is nvidia-smi's order. CUDA's own puts the fastest first.
    return {VISIBLE: indexes, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def share_of(rank: int) -> dict[str, str]:
    """Under a lease. A process can use only one MIG instance, so each rank is shown its own."""
    leased = os.environ.get(VISIBLE, "").split(",")
    if not any(word.startswith(MIG) for word in leased):
        return {}
    return {VISIBLE: leased[rank % len(leased)], GPU_COUNT_VARIABLE: "1"}


def _lease_dir() -> str:
    folder = os.environ.get(_LEASE_DIR_VARIABLE, _LEASE_DIR)
    with contextlib.suppress(FileExistsError):
        os.makedirs(folder)
        os.chmod(folder, 0o1777)  # other users' runs lease here too
    return folder


def _file_name(gpu: Gpu) -> str:
    return gpu.uuid.replace("/", "_")


@contextlib.contextmanager
def _locked(name: str, flags: int = 0) -> Iterator[None]:
    path = f"{_lease_dir()}/{name}.lock"
    try:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        os.fchmod(fd, 0o666)
    except FileExistsError:
        # In a folder that all can write to, Linux refuses O_CREAT on another user's file.
        fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | flags)
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # a forked child may still have the descriptor
        os.close(fd)


def _lock_free(gpus: Sequence[Gpu], prefix: str, least: int, most: int) -> tuple[list[Gpu], Locks]:
    """Lock up to `most` of these, or none if fewer than `least` are free."""
    taken: list[Gpu] = []
    with Locks() as held:
        for gpu in gpus:
            with contextlib.suppress(BlockingIOError):
                if len(taken) < most:
                    held.enter_context(_locked(prefix + _file_name(gpu), fcntl.LOCK_NB))
                    taken.append(gpu)
        return (taken, held.pop_all()) if len(taken) >= least else ([], Locks())


def _attempts(gpus: Sequence[Gpu], count: int, locks: Locks) -> Generator[list[Gpu]]:
    """Yield the leased GPUs, or none, after each attempt.

    A run that has to wait reserves all that it could use, so that later and smaller requests can't
    keep it waiting for ever.
    """
    reserved: list[Gpu] = []
    with Locks() as reservations:
        while True:
            # One at a time, or two runs could each take half of what they need.
            with _locked("turn"):
                if not reserved:
                    reserved, held = _lock_free(gpus, "next-", count, len(gpus))
                    reservations.enter_context(held)
                leased, held = _lock_free(reserved, "", count, count)
                locks.enter_context(held)
            yield leased


def narrows_the_view(count: int) -> bool:
    """Whether such a lease would hide some GPU. CUDA heeds that only until it has started."""
    return 0 < count < len(usable_gpus())


def lease_variables() -> dict[str, str | None]:
    """Return the variables by which a process knows its lease, or that it has none."""
    return {name: os.environ.get(name) for name in _LEASE_VARIABLES}


class _LeaseOfToday:
    """Sets those variables as a child unpickles it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_SET_VARIABLES, {"variables": lease_variables()})


def _around_preparation(prepare: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
    """A forkserver's children would have the lease of the day that it started."""
    __tracebackhide__ = True
    return {"raceprobe_lease": _LeaseOfToday(), **prepare(name)}


@contextlib.contextmanager
def lease(count: int, tell: Callable[[str], object] = len) -> Iterator[list[Gpu]]:
    """Lease all of them or none. `tell` is given a line now and then while that has to wait.

    The locks are the kernel's, so a lease dies with its holder.
    """
    gpus = usable_gpus()
    if len(gpus) < count:
        limited = f" ({VISIBLE}={os.environ[VISIBLE]!r})" if VISIBLE in os.environ else ""
        plural = "" if count == 1 else "s"
        raise TooFewGpus(f"needs {count} GPU{plural}, and {len(gpus)} can be seen{limited}")
    with contextlib.ExitStack() as locks:
        try:
            began, told = time.monotonic(), 0
            with contextlib.closing(_attempts(gpus, count, locks)) as attempts:
                while not (leased := next(attempts)):
                    if (waited := time.monotonic() - began) >= told * _TELLING_SECONDS:
                        told += 1
                        tell(
                            f"raceprobe: waiting to lease {count} of {len(gpus)} GPUs, which other "
                            f"runs hold ({waited:.0f} s so far; the leases are in {_lease_dir()})"
                        )
                    time.sleep(_RETRY_SECONDS)
        except OSError as error:
            raise UsageError(
                f"can't lease GPUs: {error}. Set {_LEASE_DIR_VARIABLE} to a folder that every "
                "run on this host can write to"
            ) from None
        ours = _shown_as(leased) | {GPU_COUNT_VARIABLE: str(count)}
        # A run started under this lease shares it out, where it would else wait for it for ever.
        ours[_LEASE_DIR_VARIABLE] = f"{_lease_dir()}/within-{_file_name(leased[0])}"
        _patches.wrap(spawn, "get_preparation_data", _around_preparation)
        with environment.changed(ours):
            yield leased
