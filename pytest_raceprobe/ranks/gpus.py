"""Counts GPUs without touching CUDA, and leases them among all the runs on this host."""

import contextlib
import functools
import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.ranks.group import GPU_COUNT_VARIABLE

_VISIBLE = "CUDA_VISIBLE_DEVICES"
# Not TMPDIR, which two runs on one host needn't agree on.
_LEASE_DIR, _LEASE_DIR_VARIABLE = "/tmp/raceprobe-gpu-leases", "RACEPROBE_LEASE_DIR"
_RETRY_SECONDS = 0.1


class Gpu(NamedTuple):
    uuid: str
    name: str


class TooFewGpus(Exception):
    pass


@functools.cache
def _installed(path: str | None) -> tuple[Gpu, ...]:
    command = ["nvidia-smi", "--query-gpu=uuid,name", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return ()
    rows = (line.partition(",") for line in listing.stdout.splitlines())
    return tuple(Gpu(uuid.strip(), name.strip()) for uuid, comma, name in rows if comma)


def visible_gpus() -> list[Gpu]:
    return select(_installed(os.environ.get("PATH")), os.environ.get(_VISIBLE))


def select(installed: Sequence[Gpu], visible: str | None) -> list[Gpu]:
    """As CUDA reads its variable: the list ends at the first entry that names no one device."""
    if visible is None:
        return list(installed)
    chosen: list[Gpu] = []
    for word in map(str.strip, visible.split(",")):
        if word.isdecimal():
            named = list(installed[int(word) : int(word) + 1])
        elif word.startswith("MIG-"):
            named = [Gpu(word, "MIG instance")] if installed else []
        else:
            named = [
                gpu for gpu in installed if word.startswith("GPU-") and gpu.uuid.startswith(word)
            ]
        if len(named) != 1:
            break
        if named[0] in chosen:
            return []
        chosen += named
    return chosen


def _lease_dir() -> str:
    folder = os.environ.get(_LEASE_DIR_VARIABLE, _LEASE_DIR)
    with contextlib.suppress(FileExistsError):
        os.makedirs(folder)
        os.chmod(folder, 0o1777)  # other users' runs lease here too
    return folder


def _file_name(gpu: Gpu) -> str:
    return gpu.uuid.replace("/", "_")


def _try_lease(gpus: Sequence[Gpu], count: int, locks: contextlib.ExitStack) -> list[Gpu]:
    import filelock

    taken = []
    with contextlib.ExitStack() as attempt:
        # One at a time, or two runs could each take half of what they need, for ever.
        attempt.enter_context(filelock.FileLock(f"{_lease_dir()}/turn.lock", mode=0o666))
        held = attempt.enter_context(contextlib.ExitStack())
        for gpu in gpus:
            path = f"{_lease_dir()}/{_file_name(gpu)}.lock"
            with contextlib.suppress(filelock.Timeout):
                held.enter_context(filelock.FileLock(path, timeout=0, mode=0o666))
                taken.append(gpu)
            if len(taken) == count:
                locks.enter_context(held.pop_all())
                return taken
    return []


@contextlib.contextmanager
def lease(count: int) -> Iterator[list[Gpu]]:
    """All or nothing. The locks are the kernel's, so a lease dies with its holder."""
    gpus = visible_gpus()
    if len(gpus) < count:
        limited = f" ({_VISIBLE}={os.environ[_VISIBLE]!r})" if _VISIBLE in os.environ else ""
        plural = "" if count == 1 else "s"
        raise TooFewGpus(f"needs {count} GPU{plural}, and {len(gpus)} can be seen{limited}")
    with contextlib.ExitStack() as locks:
        try:
            while not (leased := _try_lease(gpus, count, locks)):
                time.sleep(_RETRY_SECONDS)
        except OSError as error:
            raise UsageError(
                f"can't lease GPUs: {error}. Set {_LEASE_DIR_VARIABLE} to a folder that every "
                "run on this host can write to"
            ) from None
        # By UUID, since CUDA and nvidia-smi may number the devices differently.
        ours = {_VISIBLE: ",".join(gpu.uuid for gpu in leased), GPU_COUNT_VARIABLE: str(count)}
        # A run started under this lease shares it out, where it would else wait for it for ever.
        ours[_LEASE_DIR_VARIABLE] = f"{_lease_dir()}/within-{_file_name(leased[0])}"
        with environment(ours):
            yield leased


@contextlib.contextmanager
def environment(changes: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
