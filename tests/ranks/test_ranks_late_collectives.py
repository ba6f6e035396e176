"""A later collective may finish before an asynchronous one, but only as gloo allows."""

import pytest

pytestmark = pytest.mark.torch

SOURCE = """
    import time
    import pytest, torch, torch.distributed as dist
    from pytest_raceprobe import Pause, jitter

    pytestmark = pytest.mark.ranks(2, backend="gloo", start_method="fork")

    def late(ms):
        pause = Pause(actor="rank0", at="issue", ms=ms, on="collective")
        return pytest.mark.raceprobe(1, pauses=[pause])

    def last_handle_only(rank):
        first, second = torch.ones(4), torch.ones(4)
        handles = [dist.all_reduce(first, async_op=True)]
        time.sleep(0.05)
        handles.append(dist.all_reduce(second, async_op=True))
        handles[-1].wait()
        assert first.tolist() == [2] * 4

    @pytest.mark.raceprobe(10, strategy="overtake", stop_after=1)
    def test_found(ranks):
        ranks.spawn(last_handle_only)

    def poll(is_done):
        while not is_done():
            time.sleep(0.001)

    WAITS = {
        "wait": lambda work, _: work.wait(),
        "poll": lambda work, _: poll(work.is_completed),
        "future": lambda work, total: work.get_future().wait()[0] is total or 1 / 0,
        "result": lambda work, total: work.wait() and work.result()[0] is total or 1 / 0,
        "barrier": lambda work, _: dist.barrier(),
        "later barrier": lambda work, _: dist.barrier(async_op=True).wait(),
    }

    @late(600_000)
    def test_every_way_to_wait(ranks):
        def work(rank):
            for name, wait in WAITS.items():
                total = torch.ones(2)
                jitter("issue")
                handle = dist.all_reduce(total, async_op=True)
                dist.all_reduce(torch.ones(1))
                assert rank or total.tolist() == [1, 1], name
                wait(handle, total)
                assert total.tolist() == [2, 2], name
            parts = [torch.zeros(1), torch.zeros(1)]
            jitter("issue")
            dist.all_gather(parts, torch.ones(1) + rank, async_op=True).wait()
            assert torch.cat(parts).tolist() == [1, 2]
        ranks.spawn(work)

    @late(20)
    def test_it_finishes_by_itself(ranks):
        def work(rank):
            total = torch.ones(1)
            jitter("issue")
            handle = dist.all_reduce(total, async_op=True)
            poll(lambda: total.item() == 2)
            handle.wait()
        ranks.spawn(work)
"""


@pytest.mark.slow
def test_a_missing_wait_shows_and_every_real_one_holds(project):
    run = project.run(SOURCE, "--race-seed=1")
    run.result.assert_outcomes(passed=2, failed=1)
    [finding] = run["test_found"]["findings"]
    assert finding["cause"].endswith("uses first before its collective has finished")
    assert [step["text"] for step in finding["order"]] == [
        "assert first.tolist() == [2] * 4",
        "handles = [dist.all_reduce(first, async_op=True)]",
    ]
    assert finding["replay"]["failures"] == finding["replay"]["trials"]


def test_ranks_that_outlive_the_trial_get_torchs_methods_back(project):
    source = """
        import pytest, torch, torch.distributed as dist
        from pytest_raceprobe import Pause, jitter

        def work(rank):
            dist.barrier()
            total = torch.ones(1)
            jitter("issue")
            dist.all_reduce(total, async_op=True).wait()
            assert total.item() == 2

        @pytest.mark.ranks(2, backend="gloo", start_method="fork", reuse=True)
        @pytest.mark.raceprobe(3, pauses=[Pause(actor="rank0", at="issue", ms=20, on="collective")])
        def test_it(ranks):
            ranks.spawn(work)
    """
    test = project.run(source)["test_it"]
    assert (test["trials"], test["findings"]) == (3, [])
