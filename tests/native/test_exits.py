"""A process's exit is an event that others can be too late for."""

import sys

import pytest
from plugin_support import module

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the kernel shows the exit")

HOST = """
    import atexit, multiprocessing, socket

    def host(name, ready):
        cache = socket.socket(socket.AF_UNIX)
        cache.bind(name)
        cache.listen()
        host.cache = cache
        ready.set()
        if {waits}:
            cache.accept()
        atexit.register(lambda: time.sleep(0.1))

    def test_it(tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        context = multiprocessing.get_context("spawn")
        (child := context.Process(target=host, args=["cache", ready := context.Event()])).start()
        ready.wait()
        with socket.socket(socket.AF_UNIX) as client:
            client.connect("cache")
        child.join()
"""


def test_an_exit_that_ends_what_another_needs_is_the_cause(project):
    args = ("--race-trials=15", "--race-seed=1", "--race-strategy=outlive", "-x")
    finding = project.run(module(HOST.format(waits=False)), *args).finding
    assert "main/host exits before main has run test_it.py:" in finding["cause"]
    assert 'client.connect("cache")' in [step["text"] for step in finding["order"]]
    assert "until='<exit>', by='main/host'" in finding["replay"]["pinned"]

    token = finding["replay"]["token"]
    fixed = project.run(
        module(HOST.format(waits=True)), f"--race-replay={token}", "--race-trials=2"
    )
    assert fixed.result.ret == 0, fixed.out
    assert "the exit of main/host before main runs" in fixed.entry["ruled_out"][0]


@pytest.mark.torch("2.5")  # gloo's threads have no names in 2.4
@pytest.mark.slow
def test_a_gloo_worker_that_is_held_until_the_shutdown_aborts_a_warm_rank(project, monkeypatch):
    source = """
        import torch, torch.distributed as dist

        def train(rank, store, destroys):
            dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=2)
            dist.all_reduce(torch.ones(1))
            dist.destroy_process_group() if destroys or rank else None

        HELD = Pause(
            actor="rank0/pt_gloo_runloop",
            at="test_it::train::dist.all_reduce(torch.ones(1)) <native any>",
            until="<shutdown>",
            by="rank0",
        )

        @pytest.mark.raceprobe(4, pauses=[HELD], explain=0)
        @pytest.mark.parametrize("destroys", [False, True])
        def test_it(tmp_path, destroys):
            torch.multiprocessing.spawn(train, (tmp_path / "store", destroys), nprocs=2)
    """
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    run = project.run(module(source))
    # Only the first trial is cold. On an overloaded machine 1 in 180 exited all the same.
    assert run["test_it[False]"]["failures"] >= 2, run.out
    assert run["test_it[True]"]["failures"] == 0, run.out
    assert "rank0 exits while its native thread" in run["test_it[False]"]["findings"][0]["cause"]
    assert run["test_it[False]"]["findings"][0]["summary"] == "rank0 died of SIGABRT"
    assert "terminate called" in run["test_it[False]"]["findings"][0]["message"]
