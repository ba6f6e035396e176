"""What only real GPUs can show. Each test skips where its lease can't be had."""

import time

import pytest

from pytest_raceprobe import Pause, RankFailure, device, jitter

torch = pytest.importorskip("torch")
dist = torch.distributed
pytestmark = [pytest.mark.gpu, pytest.mark.torch]


def total(rank):
    tensor = torch.ones(1, device=device())
    dist.all_reduce(tensor)
    return tensor.item()


@pytest.mark.ranks(2, gpus=1, start_method=["spawn", "forkserver"])
def test_two_ranks_share_one_gpu():
    assert torch.cuda.device_count() == 1
    assert torch.ones(2, device=device()).sum().item() == 2


@pytest.mark.raceprobe(3)
@pytest.mark.ranks([1, 2], backend=["nccl", "cpu:gloo,cuda:nccl"])
def test_each_rank_has_its_device_and_its_group(ranks):
    results = ranks.spawn(lambda rank: (torch.cuda.current_device(), total(rank)))
    assert [one.value for one in results] == [(one.rank, ranks.world_size) for one in results]


@pytest.mark.raceprobe(5, jitter="off")
@pytest.mark.ranks(1, backend="auto", gpus=1, reuse=True)
def test_auto_picks_nccl_and_keeps_it():
    assert (dist.get_backend(), total(0)) == ("nccl", 1)


@pytest.mark.raceprobe(3, pauses=[Pause(actor="rank0", at="stall", ms=500, on="cuda")])
@pytest.mark.ranks(1, gpus=1)
def test_a_cuda_pause_stalls_the_stream_and_not_the_thread():
    torch.ones(1, device=device()).item()
    jitter("stall")
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


@pytest.mark.ranks(1, gpus=1)
def test_a_returned_tensor_leaves_cuda_alone_in_pytest(ranks):
    [result] = ranks.spawn(lambda rank: torch.ones(1, device=device()))
    assert (result.value.device.type, torch.cuda.is_initialized()) == ("cpu", False)


@pytest.mark.ranks(2, backend="nccl", group_timeout=10)
def test_a_rank_that_never_arrives_fails_the_test(ranks):
    with pytest.raises(RankFailure):
        ranks.spawn(lambda rank: (total(rank), time.sleep(600) if rank else total(rank)))
