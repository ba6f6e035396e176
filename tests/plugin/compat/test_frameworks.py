"""torch's test classes, Lightning's way of launching, and warnings as errors."""

import sys

import pytest

# What the plugin relies on in Lightning's launcher. benchmarks/suites has the real one.
LAUNCHER = """
import os, subprocess, sys

class _SubprocessScriptLauncher:
    num_processes = 2

    def __init__(self): self.procs = []

    def launch(self):
        if "LOCAL_RANK" not in os.environ:
            self._call_children_scripts()
        return os.environ["LOCAL_RANK"]

    def _call_children_scripts(self):
        os.environ["LOCAL_RANK"] = "0"
        self.procs.append(subprocess.Popen(sys.orig_argv, env={**os.environ, "LOCAL_RANK": "1"}))
"""


def test_a_test_that_launches_its_command_line_again_gets_a_fork_for_each_trial(project):
    project.write(LAUNCHER, "lightning_fabric/strategies/launchers/subprocess_script.py")
    probed = project.run(
        """
        import pytest

        def launch():
            from lightning_fabric.strategies.launchers import subprocess_script
            return subprocess_script._SubprocessScriptLauncher().launch()

        @pytest.mark.raceprobe(2)
        def test_passes(): print(launch(), file=open("ranks", "a"))

        @pytest.mark.raceprobe(1)
        def test_fails_in_the_other(): assert launch() == "0"

        @pytest.fixture(scope="module")
        def launched(): launch()

        @pytest.mark.raceprobe(2)
        def test_in_a_wide_fixture(launched): pass
        """,
        "--race-jitter=off",
    )
    assert probed["test_passes"]["strip"] == ".."
    assert sorted((project.path / "ranks").read_text().split()) == ["0", "0", "1", "1"]
    [finding] = probed["test_fails_in_the_other"]["findings"]
    assert finding["summary"] == "AssertionError in rank1 at test_it.py:11"
    assert "torchrun --nproc-per-node=2 -m pytest" in probed["test_in_a_wide_fixture"]["error"]


def test_a_probed_command_may_be_a_pytest_that_takes_warnings_for_errors(project):
    project.write("def test_it(): pass")
    pytest_words = [word for word in project.command("-Werror") if "--race-" not in word]
    command = [sys.executable, "-Werror", "-m", "pytest_raceprobe", "run", "--race-trials=1"]
    result = project.pytester.run(*command, "--", *pytest_words)
    assert result.ret == 0
    assert "no failures in 1 trial" in result.stdout.str()


@pytest.mark.torch("2.9")  # for MultiProcContinuousTest
@pytest.mark.slow
def test_torchs_test_classes_go_on_after_a_failure_and_name_the_rank(project, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    pytest.importorskip("expecttest")
    probed = project.run(
        """
        import itertools, multiprocessing
        import torch.distributed as dist
        from torch.testing._internal import common_distributed as common

        calls = itertools.count(1)

        class Kept(common.MultiProcContinuousTest):
            world_size = 2
            backend_str = classmethod(lambda cls: "gloo")
            device_type = classmethod(lambda cls: "cpu")

            def test_kept(self):
                dist.barrier()
                assert (self.rank, next(calls)) != (1, 2)

        class Threads(common.MultiThreadedTestCase):
            world_size = 2

            def setUp(self):
                super().setUp()
                self._spawn_threads()

            def test_threads(self):
                assert self.rank == 0 or next(calls) != 2
                dist.barrier()

        def work(index, store):
            dist.init_process_group("gloo", store.as_uri(), rank=index, world_size=2)
            dist.barrier()
            assert not (index and store.name == "2")

        def test_pool(tmp_path):
            with multiprocessing.get_context("fork").Pool(2) as pool:
                store = tmp_path / str(next(stores))
                pool.starmap(work, [(0, store), (1, store)])

        stores = itertools.count(1)
        """,
        "--race-trials=4",
        "--race-jitter=off",
    )
    for name, line in (("test_kept", 14), ("test_threads", 24), ("test_pool", 30)):
        assert probed[name]["strip"] == ".F.."
        [finding] = probed[name]["findings"]
        assert finding["summary"] == f"AssertionError in rank1 at test_it.py:{line}"
