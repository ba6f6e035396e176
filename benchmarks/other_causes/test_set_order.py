"""Ranks issue one collective per name in a set, each in its own order.

Every spawned interpreter has its own string hash seed, so two ranks can walk the
same set differently and add one rank's energy to the other's stress. Timing plays
no part, and setting PYTHONHASHSEED hides the bug.

Source: NVIDIA/nvalchemi-toolkit#143
Forced by: Starting the two ranks with PYTHONHASHSEED values that order the two names differently.
Cause: hash_seed
"""

import multiprocessing
import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist

WORLD = 2
SUPPORTED = {"energy", "stress", "dipole"}
REQUESTED = {"energy", "stress"}


def join_group(rank, root):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(root / "rendezvous"), WORLD)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=WORLD, timeout=timedelta(seconds=20)
    )


def rank_main(rank, root, fixed):
    join_group(rank, root)
    outputs = {"energy": torch.tensor([1.0]), "stress": torch.tensor([10.0])}
    names = REQUESTED & SUPPORTED
    for name in sorted(names) if fixed else names:
        dist.all_reduce(outputs[name])
    dist.barrier()
    dist.destroy_process_group()
    assert outputs["energy"].item() == 1.0 * WORLD
    assert outputs["stress"].item() == 10.0 * WORLD


def launch(root, fixed, timeout):
    ctx = multiprocessing.get_context("spawn")
    ranks = [
        ctx.Process(target=rank_main, args=(rank, root, fixed), daemon=True)
        for rank in range(WORLD)
    ]
    for proc in ranks:
        proc.start()
    deadline = time.monotonic() + timeout
    for proc in ranks:
        proc.join(max(0, deadline - time.monotonic()))
    stuck = [proc for proc in ranks if proc.is_alive()]
    for proc in stuck:
        proc.kill()
        proc.join()
    assert not stuck, "hang: a rank did not finish"
    assert [proc.exitcode for proc in ranks] == [0] * WORLD


def test_racy(tmp_path):
    launch(tmp_path, fixed=False, timeout=60)


def test_fixed(tmp_path):
    launch(tmp_path, fixed=True, timeout=60)
