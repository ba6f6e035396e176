"""The work of one rank, the same for raceprobe and its peers."""

import torch
import torch.distributed as dist


def all_reduce(rank):
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == dist.get_world_size()


def all_reduce_in_new_group(rank, world_size, store_file):
    store = dist.FileStore(str(store_file), world_size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    all_reduce(rank)
    dist.destroy_process_group()
