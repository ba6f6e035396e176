"""Starts a test's own `forkserver` children from a server that has made their imports already."""

import os
import secrets
from collections.abc import Callable, Collection
from multiprocessing import forkserver, popen_forkserver, spawn
from typing import Any

from pytest_raceprobe.agent.adapters.processes import following
from pytest_raceprobe.agent.session import state
from pytest_raceprobe.processes.warm import fork_server, imports
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.system.patches import Patches
from pytest_raceprobe.system.unpatched import thread

_MOST_LOGS = 8  # more children than that are copies of each other


class _Observer:
    """Rides in the first thing that a child unpickles, and has it note its imports."""

    def __init__(self, log: str) -> None:
        self._program = imports.with_log("", log)

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (self._program, {})


class ForkserverStarts:
    """One test's use of a second, real forkserver. Its first children show what to import."""

    def __init__(self, workspace: Workspace, own_files: Collection[str]) -> None:
        self._workspace, self._own_files, self._pid = workspace, own_files, os.getpid()
        self._logs: list[str] = []
        self._modules: list[str] | None = None
        self._server: forkserver.ForkServer | None = None  # for this trial
        self._launching: set[int] = set()  # threads
        self.warm = 0  # children, in this trial

    def install(self, patches: Patches) -> None:
        patches.wrap(popen_forkserver.Popen, "__init__", self._around_launch)
        patches.wrap(spawn, "get_preparation_data", self._around_preparation)
        patches.wrap(forkserver, "connect_to_new_process", self._around_connecting)

    def begin_trial(self, *, warm: bool) -> None:
        self.warm, self._server = 0, None
        if warm and self._modules:
            self._server = fork_server.ready(self._modules, os.environ)

    def end_trial(self) -> None:
        self._server = None
        if self._modules is None and self._logs:
            seen = imports.read_logs(self._logs, self._own_files)
            asked = forkserver._forkserver._preload_modules  # type: ignore[attr-defined]
            self._modules = [
                name for name in (*asked, *seen.early, *seen.late) if name != "__main__"
            ]

    def give_up(self) -> None:
        self._modules = []

    def _around_launch(self, launch: Callable[..., None], popen: Any, process: Any) -> None:
        __tracebackhide__ = True
        if following.is_started_by_the_test(process) and os.getpid() == self._pid:
            self._launching.add(thread.get_ident())
        try:
            launch(popen, process)
        finally:
            self._launching.discard(thread.get_ident())

    def _around_preparation(
        self, prepare: Callable[[str], dict[str, Any]], name: str
    ) -> dict[str, Any]:
        __tracebackhide__ = True
        data = prepare(name)
        is_observing = self._modules is None and len(self._logs) < _MOST_LOGS
        if is_observing and thread.get_ident() in self._launching:
            self._logs.append(self._workspace.scratch(f"imports-{secrets.token_hex(8)}"))
            data["raceprobe imports"] = _Observer(self._logs[-1])
        return data

    def _around_connecting(self, connect: Callable[[Any], Any], descriptors: Any) -> Any:
        __tracebackhide__ = True
        server, probe = self._server, state.probe
        if server is None or probe is None or thread.get_ident() not in self._launching:
            return connect(descriptors)
        self.warm += 1
        with probe.unobserved():
            return server.connect_to_new_process(descriptors)
