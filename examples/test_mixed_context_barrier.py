"""A Barrier made in the fork context goes to ranks that were not forked.

The fork context unlinks a semaphore's name at once, so a rank that has to open it by name can't.
Python 3.11.7 refuses with RuntimeError in start(); on 3.11.2 the rank dies of SIGSEGV. The failure
is certain, so these tests vary who makes the barrier and who starts the ranks, with few trials.

Source: pytorch/pytorch#29855
"""

import multiprocessing

import pytest

pytestmark = pytest.mark.raceprobe(trials=3, jitter="random")


def meet(rank, barrier):
    return barrier.wait()


def check(ranks, context):
    results = ranks.spawn(meet, args=(context.Barrier(ranks.world_size),))
    assert sorted(result.value for result in results) == list(range(ranks.world_size))


@pytest.mark.xfail(reason="only a forked rank can use a fork-context semaphore", strict=True)
@pytest.mark.ranks(2, start_method=["spawn", "forkserver"])
def test_racy(ranks):
    check(ranks, multiprocessing.get_context("fork"))


@pytest.mark.ranks(2, start_method=["fork", "spawn", "forkserver"])
def test_fixed(ranks):
    check(ranks, ranks.context)


@pytest.mark.parametrize("maker", ["spawn", "forkserver"], ids="made_by_{}".format)
@pytest.mark.ranks(2, start_method=["fork", "spawn", "forkserver"])
def test_fixed_by_named_semaphores(ranks, maker):
    check(ranks, multiprocessing.get_context(maker))
