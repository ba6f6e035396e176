"""What goes differently on GPUs, acted out on the CPU with real gloo groups."""

import pytest

pytestmark = pytest.mark.torch

SOURCE = """
    import ctypes, functools, os, time
    import pytest, torch, torch.distributed as dist
    from pytest_raceprobe.execution import native_frames
    from pytest_raceprobe.ranks import group

    native_frames._PROGRAM = "no-py-spy"
    pytestmark = pytest.mark.ranks(2, backend="gloo", start_method="fork")
    once = pytest.mark.raceprobe(1, jitter="off", timeout=2)

    def test_a_cuda_tensor_comes_back_on_the_cpu(ranks):
        def work(rank):
            torch.serialization.register_package(0, lambda _: "cuda:0", lambda *_: None)
            return {"weight": torch.nn.Parameter(torch.ones(2))}
        weight = ranks.spawn(work)[0].value["weight"]
        assert (weight.device.type, weight.tolist()) == ("cpu", [1, 1])

    def test_nccl_connects_at_once_and_the_store_has_the_timeout(ranks, monkeypatch, tmp_path):
        given = {}
        monkeypatch.setenv(group.GPU_COUNT_VARIABLE, "2")
        monkeypatch.setattr(dist, "init_process_group", lambda _, **more: given.update(more))
        group.join_group(group.Rendezvous("nccl", str(tmp_path / "store"), 7), 0, 1)
        assert (str(given["device_id"]), given["store"].timeout.seconds) == ("cuda:0", 7)

    def abort_in_a_native_thread():
        libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
        libc.pthread_create(ctypes.byref(thread), None, libc.abort, None)
        time.sleep(60)

    @once
    def test_subgroups(ranks):
        def work(rank):
            groups = [dist.new_group([0]), dist.new_group([1])]
            dist.all_reduce(torch.ones(1 + rank), group=groups[rank])
            dist.scatter(torch.ones(1), None if rank else [torch.ones(1)] * 2)
            dist.barrier()
            time.sleep(60) if rank else abort_in_a_native_thread()
        ranks.spawn(work)

    @once
    def test_healthy_scatter(ranks):
        def work(rank):
            dist.scatter(torch.ones(1), None if rank else [torch.ones(1)] * 2)
            time.sleep(60) if rank else dist.barrier()
        ranks.spawn(work)

    def synchronize():
        libc, lock = ctypes.CDLL(None), ctypes.c_int()
        libc.pthread_spin_init(ctypes.byref(lock), 0)
        libc.pthread_spin_lock(ctypes.byref(lock))
        libc.pthread_spin_lock(ctypes.byref(lock))

    @once
    def test_spinning(ranks):
        def work(rank):
            time.sleep(60) if rank else (dist.barrier(async_op=True), synchronize())
        ranks.spawn(work)

    @pytest.fixture
    def nccl_that_cant_shut_down(monkeypatch):
        join, stuck = dist.init_process_group, staticmethod(functools.partial(time.sleep, 60))

        def join_gloo(backend, device_id, **more):
            join("gloo", **more)
            if more["rank"] == 1:
                dist.ProcessGroup.shutdown = stuck
        monkeypatch.setattr(dist, "init_process_group", join_gloo)

    @once
    @pytest.mark.ranks(2, backend="nccl", start_method="fork")
    def test_leaving(nccl_that_cant_shut_down, ranks):
        ranks.spawn(lambda rank: os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"])
"""


def story(entry):
    [finding] = entry["findings"]
    return "\n".join([finding["summary"], *finding["notes"]])


@pytest.mark.slow
@pytest.mark.flight_recorder
def test_what_gpus_would_do(project, monkeypatch):
    program = project.write("#!/bin/sh\necho GPU-a, A; echo GPU-b, B", "bin/nvidia-smi")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=":")
    monkeypatch.setenv("RACEPROBE_LEASE_DIR", str(project.path / "leases"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    run = project.run(SOURCE)
    run.result.assert_outcomes(passed=2, failed=4)
    assert story(run["test_subgroups"]).startswith("rank0 died of SIGABRT")
    assert "rank1 never arrived at barrier" in story(run["test_healthy_scatter"])
    assert "scatter" not in story(run["test_healthy_scatter"]).replace("test_healthy_scatter", "")
    assert "rank1 never arrived at barrier" in story(run["test_spinning"])
    assert "rank1 had returned, and hung in destroy_process_group" in story(run["test_leaving"])
