"""A Value made in the fork context reaches DataLoader workers that were not forked.

Its lock is a semaphore that only a forked child can use. Python 3.11.7 refuses with RuntimeError
as the worker starts; on 3.11.2 the worker dies of SIGSEGV. The failure is certain, and each new
worker has to import torch, so there are few trials.

Source: pytorch/pytorch#105514
"""

import functools
import multiprocessing

import pytest

data = pytest.importorskip("torch.utils.data")

pytestmark = [
    pytest.mark.raceprobe(trials=2, jitter="random"),
    pytest.mark.parametrize("starter", ["spawn", "forkserver"]),
]


def count_worker(started, worker_id):
    with started.get_lock():
        started.value += 1


def load(maker, starter):
    started = multiprocessing.get_context(maker).Value("i", 0)
    loader = data.DataLoader(
        range(4),
        batch_size=None,
        num_workers=1,
        worker_init_fn=functools.partial(count_worker, started),
        multiprocessing_context=starter,
    )
    assert list(loader) == [0, 1, 2, 3]
    assert started.value == 1


@pytest.mark.xfail(reason="only a forked worker can use a fork-context lock", strict=True)
def test_racy(starter):
    load(maker="fork", starter=starter)


def test_fixed(starter):
    load(maker=starter, starter=starter)
