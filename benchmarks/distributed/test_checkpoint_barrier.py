"""Rank 0 saves a checkpoint, all ranks validate, and all load it. No barrier follows the save.

Four DDP ranks with DataLoader workers have about 2,000 sites, nearly all in torch's and multiprocessing's plumbing.

Source: the barrier that PyTorch's DDP tutorial puts between a save and a load
Window: test_checkpoint_barrier.py: torch.save(net.module.state_dict(), folder / "last.pt")
Must: last\\.pt
Forced by: Holding rank 0 for 0.5 s before it saves.
"""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

pytestmark = pytest.mark.ranks(4, backend="gloo")


def resume(folder, fixed):
    torch.manual_seed(0)
    net = DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    data = torch.randn(16, 4)
    loading = {"batch_size": 2, "num_workers": 1, "multiprocessing_context": "fork"}
    for batch in DataLoader(data, sampler=DistributedSampler(data), **loading):
        optimizer.zero_grad()
        net(batch).sum().backward()
        optimizer.step()
    if dist.get_rank() == 0:
        torch.save(net.module.state_dict(), folder / "last.pt")
    if fixed:
        dist.barrier()
    for batch in DataLoader(data, **loading):
        net.module(batch)
    net.module.load_state_dict(torch.load(folder / "last.pt"))


def test_racy(tmp_path):
    resume(tmp_path, fixed=False)


def test_fixed(tmp_path):
    resume(tmp_path, fixed=True)
