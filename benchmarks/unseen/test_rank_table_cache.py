"""Each rank decides for itself whether to enter a barrier, by whether a file exists.

On a cold cache rank 0 builds the file while the others wait at a barrier. A rank
that looks only after the file is there skips the barrier, and its next collective
meets rank 0's barrier.

Source: KempnerInstitute/KempnerForge#49 (same shape: underworldcode/underworld3#612)
Start method: fork
Window: test_rank_table_cache.py: cached = path.exists()
Window: test_rank_table_cache.py: if not cached:
Window: test_rank_table_cache.py: os.replace(partial, path)
Window: test_rank_table_cache.py: build(path)
Forced by: holding rank 1 before it looks for the file until rank 0 has built it.
"""

import functools
import multiprocessing
import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist

WORLD = 2


def join_group(rank, root):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(root / "rendezvous"), WORLD)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=WORLD, timeout=timedelta(seconds=20)
    )


def forward(value, layers):
    hidden = torch.full((512, 512), float(value))
    return functools.reduce(torch.mm, [torch.eye(512)] * layers, hidden)


def build(path):
    partial = path.with_suffix(".partial")
    torch.save(forward(1, layers=8)[0].clone(), partial)
    os.replace(partial, path)


def load_table(rank, path, fixed):
    cached = path.exists()
    if fixed:
        decision = torch.tensor([int(cached)])
        dist.broadcast(decision, src=0)
        cached = bool(decision)
    if not cached:
        if rank == 0:
            build(path)
        dist.barrier()
    return torch.load(path)


def rank_main(rank, root, fixed):
    join_group(rank, root)
    dist.barrier()
    table = load_table(rank, root / "table.pt", fixed)
    dist.all_reduce(table)
    dist.barrier()
    dist.destroy_process_group()
    assert table.unique().tolist() == [WORLD]


def launch(root, fixed, timeout):
    ctx = multiprocessing.get_context("fork")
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
    launch(tmp_path, fixed=False, timeout=3)


def test_fixed(tmp_path):
    launch(tmp_path, fixed=True, timeout=20)
