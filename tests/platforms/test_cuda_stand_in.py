"""A CUDA build of torch, made to believe in two GPUs. `tox -e cuda-stand-in` runs these.

The stand-in runs no kernel. It keeps two of CUDA's rules: the visible devices are read once, and
a fork can't go on.
"""

import os
import subprocess
from pathlib import Path

import pytest

STAND_IN = Path(__file__).with_name("stand_in_gpu")
pytestmark = pytest.mark.cuda_build


@pytest.fixture(autouse=True)
def two_gpus(tmp_path, monkeypatch):
    library = tmp_path / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", STAND_IN / "cudart.c", "-o", library], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("PATH", str(STAND_IN), prepend=os.pathsep)
    monkeypatch.setenv("RACEPROBE_LEASE_DIR", str(tmp_path / "leases"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_workers_that_have_started_cuda_compute_on_what_they_leased(project):
    source = """
        import pytest, torch

        @pytest.mark.skipif(not torch.cuda.is_available(), reason="this starts the driver")
        @pytest.mark.raceprobe(trials=4, gpus=1, jitter="off")
        def test_it():
            assert torch._C._cuda_getDeviceCount() == 1  # the driver's own answer
    """
    run = project.run(source, "-n2", plugins=("xdist",))
    assert (run.result.ret, run.entry["trials"]) == (0, 4), run.out


def test_a_lease_leaves_later_tests_all_the_gpus(project):
    source = """
        import pytest, torch

        @pytest.mark.raceprobe(trials=2, gpus=1)
        def test_one_gpu():
            torch.cuda.set_device(0)

        def test_two_gpus_not_probed():
            torch.cuda.set_device(1)

        @pytest.mark.raceprobe(trials=2, gpus=2)
        def test_two_gpus_probed():
            torch.cuda.set_device(1)
    """
    project.run(source).result.assert_outcomes(passed=3)


TRAINS_ON_THE_CPU = """
    import threading, time
    import pytest, torch

    def train():
        weight = torch.nn.Parameter(torch.ones(1))
        optimizer = torch.optim.Adam([weight])
        weight.sum().backward()
        optimizer.step()
        return weight.item()

    @pytest.mark.ranks(2, start_method="fork")
    def test_forks(ranks):
        assert ranks.spawn(lambda rank: train())[0].value == train()

    def test_sleeps():
        train()
        thread = threading.Thread(target=time.sleep, args=(0.5,))
        thread.start()
        thread.join()
"""


@pytest.mark.parametrize("test", ["test_forks", "test_sleeps"])
def test_an_optimizer_on_the_cpu_costs_neither_forks_nor_the_trial_clock(project, test):
    run = project.run(TRAINS_ON_THE_CPU, "--race-trials=6", "-k", test)
    assert (run.result.ret, run.entry["trials"], run.entry["real_time"]) == (0, 6, None), run.out
