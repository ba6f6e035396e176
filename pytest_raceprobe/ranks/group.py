"""A rank's device and process group. Only these functions import torch."""

import contextlib
import os
import sys
from datetime import timedelta
from typing import Any, NamedTuple

from pytest_raceprobe.agent import state

GPU_COUNT_VARIABLE = "RACEPROBE_GPUS"


class Group(NamedTuple):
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


def reseed() -> None:
    """Children of a server that has these loaded would all draw the same numbers."""
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def fork_breaks_cuda() -> bool:
    """Even counting devices can start the driver, which torch lets on only in a forked child."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or cuda.is_initialized():
        return cuda is not None
    if not cuda._is_compiled():
        return False
    with state.probe.unobserved() if state.probe else contextlib.nullcontext():
        pid = os.fork()
        if pid == 0:
            os._exit(int(cuda._is_in_bad_fork()))
    return os.waitpid(pid, 0)[1] != 0


def set_device() -> None:
    torch = sys.modules.get("torch")
    if torch is not None and device().type == "cuda" and torch.cuda.is_available():
        torch.cuda.set_device(device())


def join_group(group: Group, rank: int, world_size: int) -> None:
    dist = load_torch()
    timeout = {} if group.timeout is None else {"timeout": timedelta(seconds=group.timeout)}
    store = dist.FileStore(group.store, world_size)
    dist.init_process_group(group.backend, store=store, rank=rank, world_size=world_size, **timeout)


def leave_group() -> None:
    dist = load_torch()
    if dist.is_initialized():
        dist.destroy_process_group()
