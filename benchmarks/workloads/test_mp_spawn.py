"""The all-reduce under torch.multiprocessing.spawn."""

import torch.multiprocessing as mp
from stopwatch import lap
from workloads.collective import all_reduce_in_new_group


def test_all_reduce(tmp_path):
    lap()
    mp.spawn(all_reduce_in_new_group, args=(2, tmp_path / "store"), nprocs=2)
