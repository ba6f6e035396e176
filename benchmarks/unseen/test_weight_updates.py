"""A store-based barrier is used twice under one name, and holds only the first time.

Its keys stay in the store, so the second call returns at once. The serving rank is
usually the slower one anyway; when it isn't, it reads the previous weights.

Source: MoonshotAI/checkpoint-engine#106
Start method: fork
Window: test_weight_updates.py: store.set("weights", str(version))
Window: test_weight_updates.py: loaded.append(int(store.get("weights")))
Window: test_weight_updates.py: _store_based_barrier(rank, store, name, WORLD, timedelta(seconds=20))
Window: distributed_c10d.py: store.wait([last_worker_key], logging_interval)
Forced by: holding rank 0 before its second `store.set` until rank 1 has read.
"""

import functools
import multiprocessing
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _store_based_barrier

WORLD = 2
VERSIONS = [1, 2]


def forward(value, layers):
    hidden = torch.full((512, 512), float(value))
    return functools.reduce(torch.mm, [torch.eye(512)] * layers, hidden)


def rank_main(rank, root, fixed):
    torch.set_num_threads(1)
    store = dist.FileStore(str(root / "store"), WORLD)
    loaded = []
    for version in VERSIONS:
        if rank == 0:
            store.set("weights", str(version))
        else:
            forward(version, layers=12)  # the requests that are still being served
        name = f"update-{version}" if fixed else "update"
        _store_based_barrier(rank, store, name, WORLD, timedelta(seconds=20))
        if rank == 1:
            loaded.append(int(store.get("weights")))
    if rank == 1:
        assert loaded[-1] == VERSIONS[-1]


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
    launch(tmp_path, fixed=False, timeout=20)


def test_fixed(tmp_path):
    launch(tmp_path, fixed=True, timeout=20)
