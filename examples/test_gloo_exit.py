"""Ranks exit while their gloo group is alive, and now and then one aborts.

A gloo worker wakes the rank as soon as a collective is done, and only then lets go of the tensor,
for which it needs the GIL. If the interpreter stops first, the thread is ended in a destructor:
"terminate called without an active exception". The fix is to destroy the group.

Source: pytorch/pytorch#190489, which is open
"""

import pytest

torch = pytest.importorskip("torch")
dist = pytest.importorskip("torch.distributed")

if not dist.is_available():
    pytest.skip("this torch was built without torch.distributed", allow_module_level=True)


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def train(rank, store, destroys):
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=2)
    dist.all_reduce(torch.ones(1))
    if destroys:
        dist.destroy_process_group()


# The `ranks` marker would destroy the group, so these start their own.
@pytest.mark.xfail(reason="a gloo worker is still at work as the interpreter stops")
@pytest.mark.raceprobe(trials=30, stop_after=1)
def test_racy(tmp_path):
    torch.multiprocessing.spawn(train, (tmp_path / "store", False), nprocs=2)


@pytest.mark.raceprobe(trials=15)
def test_fixed(tmp_path):
    torch.multiprocessing.spawn(train, (tmp_path / "store", True), nprocs=2)
