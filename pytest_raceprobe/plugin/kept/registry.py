"""Keeps the list of the run's Python processes that outlive trials, and calls them to each one."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Container, Generator
from dataclasses import dataclass
from io import FileIO
from multiprocessing.pool import Pool
from typing import Any

import pytest

from pytest_raceprobe.agent import dormant, probe
from pytest_raceprobe.agent.session import environ, state
from pytest_raceprobe.execution.trial_files import is_stopped
from pytest_raceprobe.model.address import CHILD, Address
from pytest_raceprobe.processes import by_id
from pytest_raceprobe.processes.own_psutil import psutil
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.system.unpatched import os

_KEY = pytest.StashKey["Residents"]()
# In place of a fixture's name, for a process that was started as pytest itself started.
STARTUP = "pytest"


@dataclass(frozen=True)
class Resident:
    """A process with a dormant agent in it."""

    process: psutil.Process
    name: str
    owner: str  # the fixture that started it, STARTUP, or "" if a test did
    parents_rank: str = ""
    is_from_trial: bool = False


def install(config: pytest.Config, open_workspace: Callable[[], Workspace]) -> None:
    is_nested = state.was_started_by_a_trial()
    runs_tests = config.getoption("dist", "no") == "no" and not config.getoption("collectonly")
    if _KEY not in config.stash and runs_tests and not is_nested:
        residents = config.stash[_KEY] = Residents(config, open_workspace)
        config.pluginmanager.register(residents, "raceprobe-residents")
        config.add_cleanup(residents.close)
        residents.install()


def of(config: pytest.Config) -> "Residents | None":
    return config.stash.get(_KEY, None)


class Residents(dormant.Starts):
    """The plugin that sees which fixture starts which process."""

    def __init__(self, config: pytest.Config, open_workspace: Callable[[], Workspace]) -> None:
        super().__init__(self._open_folder, probe.join)
        self._config, self._open_workspace = config, open_workspace
        self._workspace: Workspace | None = None
        self._lock = threading.RLock()  # a pool replaces its workers from a thread
        self._known: dict[int, Resident] = {}
        self._pools: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self.definitions: dict[str, Any] = {}  # of the wide fixtures, by name
        self.after_fixture: Callable[[str], None] | None = None
        self.after_start: Callable[[], None] | None = None
        self.trial_under_way: tuple[int, Container[str]] = (0, ())  # its epoch and its fixtures
        self.broken: list[str] = []  # what a test broke for good, in words
        self.enter(STARTUP, STARTUP)

    def install(self) -> None:
        super().install()
        self.patches.wrap(Pool, "__init__", self._around_pool)

    def close(self) -> None:
        """Those that no trial started are for the program to end, as it may do at exit."""
        self.patches.undo()
        for one in list(self._known.values()):
            if not one.is_from_trial:
                self._forget(one)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        # A test's command is its own affair. A pool may start a fixture's workers on first use.
        self.follows_commands = False
        self.enter("", "main")
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        if fixturedef.scope == "function":
            return (yield)
        owner = fixturedef.argname
        self.definitions[owner] = fixturedef
        earlier = (self.owner, self.parent, self.namer, self.follows_commands)
        self.enter(owner, _short_name(owner))
        self.follows_commands = True
        try:
            return (yield)
        finally:
            self.owner, self.parent, self.namer, self.follows_commands = earlier
            if self.after_fixture is not None:
                self.after_fixture(owner)

    def _around_pool(self, init: Callable[..., None], pool: Any, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        init(pool, *args, **kwargs)
        self._pools[pool] = self.owner

    def pools(self) -> list[tuple[Any, str]]:
        """Each multiprocessing.Pool, and its owner."""
        return list(self._pools.items())

    def identify(self, process: Any) -> tuple[str, str]:
        tasks = getattr(process, "_args", ())[:1]
        for pool, owner in self.pools():
            if tasks and tasks[0] is pool._inqueue:  # in place of a worker that has ended
                return owner, f"{_short_name(owner) or 'main'}/pool"
        return super().identify(process)

    def _around_process_start(self, start: Callable[[Any], None], process: Any) -> None:
        __tracebackhide__ = True
        with self._lock if self._is_for_us(process) else contextlib.nullcontext():
            super()._around_process_start(start, process)

    def trial_for(self, owner: str) -> int:
        epoch, owners = self.trial_under_way
        return epoch if owner in owners and not self.owner else 0  # not in a fixture's setup

    def started(self, pid: int, address: Address) -> None:
        super().started(pid, address)
        self.refresh()
        if self.after_start is not None:
            self.after_start()

    def _open_folder(self) -> str:
        if self._workspace is None:
            self._workspace = self._open_workspace()
            os.mkdir(f"{self._workspace.root}/{dormant.FOLDER}")
        return self._workspace.root

    def refresh(self) -> list[Resident]:
        """All that are running. Waits for one that another thread is starting."""
        if self._workspace is None:
            return []
        root = self._workspace.root
        with self._lock:
            for one in list(self._known.values()):
                if not by_id.is_running(one.process):
                    self._forget(one)
            for pid in set(map(int, os.listdir(f"{root}/{dormant.FOLDER}"))) - set(self._known):
                if address := dormant.read_address(root, pid):
                    _, owner, parents_rank, name, _ = address
                    self._add(pid, name, owner, parents_rank)
            return list(self._known.values())

    def adopt(self, pid: int, name: str) -> Resident | None:
        """A process that a trial started and that the program has kept, if it's still running."""
        if pid not in self._known and by_id.has_pid(pid):
            self._open_folder()
            self._add(pid, name, "", environ.rank(), is_from_trial=True)
        return self._known.get(pid)

    def _add(
        self, pid: int, name: str, owner: str, parents_rank: str, *, is_from_trial: bool = False
    ) -> None:
        assert self._workspace is not None
        try:
            process = psutil.Process(pid)
        except psutil.Error:
            self._remove_file(pid)
            return
        self._known[pid] = Resident(process, name, owner, parents_rank, is_from_trial)
        self._workspace.keep(pid)

    def _forget(self, one: Resident) -> None:
        assert self._workspace is not None
        del self._known[one.process.pid]
        self._workspace.release(one.process.pid)
        self._remove_file(one.process.pid)

    def _remove_file(self, pid: int) -> None:
        with contextlib.suppress(OSError):
            os.unlink(f"{self._open_folder()}/{dormant.FOLDER}/{pid}")

    def call(self, one: Resident, epoch: int) -> None:
        """Have it join this trial when it next runs, or with epoch 0, leave the last."""
        pid, root = one.process.pid, self._open_folder()
        last = dormant.read_address(root, pid)  # a copy of pytest may have made the last call
        if (last.epoch if last else 0) != epoch and not _minds_a_signal(one.process):
            address = Address(epoch, CHILD, one.parents_rank, one.name, root)
            dormant.write_address(pid, address, replace=True)
            with contextlib.suppress(psutil.Error):
                one.process.send_signal(dormant.WAKE_SIGNAL)


def _minds_a_signal(process: psutil.Process) -> bool:
    """Ours would set a stopped process going, and end a wait in signal.pause()."""
    with contextlib.suppress(OSError), FileIO(f"/proc/{process.pid}/wchan") as waits_in:
        if waits_in.readall().endswith(b"sys_pause"):
            return True
    return is_stopped(process)


def _short_name(fixture: str) -> str:
    """pytest gives setUpClass and its kind long names that hold the module's."""
    for kind in ("setUpClass", "setup_class", "setup_module"):
        if fixture.startswith("_") and f"_{kind}_fixture" in fixture:
            return kind
    return fixture
