"""Lightning's `ddp` strategy makes pytest rank 0, and runs its command line again for each other.

A process can do that only once, so each trial needs a fork. The copies must run this test alone.
"""

import contextlib
import os
import subprocess
from collections.abc import Callable, Generator, Iterator
from typing import Any

import pytest

from pytest_raceprobe.agent.session import environ, state
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.system.patches import Patches

NOTE = "Lightning's ddp strategy launches once in a process, so each trial ran in a fork"
_PACKAGES = ("lightning_fabric", "lightning.fabric", "pytorch_lightning", "lightning.pytorch")
_IN_WIDE_FIXTURE = (
    "a wider fixture launches Lightning's ddp strategy, whose other ranks would run each test only "
    "once. Start the ranks yourself, and Lightning uses those: "
    "torchrun --nproc-per-node={ranks} -m pytest ..."
)


class Relaunch:
    """Watches one item for such a launch."""

    def __init__(self, item: pytest.Item) -> None:
        self._item, self._pid = item, os.getpid()
        self._ranks: list[subprocess.Popen[bytes]] = []
        self._has_passed = False
        self.needs_fork = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        patches = Patches()

        def patch(module: Any) -> None:
            patches.wrap(module._SubprocessScriptLauncher, "_call_children_scripts", self._launch)

        for package in _PACKAGES:
            patches.when_imported(f"{package}.strategies.launchers.subprocess_script", patch)
        try:
            yield
        finally:
            patches.undo()

    def _launch(self, launch: Callable[[Any], None], launcher: Any) -> None:
        __tracebackhide__ = True
        probe = state.probe
        if probe is None:
            raise UsageError(_IN_WIDE_FIXTURE.format(ranks=launcher.num_processes))
        if os.getpid() == self._pid:
            self.needs_fork = True
            pytest.skip(NOTE)  # ends the trials before anything is launched
        os.environ[environ.ONLY_TEST] = self._item.nodeid
        try:
            launch(launcher)
        finally:
            del os.environ[environ.ONLY_TEST]
        if not self._ranks:
            self._item.config.pluginmanager.register(self)  # in this fork alone
        self._ranks += launcher.procs

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self._has_passed = report.passed
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        """Another rank may fail after its last collective, where rank 0 can't notice."""
        __tracebackhide__ = True
        yield
        for rank, process in enumerate(self._ranks if self._has_passed else (), 1):
            if status := process.wait():
                pytest.fail(f"the pytest of rank {rank} exited with status {status}", pytrace=False)
