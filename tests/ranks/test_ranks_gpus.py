"""Selection and leasing of GPUs, with real processes over a stand-in nvidia-smi."""

import contextlib
import multiprocessing
import os
import shlex
import subprocess
import sys
import tempfile
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_raceprobe.agent.adapters.torch.cuda import stall_stream
from pytest_raceprobe.config import gpu_inventory
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.processes.ports import reserved_port
from pytest_raceprobe.ranks import gpus

UUIDS = ["GPU-aa11", "GPU-aa22", "GPU-bb33"]
INSTALLED = [gpu_inventory.Gpu(uuid, "Stand-in") for uuid in UUIDS]
HOLDER = """
import sys
from pytest_raceprobe.config import gpu_inventory
from pytest_raceprobe.ranks import gpus
with gpus.lease(int(sys.argv[1])) as leased:
    print(",".join(gpu.uuid for gpu in leased), flush=True)
    sys.stdin.read()
"""


def listing_of(uuids, instances=()):
    """The MIG instances are the last GPU's."""
    table = [f"{uuid}, Stand-in" for uuid in uuids]
    tree = [f"GPU {index}: Stand-in (UUID: {uuid})" for index, uuid in enumerate(uuids)]
    tree += [f"  MIG 1g.10gb     Device  0: (UUID: {uuid})" for uuid in instances]
    tree, table = (shlex.quote("\n".join(lines)) for lines in (tree, table))
    return f'if [ "$1" = -L ]; then echo {tree}; else echo {table}; fi'


def stand_in(folder, monkeypatch, script):
    program = folder / "nvidia-smi"
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)


@pytest.fixture(autouse=True)
def three_gpus(tmp_path, monkeypatch):
    stand_in(tmp_path, monkeypatch, listing_of(UUIDS))
    monkeypatch.setenv("RACEPROBE_LEASE_DIR", str(tmp_path / "leases"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def holder():
    started = []

    def start(count):
        command = [sys.executable, "-c", HOLDER, str(count)]
        pipe = subprocess.PIPE
        started.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("-1", []),
        ("2, 0", [2, 0]),
        ("1,7,0", [1]),
        ("0,0", []),
        ("GPU-bb,GPU-aa11", [2, 0]),
        ("GPU-aa", []),
        ("NoDevFiles", []),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(visible, expected):
    assert gpu_inventory.select(INSTALLED, visible) == [INSTALLED[index] for index in expected]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(["0", "1", "5", "-1", "", "²", "GPU-", *UUIDS]) | st.text("0G, ")))
def test_any_selection_is_of_distinct_installed_gpus(words):
    chosen = gpu_inventory.select(INSTALLED, ",".join(words))
    assert len(set(chosen) & set(INSTALLED)) == len(chosen)


def test_a_lease_is_all_or_nothing_dies_with_its_holder_and_goes_to_who_asked_first(holder):
    first, served = holder(2), []
    assert first.stdout.readline() == "GPU-aa11,GPU-aa22\n"

    def ask_for_one(_):
        """The third is free, but is kept for the lease that is waiting."""
        with contextlib.closing(gpus._attempts(INSTALLED, 1, contextlib.ExitStack())) as attempts:
            served.append(next(attempts))
        first.kill()

    with gpus.lease(3, ask_for_one) as leased:
        assert (served, leased) == ([[]], INSTALLED)
    assert "CUDA_VISIBLE_DEVICES" not in os.environ


def test_a_run_under_a_lease_shares_it_out(holder):
    with gpus.lease(2):
        assert {holder(1).stdout.readline(), holder(1).stdout.readline()} == {
            "GPU-aa11\n",
            "GPU-aa22\n",
        }


def test_an_unusable_lease_folder_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("RACEPROBE_LEASE_DIR", str(tmp_path / "nvidia-smi" / "leases"))
    with pytest.raises(UsageError, match="RACEPROBE_LEASE_DIR"), gpus.lease(1):
        pass


@pytest.mark.skipif(os.getuid() != 0, reason="only root can become another user")
def test_another_user_leases_in_the_same_folder(monkeypatch):
    def as_another_user():
        os.setuid(65534)
        with gpus.lease(2) as leased:
            assert leased == INSTALLED[1:]

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        monkeypatch.setenv("RACEPROBE_LEASE_DIR", f"{folder}/leases")
        with gpus.lease(2):
            pass
        with gpus.lease(1):
            monkeypatch.setitem(os.environ, "RACEPROBE_LEASE_DIR", f"{folder}/leases")
            del os.environ["CUDA_VISIBLE_DEVICES"]
            other = multiprocessing.get_context("fork").Process(target=as_another_user)
            other.start()
            other.join()
    assert other.exitcode == 0


def test_uuids_are_kept_for_a_user_who_wrote_them(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-bb,GPU-aa11")
    with gpus.lease(1):
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "GPU-bb33"


def test_each_rank_gets_a_mig_instance_of_its_own(tmp_path, monkeypatch):
    stand_in(tmp_path, monkeypatch, listing_of(UUIDS[:2], ["MIG-1", "MIG-2"]))
    assert [gpu.uuid for gpu in gpu_inventory.usable_gpus()] == ["GPU-aa11", "MIG-1", "MIG-2"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with gpus.lease(2):
        shown = [gpus.share_of(rank)["CUDA_VISIBLE_DEVICES"] for rank in range(3)]
    assert shown == ["MIG-1", "MIG-2", "MIG-1"]


def test_a_broken_driver_is_not_a_host_without_gpus(tmp_path, monkeypatch):
    stand_in(tmp_path, monkeypatch, "echo 'Driver/library version mismatch'; exit 18")
    with pytest.raises(UsageError, match="18: Driver/library version mismatch"), gpus.lease(1):
        pass
    assert gpu_inventory.visible_gpus() == []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpu_inventory.usable_gpus() == []
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    stand_in(tmp_path, monkeypatch, "echo 'No devices were found'; exit 6")
    assert gpu_inventory.usable_gpus() == []


def test_ranks_and_children_see_only_their_lease(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    source = """
        import os, subprocess, sys
        import pytest

        def visible(rank=None):
            return os.environ["CUDA_VISIBLE_DEVICES"]

        @pytest.mark.ranks(3, gpus=2, start_method=["fork", "spawn", "forkserver"])
        def test_ranks(ranks):
            assert {result.value for result in ranks.spawn(visible)} == {"2,0"}

        @pytest.mark.raceprobe(2, gpus=1)
        def test_own_child():
            shown = subprocess.getoutput("echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER")
            assert shown == "2 PCI_BUS_ID"

        def test_afterwards(ranks):
            assert ranks.spawn(visible)[0].value == visible() == "2,0"
            assert "torch" not in sys.modules

        @pytest.mark.ranks(2, gpus=3)
        def test_too_few(ranks): ...

        @pytest.mark.raceprobe(gpus=3)
        def test_too_few_probed(): ...
    """
    run = project.run(source, "-rs")
    run.result.assert_outcomes(passed=5, skipped=2)
    assert "needs 3 GPUs, and 2 can be seen (CUDA_VISIBLE_DEVICES='2,0')" in run.out
    run = project.run(None, "--race-require-gpu", "-k", "too_few")
    outcomes = run.result.parseoutcomes()
    assert outcomes.get("failed", 0) + outcomes.get("errors", 0) == 2
    assert "--race-require-gpu forbids a skip" in run.out


def test_waiting_for_a_lease_is_not_trial_time(project, holder):
    busy = holder(3)
    busy.stdout.readline()
    run = project.run(f"""
        import os, threading
        import pytest

        if "CUDA_VISIBLE_DEVICES" not in os.environ:  # so not where it runs with its lease
            threading.Timer(2, os.kill, ({busy.pid}, 9)).start()

        @pytest.mark.raceprobe(3, gpus=1, timeout=0.5, duration="1s", jitter="off")
        def test_it(): ...
    """)
    assert (run.entry["outcome"], run.entry["trials"]) == ("passed", 3)
    assert max(map(int, run.entry["times"])) < 4 * 9  # 2 ** 9 ms


def test_xdist_workers_never_share_a_gpu(project):
    pytest.importorskip("xdist")
    source = """
        import os, time
        import pytest

        @pytest.mark.raceprobe(4, gpus=2, jitter="off")
        @pytest.mark.parametrize("copy", range(3))
        def test_it(copy):
            mine = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
            [os.mkdir(index) for index in mine]
            time.sleep(0.02)
            [os.rmdir(index) for index in mine]
    """
    project.run(source, "-n2", plugins=["xdist"]).result.assert_outcomes(passed=3)


@pytest.mark.torch
def test_backends_devices_and_a_fork_after_cuda(project):
    run = project.run("""
        import pytest, torch, torch.distributed as dist
        from pytest_raceprobe import device

        @pytest.mark.ranks(3, gpus=2, start_method="fork")
        def test_device(ranks):
            devices = [str(result.value) for result in ranks.spawn(lambda rank: device())]
            assert devices == ["cuda:0", "cuda:1", "cuda:0"]

        def test_no_lease():
            assert device() == torch.device("cpu")

        @pytest.fixture
        def has_nccl(monkeypatch):
            monkeypatch.setattr(dist, "is_nccl_available", lambda: True)

        @pytest.mark.ranks([3, 4], backend="auto", start_method="fork")
        def test_auto(has_nccl, ranks):
            assert ranks.backend == ("nccl" if ranks.world_size == 3 else "gloo")

        @pytest.mark.ranks(4, backend=["nccl", "cpu:gloo,cuda:nccl"], start_method="fork")
        def test_too_few(ranks): ...

        @pytest.mark.ranks(2, backend="auto", gpus=4, start_method="fork")
        def test_auto_asks_for_too_many(ranks): ...

        @pytest.mark.ranks(2, backend="nccl", gpus=1, start_method="fork")
        def test_shared_gpu(ranks): ...

        @pytest.mark.ranks(1, gpus=1, start_method="fork")
        def test_initialised(ranks, monkeypatch):
            monkeypatch.setattr(torch.cuda, "_initialized", True)
            ranks.spawn(print)

        @pytest.mark.ranks(1, gpus=1, start_method="fork")
        def test_only_counted(ranks, monkeypatch):
            monkeypatch.setattr(torch.cuda, "_is_compiled", lambda: True)
            monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
            ranks.spawn(print)
    """)
    run.result.assert_outcomes(passed=4, skipped=3, errors=1, failed=2)
    assert "NCCL needs a GPU for each rank" in run.out
    run.result.stdout.fnmatch_lines(["CUDA was initialised in pytest's process*forkserver*"] * 2)


def test_waiting_for_a_lease_is_told(holder):
    other, told = holder(3), []
    other.stdout.readline()

    def tell(line):
        told.append(line)
        other.stdin.close()

    with gpus.lease(1, tell):
        assert "waiting to lease 1 of 3 GPUs" in told[0]


def test_a_running_forkservers_children_have_the_lease_of_today(project):
    source = """
        import multiprocessing, os
        import pytest

        @pytest.mark.parametrize("_", [
            *(pytest.param(n, marks=pytest.mark.raceprobe(1, gpus=n)) for n in (1, 2)), 0
        ])
        def test_it(_):
            with multiprocessing.get_context("forkserver").Pool(1) as pool:
                seen = pool.apply(os.getenv, ["CUDA_VISIBLE_DEVICES"])
            assert seen == os.getenv("CUDA_VISIBLE_DEVICES")
    """
    project.run(source).result.assert_outcomes(passed=3)


def test_copies_in_lockstep_share_one_lease(project):
    project.write("""
        import os

        def test_it():
            assert os.environ["CUDA_VISIBLE_DEVICES"] == "0,1,2"
    """)
    with reserved_port() as port:
        env = {**os.environ, "WORLD_SIZE": "2", "MASTER_PORT": str(port)}
        command = project.command("--race-trials=2", "--race-gpus=3")
        copies = [subprocess.Popen(command, env={**env, "RANK": rank}) for rank in "01"]
        try:
            assert [copy.wait(120) for copy in copies] == [0, 0]
        finally:
            for copy in copies:
                copy.kill()


def test_a_stall_goes_to_each_gpu_that_has_tensors(monkeypatch):
    current, stalled = [0], []

    @contextlib.contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()

    cuda = types.SimpleNamespace(
        _initialized=True,
        device=device,
        device_count=lambda: 3,
        memory_reserved=lambda index: index > 0,
        current_device=lambda: current[-1],
        is_current_stream_capturing=bool,
        get_device_properties=str,
        _sleep=lambda cycles: stalled.append(current[-1]),
    )
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    stall_stream(0.01)
    assert stalled == [1, 2]


def test_a_leased_test_runs_where_its_lease_was_there_before_any_import(project):
    source = """
        import os, pytest

        AT_IMPORT = os.environ.get("CUDA_VISIBLE_DEVICES")  # all that a driver would ever read

        @pytest.mark.raceprobe(2, gpus=1, jitter="off")
        def test_leased():
            assert AT_IMPORT == os.environ["CUDA_VISIBLE_DEVICES"] == "0"
            os.environ["HAS_STARTED_CUDA"] = "1"

        def test_later():
            assert "HAS_STARTED_CUDA" not in os.environ
    """
    run = project.run(source)
    run.result.assert_outcomes(passed=2)
    assert run["test_leased"]["trials"] == 2


@pytest.mark.torch
def test_a_backend_that_cannot_have_its_gpus_is_refused(project, tmp_path, monkeypatch):
    stand_in(tmp_path, monkeypatch, listing_of(UUIDS[:1], ["MIG-a", "MIG-b"]))
    source = """
        import pytest

        @pytest.mark.ranks(2, backend=["auto", "nccl"])
        def test_it(): ...
    """
    run = project.run(source, "--race-require-gpu")
    run.result.assert_outcomes(failed=2)
    assert 'backend="auto" would run on the CPU' in run.out
    assert "NCCL can't join MIG instances" in run.out


def test_indexes_are_refused_where_cuda_may_number_the_cards_otherwise(tmp_path, monkeypatch):
    stand_in(tmp_path, monkeypatch, "echo GPU-a, Slow; echo GPU-b, Fast")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    with pytest.raises(UsageError, match="Set CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        gpu_inventory.usable_gpus()
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert [gpu.name for gpu in gpu_inventory.usable_gpus()] == ["Slow"]


def test_a_host_without_nvidia_smi_can_give_its_count(tmp_path, monkeypatch):
    stand_in(tmp_path, monkeypatch, "exit 9")
    monkeypatch.setenv("RACEPROBE_GPU_COUNT", "4")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    with gpus.lease(1):
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "2"
    monkeypatch.setenv("RACEPROBE_GPU_COUNT", "four")
    with pytest.raises(UsageError, match="RACEPROBE_GPU_COUNT must be"):
        gpu_inventory.usable_gpus()
