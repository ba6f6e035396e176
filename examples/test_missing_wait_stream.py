"""A batch is copied on a side stream and read on the default one, with no wait_stream between.

The copy is small, so it has nearly always landed by the time Python launches the next kernel. A
sleep on the host only gives it longer. It takes a stall of the side stream, Pause(on="cuda"), to
make the default stream read the previous batch.
"""

import pytest

from pytest_raceprobe import device

torch = pytest.importorskip("torch")

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.raceprobe(trials=100),
    # Keeping the rank saves setting up CUDA in every trial.
    pytest.mark.ranks(1, gpus=1, reuse=True),
]

SIZE = 1024


def sum_batches(rank, wait):
    # Pinned, because a copy from pageable memory may block the host until it's done. Several,
    # because CUDA may synchronise as it loads a kernel, which hides the race on the first batch.
    batches = [torch.full((SIZE,), step).pin_memory() for step in (1, 2, 3)]
    on_gpu = torch.zeros_like(batches[0], device=device())
    compute, copy = torch.cuda.current_stream(), torch.cuda.Stream()
    sums = []
    for batch in batches:
        copy.wait_stream(compute)
        with torch.cuda.stream(copy):
            on_gpu.copy_(batch, non_blocking=True)
        if wait:
            compute.wait_stream(copy)
        sums.append(on_gpu.sum().item())
    torch.cuda.synchronize()
    assert sums == [SIZE, 2 * SIZE, 3 * SIZE]


@pytest.mark.xfail(reason="the default stream doesn't wait for the copy")
def test_racy(ranks):
    ranks.spawn(sum_batches, args=(False,))


def test_fixed(ranks):
    ranks.spawn(sum_batches, args=(True,))
