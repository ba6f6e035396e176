"""A rank's device and process group. Only these functions import torch."""

import os
import sys
from datetime import timedelta
from typing import Any, NamedTuple

GPU_COUNT_VARIABLE = "RACEPROBE_GPUS"


class Rendezvous(NamedTuple):
    """What a rank needs to join its process group."""

    backend: str
    store: str
    timeout: float | None


def device() -> Any:
    """This rank's torch.device: `cuda:(rank % gpus)` if the test leased GPUs, else the CPU."""
    import torch

    gpus = int(os.environ.get(GPU_COUNT_VARIABLE, "0"))
    rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("RANK") or 0)
    return torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")


def load_torch() -> Any:
    import torch.distributed

    return torch.distributed


def limit_threads() -> None:
    """A forked child hangs in its first large op if it keeps its parent's OpenMP threads."""
    torch = sys.modules.get("torch")
    if torch is not None:
        threads = os.environ.get("OMP_NUM_THREADS", "1")
        torch.set_num_threads(int(threads) if threads.isdigit() and int(threads) else 1)


def set_device() -> None:
    torch = sys.modules.get("torch")
    if torch is not None and device().type == "cuda" and torch.cuda.is_available():
        torch.cuda.set_device(device())


def join_group(group: Rendezvous, rank: int, world_size: int) -> None:
    dist = load_torch()
    store = dist.FileStore(group.store, world_size)
    options: dict[str, Any] = {}
    if group.timeout is not None:
        options["timeout"] = timedelta(seconds=group.timeout)
        store.set_timeout(options["timeout"])  # torch does this only for a store that it makes
    if "nccl" in group.backend:
        options["device_id"] = device()  # or NCCL would connect only at the first collective
    dist.init_process_group(group.backend, store=store, rank=rank, world_size=world_size, **options)


def leave_group() -> None:
    dist = load_torch()
    if dist.is_initialized():
        dist.destroy_process_group()
