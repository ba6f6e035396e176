"""Ranks with tensors, process groups, RPC and DataLoader."""

import os
import time

import pytest

from pytest_raceprobe import RankFailure, device

torch = pytest.importorskip("torch")
dist = torch.distributed
pytestmark = pytest.mark.torch


def total(rank):
    tensor = torch.tensor([rank + 1.0], device=device())
    dist.all_reduce(tensor)
    return tensor


def write_to_both(rank, private, shared):
    private[rank] = shared[rank] = 1
    return total(rank), dist.get_backend(), torch.get_num_threads(), private


@pytest.mark.ranks(2, backend="GLOO", start_method=["fork", "spawn", "forkserver"])
def test_a_group_is_ready_and_only_shared_tensors_are_shared(ranks):
    private, shared = torch.zeros(2), torch.zeros(2).share_memory_()
    for result in ranks.spawn(write_to_both, args=(private, shared)):
        summed, backend, threads, own = result.value
        assert (summed.item(), backend, threads, own.sum().item()) == (3, "gloo", 1, 1)
    assert (private.tolist(), shared.tolist()) == ([0, 0], [1, 1])
    assert not private.is_shared()


def test_a_models_shared_parameters_stay_shared(ranks):
    shared, private = torch.nn.Linear(1, 1).share_memory(), torch.nn.Linear(1, 1)
    computed = private(torch.ones(1))

    def work(rank):
        with torch.no_grad():
            shared.weight.fill_(5)
            private.weight.fill_(5)
        return type(shared.weight), shared.weight.requires_grad, computed.shape

    assert ranks.spawn(work)[0].value == (torch.nn.Parameter, True, (1,))
    assert shared.weight.item() == 5
    assert private.weight.item() != 5


@pytest.mark.ranks(2, start_method="fork")
def test_a_fork_after_a_large_op_does_not_hang(ranks):
    torch.ones(2000, 2000).sum()
    assert ranks.spawn(lambda rank: torch.ones(2000, 2000).sum().item())[0].value == 4e6


def test_a_plain_init_process_group_works_again_and_again(ranks):
    def work(rank):
        dist.init_process_group("gloo")
        summed = total(rank).item()
        dist.destroy_process_group()
        return summed

    assert [ranks.spawn(work, world_size=size)[0].value for size in (2, 3, 1)] == [3, 6, 1]


def test_a_plain_init_rpc_works(ranks):
    def work(rank):
        from torch.distributed import rpc

        rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2)
        answer = rpc.rpc_sync(f"worker{1 - rank}", os.getenv, args=("RANK",))
        rpc.shutdown()
        return answer

    assert [result.value for result in ranks.spawn(work)] == ["1", "0"]


@pytest.mark.ranks(2, backend="gloo")
def test_a_script_gets_the_group(ranks):
    source = """
        import torch, torch.distributed as dist
        tensor = torch.ones(1)
        dist.all_reduce(tensor)
        print(tensor.item())
    """
    assert [result.stdout for result in ranks.python(source)] == ["2.0\n"] * 2


@pytest.mark.ranks(2, backend="gloo")
def test_a_rank_may_destroy_the_group_itself(ranks):
    results = ranks.spawn(lambda rank: (total(rank), dist.destroy_process_group()))
    assert [result.exitcode for result in results] == [0, 0]


@pytest.mark.ranks(1, start_method=["fork", "forkserver"])
def test_a_rank_can_run_a_data_loader(ranks):
    def work(rank):
        loader = torch.utils.data.DataLoader(range(8), batch_size=4, num_workers=1)
        return [batch.tolist() for batch in loader]

    assert ranks.spawn(work)[0].value == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_preloaded_ranks_draw_different_numbers(ranks):
    def draw(rank):
        import random

        import numpy

        return torch.rand(1, dtype=torch.float64).item(), numpy.random.rand(), random.random()

    draws = [result.value for _ in range(2) for result in ranks.spawn(draw)]
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [4, 4, 4]


def test_a_large_tensor_comes_back(ranks):
    [result] = ranks.spawn(lambda rank: torch.ones(50_000_000), world_size=1)
    assert result.value.shape == (50_000_000,)
    assert result.value[-1] == 1


@pytest.mark.ranks(3, backend="gloo")
def test_the_rank_that_died_is_blamed_and_not_its_peers(ranks):
    with pytest.raises(RankFailure, match=r"^rank2 died of SIGKILL"):
        ranks.spawn(lambda rank: os.kill(os.getpid(), 9) if rank == 2 else total(rank))


@pytest.mark.ranks(2, backend="gloo")
def test_without_check_a_survivor_sees_its_peer_go(ranks):
    survivor, _ = ranks.spawn(lambda rank: 1 / 0 if rank else total(rank), check=False)
    assert isinstance(survivor.exception, RuntimeError)


@pytest.mark.flight_recorder
@pytest.mark.ranks(2, backend="gloo", group_timeout="2s")
def test_the_groups_timeout_names_the_absent_rank(ranks):
    with pytest.raises(RankFailure, match="rank1 never arrived at all_reduce"):
        ranks.spawn(lambda rank: time.sleep(600) if rank else total(rank))


@pytest.mark.ranks(2, backend="gloo", initializer=lambda rank: 1 / rank)
def test_a_failure_before_the_group_ends_the_rest_even_without_check(ranks):
    with pytest.raises(RankFailure, match="rank0 raised ZeroDivisionError"):
        ranks.spawn(total, check=False)


@pytest.mark.raceprobe(10, jitter="off")
@pytest.mark.ranks([2, 3, 8], backend="gloo")
@pytest.mark.slow
def test_leaving_right_after_the_last_collective_fails_no_peer(ranks):
    def work(rank):
        tensor = torch.full((1000,), rank + 1.0)
        dist.broadcast(tensor, 0)
        return tensor[0].item()

    assert {result.value for result in ranks.spawn(work)} == {1}
