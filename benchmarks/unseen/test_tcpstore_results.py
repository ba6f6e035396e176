"""The rank that hosts the store leaves while another still reads from it.

The ranks end by exchanging results through a TCPStore. Rank 0 has them all as soon
as the other has written, and its exit takes the store's server with it.

Source: pytorch/pytorch#74931 (also pytorch/pytorch#69520)
Start method: fork
Window: test_tcpstore_results.py: results = [int(store.get(f"result/{peer}")) for peer in range(WORLD)]
Window: test_tcpstore_results.py: results = exchange(store, rank)
Window: test_tcpstore_results.py: forward(sum(results), layers=8)
Window: test_tcpstore_results.py: del store
Forced by: holding rank 1 before it reads until rank 0 has closed the store.
"""

import functools
import multiprocessing
import socket
import time
from datetime import timedelta

import torch
import torch.distributed as dist

WORLD = 2
HOST = "127.0.0.1"


def forward(value, layers):
    hidden = torch.full((512, 512), float(value))
    return functools.reduce(torch.mm, [torch.eye(512)] * layers, hidden)


def open_store(rank, listener):
    port = listener.getsockname()[1]
    options = (
        {"master_listen_fd": listener.detach(), "wait_for_workers": False} if rank == 0 else {}
    )
    return dist.TCPStore(HOST, port, is_master=rank == 0, timeout=timedelta(seconds=20), **options)


def exchange(store, rank):
    store.set(f"result/{rank}", str(rank + 1))
    results = [int(store.get(f"result/{peer}")) for peer in range(WORLD)]
    assert results == [1, 2]
    return results


def rank_main(rank, listener, fixed):
    torch.set_num_threads(1)
    store = open_store(rank, listener)
    results = exchange(store, rank)
    if fixed:
        store.set(f"finished/{rank}", "yes")
    if rank == 0:
        forward(sum(results), layers=8)
        if fixed:
            store.wait([f"finished/{peer}" for peer in range(WORLD)])
    del store


def launch(listener, fixed, timeout):
    ctx = multiprocessing.get_context("fork")
    ranks = [
        ctx.Process(target=rank_main, args=(rank, listener, fixed), daemon=True)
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


def test_racy():
    with socket.create_server((HOST, 0)) as listener:
        launch(listener, fixed=False, timeout=20)


def test_fixed():
    with socket.create_server((HOST, 0)) as listener:
        launch(listener, fixed=True, timeout=20)
