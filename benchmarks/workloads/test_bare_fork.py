"""The floor for fresh ranks: os.fork from a process that has torch, with no supervision."""

import os
import signal
import traceback

import torch
from stopwatch import lap
from workloads.collective import all_reduce_in_new_group


def fork_rank(rank, world_size, store_file):
    if pid := os.fork():
        return pid
    try:
        signal.alarm(60)  # or a rank whose peer died would wait out the group's half hour
        torch.set_num_threads(1)
        all_reduce_in_new_group(rank, world_size, store_file)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def test_fork_loop(tmp_path):
    world_size = int(os.environ["FORK_RANKS"])
    for trial in range(int(os.environ["FORK_TRIALS"])):
        lap()
        pids = [fork_rank(rank, world_size, tmp_path / str(trial)) for rank in range(world_size)]
        statuses = [os.waitpid(pid, 0)[1] for pid in pids]
        assert not any(statuses)
