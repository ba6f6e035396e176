"""async_save's thread and the main thread issue collectives on one process group.

Nothing orders the two threads, so one rank can issue the barrier first and another the save's
gather, and both hang. Their stacks look the same: only the order of collectives shows the cause.
The fix is a group that only the save uses.

Source: pytorch/pytorch#123447
"""

import pytest

from pytest_raceprobe import device

torch = pytest.importorskip("torch")
dist = pytest.importorskip("torch.distributed")

if not dist.is_available():
    pytest.skip("this torch was built without torch.distributed", allow_module_level=True)

dcp = pytest.importorskip("torch.distributed.checkpoint")

pytestmark = pytest.mark.skipif(
    not hasattr(dcp, "async_save"), reason="this torch has no async_save"
)
crossed = pytest.mark.xfail(reason="the barrier and the save's collectives cross")


def save_and_sync(rank, folder, own_group):
    group = dist.new_group(backend="gloo") if own_group else None
    state = {"weight": torch.arange(16.0, device=device())}

    saving = dcp.async_save(state, checkpoint_id=folder, process_group=group)
    if device().type == "cpu":
        dist.barrier()
    else:
        # The save uses the group's gloo half. A barrier would take the NCCL half, and not cross it.
        dist.all_reduce(torch.ones(1))
    saving.result()

    assert (folder / ".metadata").exists()


# Every failure is a hang that lasts the whole timeout, so it's short. Pauses don't count.
@crossed
@pytest.mark.raceprobe(trials=30, stop_after=1, timeout="2s")
@pytest.mark.ranks(2, backend="gloo", start_method="fork")
def test_racy(ranks, tmp_path):
    ranks.spawn(save_and_sync, args=(tmp_path / "checkpoint", False))


@pytest.mark.raceprobe(trials=30, timeout="30s")
@pytest.mark.ranks(2, backend="gloo", start_method="fork")
def test_fixed(ranks, tmp_path):
    ranks.spawn(save_and_sync, args=(tmp_path / "checkpoint", True))


def save_and_sync_on_gpus(rank, folder, own_group):
    dist.all_reduce(torch.ones(1, device=device()))
    save_and_sync(rank, folder, own_group)


# The timeout has to cover NCCL's set-up, which the first all_reduce pays for.
@crossed
@pytest.mark.gpu
@pytest.mark.raceprobe(trials=100, timeout="20s")
@pytest.mark.ranks(2, backend="cpu:gloo,cuda:nccl", gpus=2)
def test_racy_gpu(ranks, tmp_path):
    ranks.spawn(save_and_sync_on_gpus, args=(tmp_path / "checkpoint", False))


@pytest.mark.gpu
@pytest.mark.raceprobe(trials=100, timeout="60s")
@pytest.mark.ranks(2, backend="cpu:gloo,cuda:nccl", gpus=2)
def test_fixed_gpu(ranks, tmp_path):
    ranks.spawn(save_and_sync_on_gpus, args=(tmp_path / "checkpoint", True))
