"""Real gloo groups that disagree: the finding names the first disagreement."""

import pytest

pytestmark = pytest.mark.torch

SOURCE = """
    import collections, datetime, os, sys, threading, time
    import pytest, torch, torch.distributed as dist
    from pytest_raceprobe.execution import native_frames

    native_frames._PROGRAM = "no-py-spy"
    pytestmark = [
        pytest.mark.raceprobe(1, jitter="off", timeout=2),
        pytest.mark.ranks(2, backend="gloo", start_method="fork"),
    ]
    calls = collections.Counter()

    def reduce(size=1, **options):
        return dist.all_reduce(torch.ones(size), **options)

    def order(rank):
        reduce()
        steps = [lambda: reduce(async_op=True), lambda: dist.barrier(async_op=True)]
        [work.wait() for work in [step() for step in steps[::-1 if rank else 1]]]

    def test_order(ranks):
        ranks.spawn(order)

    def test_shape(ranks):
        ranks.spawn(lambda rank: reduce(4 + 4 * rank))

    @pytest.mark.ranks(3, backend="gloo", start_method="fork")
    def test_absent(ranks):
        ranks.spawn(lambda rank: (reduce(), time.sleep(600) if rank == 2 else dist.barrier()))

    @pytest.mark.ranks(3, backend="gloo", start_method="fork")
    def test_subgroup(ranks):
        def work(rank):
            group = dist.new_group([0, 2])
            time.sleep(600) if rank else reduce(group=group)
        ranks.spawn(work)

    def test_returned(ranks):
        ranks.spawn(lambda rank: (reduce(), rank or dist.barrier()))

    @pytest.mark.ranks(2, backend="gloo", start_method="fork", reuse=True)
    def test_kept(ranks):
        ranks.spawn(lambda rank: reduce())
        ranks.spawn(lambda rank: rank or dist.barrier())

    def threads(rank):
        def save():
            dist.barrier(async_op=True)
        thread = threading.Thread(target=save)
        steps = [lambda: (thread.start(), thread.join()), lambda: reduce(async_op=True)]
        [step() for step in steps[::-1 if rank else 1]]
        dist.barrier()

    def test_threads(ranks):
        ranks.spawn(threads)

    @pytest.mark.raceprobe(1, jitter="off")
    @pytest.mark.ranks(2, backend="gloo", start_method="fork", group_timeout=2)
    def test_group_timeout(ranks):
        ranks.spawn(order)

    def own_child(rank, store, seconds):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        timeout = datetime.timedelta(seconds=seconds)
        dist.init_process_group("gloo", f"file://{store}", timeout, 2, rank)
        order(rank)

    @pytest.mark.raceprobe(1, jitter="off", timeout=3)
    @pytest.mark.parametrize("seconds", [1.5, 600])
    def test_own_children(ranks, tmp_path, seconds):
        arguments = (tmp_path / "store", seconds)
        torch.multiprocessing.start_processes(own_child, arguments, 2, start_method="fork")

    @pytest.mark.raceprobe(6, jitter="off")
    @pytest.mark.ranks(3, backend="gloo", start_method="fork")
    @pytest.mark.parametrize("fault", ["1 / 0", "os._exit(0)", "sys.exit(0)", "os.abort()"])
    def test_echoes(ranks, fault):
        calls[fault] += 1

        def work(rank):
            dist.barrier()
            if rank == calls[fault] % 3:
                eval(fault)
            reduce()
        ranks.spawn(work)

    def test_torchs_spawn(ranks):
        torch.multiprocessing.start_processes(lambda rank: 1 / rank, nprocs=2, start_method="fork")

    def test_unrelated(ranks):
        ranks.spawn(lambda rank: reduce(), world_size=3)
        ranks.spawn(lambda rank: (dist.barrier(), 1 / rank))
"""


def story(entry):
    [finding] = entry["findings"]
    return "\n".join([finding["summary"], *finding["notes"]])


@pytest.mark.flight_recorder
@pytest.mark.slow
def test_disagreements_and_echoes(project):
    run = project.run(SOURCE)
    crossed = "ranks issued all_reduce and barrier at the same turn"
    for name in ("order", "group_timeout", "own_children[1.5]", "own_children[600]"):
        entry = run[f"test_{name}"]
        assert story(entry).startswith(crossed), name
        assert "collective 2 of group default: rank0 issued all_reduce" in story(entry)
        assert "they were issued in a different order" in story(entry)
        assert {one["rank"] for one in entry["findings"][0]["collectives"]} == {0, 1}
    assert "ranks gave all_reduce different shapes" in story(run["test_shape"])
    assert "[8]" in story(run["test_shape"])
    assert "rank2 never arrived at barrier" in story(run["test_absent"])
    assert "but rank2 never arrived at all_reduce" in story(run["test_subgroup"])
    assert "rank1 never arrived at barrier" in story(run["test_returned"])
    assert "rank1 never arrived at barrier" in story(run["test_kept"])
    assert "two threads on one process group" in story(run["test_threads"])
    assert "rank0/save" in story(run["test_threads"])
    for fault, cause in (
        ("1 / 0", "ZeroDivisionError in rank1"),
        ("os._exit(0)", "rank1 left early through os._exit(0)"),
        ("sys.exit(0)", "rank1 left early through sys.exit(0)"),
        ("os.abort()", "rank1 died of SIGABRT"),
    ):
        assert story(run[f"test_echoes[{fault}]"]).startswith(cause)
        assert run[f"test_echoes[{fault}]"]["failures"] == 6
    assert story(run["test_torchs_spawn"]).startswith("ZeroDivisionError in rank0 at test_it")
    assert story(run["test_unrelated"]).startswith("ZeroDivisionError in rank0")
