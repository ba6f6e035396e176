"""A port that was free when it was picked is bound only later.

The launcher finds a port by binding port 0 and closing the socket, and rank 0
binds that number once it has started. In between the port belongs to nobody, and
whatever takes it makes rank 0 fail with "Address already in use".

Source: pytorch/pytorch#66953
Window: test_port_taken.py: reserved.close()
Window: test_port_taken.py: port = reserved.getsockname()[1]
Window: test_port_taken.py: listener = socket.create_server((HOST, port))
Forced by: Binding the chosen loopback port from another socket after the launcher closes it and before rank 0 binds it.
Cause: port_taken
"""

import multiprocessing
import os
import socket
import time
from datetime import timedelta

import torch
import torch.distributed as dist

WORLD = 2
HOST = "127.0.0.1"
LIMIT = timedelta(seconds=20)


def open_store(rank, port, listener, serving):
    if rank != 0:
        assert serving.wait(20)
        return dist.TCPStore(HOST, port, is_master=False, timeout=LIMIT)
    if listener is None:
        listener = socket.create_server((HOST, port))
    serving.set()
    return dist.TCPStore(
        HOST,
        port,
        is_master=True,
        timeout=LIMIT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def rank_main(rank, port, listener, serving):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = open_store(rank, port, listener, serving)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD, timeout=LIMIT)
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == WORLD
    dist.destroy_process_group()


def launch(port, listener, timeout):
    ctx = multiprocessing.get_context("fork")
    serving = ctx.Event()
    ranks = [
        ctx.Process(target=rank_main, args=(rank, port, listener, serving), daemon=True)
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
    reserved = socket.create_server((HOST, 0))
    port = reserved.getsockname()[1]
    reserved.close()
    launch(port, None, timeout=4)


def test_fixed():
    with socket.create_server((HOST, 0)) as kept:
        launch(kept.getsockname()[1], kept, timeout=20)
