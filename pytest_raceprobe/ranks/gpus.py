"""Counts GPUs without touching CUDA, and leases them among all the runs on this host."""

import contextlib
import fcntl
import functools
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import spawn
from typing import Any, NamedTuple

from pytest_raceprobe.agent.patches import Patches
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.ranks import environment
from pytest_raceprobe.ranks.group import GPU_COUNT_VARIABLE

_VISIBLE, _MIG = "CUDA_VISIBLE_DEVICES", "MIG-"
# Not TMPDIR, which two runs on one host needn't agree on.
_LEASE_DIR, _LEASE_DIR_VARIABLE = "/tmp/raceprobe-gpu-leases", "RACEPROBE_LEASE_DIR"
_RETRY_SECONDS, _TELLING_SECONDS = 0.1, 60.0
_LEASE_VARIABLES = (_VISIBLE, "CUDA_DEVICE_ORDER", GPU_COUNT_VARIABLE, _LEASE_DIR_VARIABLE)
_SMI_SECONDS = 60  # with no persistence daemon it has to wake each GPU
_NO_DEVICES = 6  # nvidia-smi's exit status when it works, and finds none
_SET_VARIABLES = """import os
for name, value in variables.items():
    os.environ.pop(name, None) if value is None else os.environ.update({name: value})"""
# From the first lease on, since a server that started under one outlives it.
_patches = Patches()
_UUID = re.compile(r"\(UUID: ([^)]+)\)")


class Gpu(NamedTuple):
    """A GPU or a MIG instance. `instances` are the UUIDs of those that a GPU is split into."""

    uuid: str
    name: str
    instances: tuple[str, ...] = ()

    @property
    def is_instance(self) -> bool:
        return self.uuid.startswith(_MIG)


class TooFewGpus(Exception):
    """Fewer can be seen than a test asks for."""


class _Inventory(NamedTuple):
    """What nvidia-smi listed, or how it failed."""

    gpus: tuple[Gpu, ...] = ()
    failure: str = ""


def _ask(option: str, *more: str) -> list[str]:
    return subprocess.run(
        ["nvidia-smi", option, *more],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        timeout=_SMI_SECONDS,
        check=True,
    ).stdout.splitlines()


@functools.cache
def _inventory(path: str | None) -> _Inventory:
    try:
        rows = [row.split(",") for row in _ask("--query-gpu=uuid,name", "--format=csv,noheader")]
        listing = _ask("-L")  # only this shows MIG instances, each below its GPU
    except FileNotFoundError:
        return _Inventory()
    except subprocess.CalledProcessError as error:
        failure = f"exit status {error.returncode}: {error.stdout.strip()}"
        return _Inventory(failure="" if error.returncode == _NO_DEVICES else failure)
    except (OSError, subprocess.TimeoutExpired) as error:
        return _Inventory(failure=str(error))
    instances: dict[str, list[str]] = {}
    below: list[str] = []
    for uuid in _UUID.findall("\n".join(listing)):
        if uuid.startswith(_MIG):
            below.append(uuid)
        else:
            below = instances[uuid] = []
    return _Inventory(
        tuple(
            Gpu(uuid, ",".join(name).strip(), tuple(instances.get(uuid, ())))
            for uuid, *name in rows
            if uuid.startswith("GPU-")
        )
    )


def visible_gpus() -> list[Gpu]:
    """None, if nvidia-smi fails."""
    return select(_inventory(os.environ.get("PATH")).gpus, os.environ.get(_VISIBLE))


def usable_gpus() -> list[Gpu]:
    """For a test that would use them. A broken driver mustn't pass for a host with no GPU."""
    is_hidden = os.environ.get(_VISIBLE) in ("", "-1")
    if not is_hidden and (failure := _inventory(os.environ.get("PATH")).failure):
        raise UsageError(
            f"can't count GPUs, since nvidia-smi failed ({failure}). "
            f'To run as on a host with none, set {_VISIBLE}=""'
        )
    return [] if is_hidden else visible_gpus()


def _parts(gpu: Gpu) -> list[Gpu]:
    """A GPU that's split can be used only through its instances."""
    return [Gpu(uuid, f"{gpu.name} (MIG)") for uuid in gpu.instances] or [gpu]


def select(installed: Sequence[Gpu], visible: str | None) -> list[Gpu]:
    """As CUDA reads its variable: the list ends at the first entry that names no one device."""
    parts = [part for gpu in installed for part in _parts(gpu)]
    if visible is None:
        return parts
    chosen: list[Gpu] = []
    for word in map(str.strip, visible.split(",")):
        if word.isdecimal():
            named = list(installed[int(word) : int(word) + 1])
        else:
            kind = parts if word.startswith(_MIG) else installed if word.startswith("GPU-") else ()
            named = [gpu for gpu in kind if gpu.uuid.startswith(word)]
        if len(named) != 1:
            break
        if set(_parts(named[0])) & set(chosen):
            return []
        chosen += _parts(named[0])
    return chosen


def _shown_as(leased: Sequence[Gpu]) -> dict[str, str]:
    """By index where that is exact, since some libraries parse the variable as numbers."""
    installed = _inventory(os.environ.get("PATH")).gpus
    uses_uuids = os.environ.get(_VISIBLE, "").lstrip().startswith(("GPU-", _MIG))
    if uses_uuids or any(gpu.instances for gpu in installed):
        return {_VISIBLE: ",".join(gpu.uuid for gpu in leased)}
    indexes = ",".join(str(installed.index(gpu)) for gpu in leased)
    # That is nvidia-smi's order. CUDA's own puts the fastest first.
    return {_VISIBLE: indexes, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def share_of(rank: int) -> dict[str, str]:
    """Under a lease. A process can use only one MIG instance, so each rank is shown its own."""
    leased = os.environ.get(_VISIBLE, "").split(",")
    if not any(word.startswith(_MIG) for word in leased):
        return {}
    return {_VISIBLE: leased[rank % len(leased)], GPU_COUNT_VARIABLE: "1"}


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


def _try_lease(gpus: Sequence[Gpu], count: int, locks: contextlib.ExitStack) -> list[Gpu]:
    taken = []
    # One at a time, or two runs could each take half of what they need, for ever.
    with _locked("turn"), contextlib.ExitStack() as held:
        for gpu in gpus:
            with contextlib.suppress(BlockingIOError):
                held.enter_context(_locked(_file_name(gpu), fcntl.LOCK_NB))
                taken.append(gpu)
            if len(taken) == count:
                locks.enter_context(held.pop_all())
                return taken
    return []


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
        limited = f" ({_VISIBLE}={os.environ[_VISIBLE]!r})" if _VISIBLE in os.environ else ""
        plural = "" if count == 1 else "s"
        raise TooFewGpus(f"needs {count} GPU{plural}, and {len(gpus)} can be seen{limited}")
    with contextlib.ExitStack() as locks:
        try:
            began, told = time.monotonic(), 0
            while not (leased := _try_lease(gpus, count, locks)):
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
