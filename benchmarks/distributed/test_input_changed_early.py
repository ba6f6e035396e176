"""A rank clears the input of an asynchronous all_gather before it has waited for it.

gloo's worker nearly always copies the input while the rank is still computing.

Source: the rule for async_op in the manual of torch.distributed
Must: pt_gloo_runloop
Window: test_input_changed_early.py: count.zero_()
Window: test_input_changed_early.py: handle = dist.all_gather(counts, count, async_op=True)
Forced by: Holding pt_gloo_runloop as it wakes to take the collective.
"""

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def work(rank, folder, fixed):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    count, counts = torch.tensor([rank + 1]), [torch.tensor([0]), torch.tensor([0])]
    dist.barrier()
    handle = dist.all_gather(counts, count, async_op=True)
    torch.ones(1024, 1024) @ torch.ones(1024, 1024)
    if fixed:
        handle.wait()
    count.zero_()
    handle.wait()
    dist.destroy_process_group()
    assert [each.item() for each in counts] == [1, 2]


def test_racy(tmp_path):
    mp.start_processes(work, (tmp_path, False), nprocs=2, start_method="fork")


def test_fixed(tmp_path):
    mp.start_processes(work, (tmp_path, True), nprocs=2, start_method="fork")
