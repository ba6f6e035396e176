"""Counts this host's GPUs without touching CUDA."""

import functools
import os
import re
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from pytest_raceprobe import values
from pytest_raceprobe.errors import UsageError

VISIBLE, MIG = "CUDA_VISIBLE_DEVICES", "MIG-"
_COUNT = "RACEPROBE_GPU_COUNT"  # for a host whose GPUs nvidia-smi doesn't list
_SMI_SECONDS = 60  # with no persistence daemon it has to wake each GPU
_NO_DEVICES = 6  # nvidia-smi's exit status when it works, and finds none
_UUID = re.compile(r"\(UUID: ([^)]+)\)")


class Gpu(NamedTuple):
    """A GPU or a MIG instance. `instances` are the UUIDs of those that a GPU is split into."""

    uuid: str
    name: str
    instances: tuple[str, ...] = ()

    @property
    def is_instance(self) -> bool:
        return self.uuid.startswith(MIG)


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
        if uuid.startswith(MIG):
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


def installed_gpus() -> tuple[Gpu, ...]:
    if (count := os.environ.get(_COUNT, "")).isdecimal():
        return tuple(Gpu(f"GPU-{index}", "GPU") for index in range(int(count)))
    return _inventory(os.environ.get("PATH")).gpus


def visible_gpus() -> list[Gpu]:
    """Return the GPUs that CUDA would show, and none if nvidia-smi fails."""
    return select(installed_gpus(), os.environ.get(VISIBLE))


def usable_gpus() -> list[Gpu]:
    """Return the GPUs for a test to use. A broken driver mustn't pass for a host with no GPU."""
    is_hidden = os.environ.get(VISIBLE) in ("", "-1")
    if is_hidden:
        return []
    if count := os.environ.get(_COUNT):
        values.read(_COUNT, count, values.whole_number(0))
        if "HIP_VISIBLE_DEVICES" in os.environ:
            raise UsageError(f"HIP_VISIBLE_DEVICES would override a lease: use {VISIBLE} instead")
    elif failure := _inventory(os.environ.get("PATH")).failure:
        raise UsageError(
            f"can't count GPUs, since nvidia-smi failed ({failure}). "
            f'To run as on a host with none, set {VISIBLE}=""'
        )
    if _has_ambiguous_indexes():
        raise UsageError(
            f"{VISIBLE} has indexes, and this host's GPUs differ, so CUDA and nvidia-smi may "
            "number them differently. Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or name the GPUs by UUID"
        )
    return visible_gpus()


def _has_ambiguous_indexes() -> bool:
    """By default CUDA puts the fastest GPU first."""
    has_indexes = os.environ.get(VISIBLE, "").strip()[:1].isdecimal()
    is_by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    return has_indexes and not is_by_bus and len({gpu.name for gpu in installed_gpus()}) > 1


def _parts(gpu: Gpu) -> list[Gpu]:
    """A GPU that's split can be used only through its instances."""
    return [Gpu(uuid, f"{gpu.name} (MIG)") for uuid in gpu.instances] or [gpu]


def select(installed: Sequence[Gpu], visible: str | None) -> list[Gpu]:
    """Read CUDA's variable as CUDA does: up to the first entry that names no one device."""
    parts = [part for gpu in installed for part in _parts(gpu)]
    if visible is None:
        return parts
    chosen: list[Gpu] = []
    for word in map(str.strip, visible.split(",")):
        if word.isdecimal():
            named = list(installed[int(word) : int(word) + 1])
        else:
            kind = parts if word.startswith(MIG) else installed if word.startswith("GPU-") else ()
            named = [gpu for gpu in kind if gpu.uuid.startswith(word)]
        if len(named) != 1:
            break
        if set(_parts(named[0])) & set(chosen):
            return []
        chosen += _parts(named[0])
    return chosen
