"""A real forkserver of our own, which leaves the process-wide one to the code under test."""

import contextlib
import json
import os
import signal
import sys
from collections.abc import Mapping
from multiprocessing import context, forkserver, popen_forkserver
from types import FunctionType, SimpleNamespace
from typing import Any

from pytest_raceprobe.ranks import boot
from pytest_raceprobe.ranks.gpus import environment

_ALWAYS = ("pytest_raceprobe.ranks.worker", __name__, "_pytest.assertion.rewrite")


class _Server(forkserver.ForkServer):
    def __init__(self, modules: Mapping[str, str]) -> None:
        super().__init__()
        self.modules, self.owner = modules, os.getpid()
        self.set_forkserver_preload([boot.__name__])

    def ensure_running(self) -> None:
        # An isolated trial uses its parent's server, which it can't wait for.
        if os.getpid() == self.owner:
            request = json.dumps([[*self.modules, *_ALWAYS], list(map(str, sys.path))])
            with environment({boot.VARIABLE: request, "OMP_NUM_THREADS": "1"}):
                super().ensure_running()


_server: _Server | None = None


def start(modules: Mapping[str, str]) -> None:
    """Have a server running that has `modules`, by name and file, loaded."""
    global _server
    if _server is not None and _server.modules != modules:
        has_all = modules.items() <= _server.modules.items()
        if not has_all or ("torch" in _server.modules) != ("torch" in modules):
            stop()
    if _server is None:
        _server = _Server(modules)
    _server.ensure_running()


def stop() -> None:
    global _server
    server: Any = _server
    _server = None
    if server is not None and server.owner == os.getpid() and server._forkserver_pid:
        # Left to itself it would wait for every forked child that holds its pipe.
        with contextlib.suppress(OSError):
            os.kill(server._forkserver_pid, signal.SIGKILL)
            server._stop()


class _Popen(popen_forkserver.Popen):
    def _launch(self, process: Any) -> None:
        """The standard library's own code, with our server in the place of its global one."""
        __tracebackhide__ = True
        assert _server is not None
        ours = SimpleNamespace(
            connect_to_new_process=_server.connect_to_new_process,
            read_signed=forkserver.read_signed,
        )
        launch = popen_forkserver.Popen._launch  # type: ignore[attr-defined]
        FunctionType(launch.__code__, {**launch.__globals__, "forkserver": ours})(self, process)


class Process(context.ForkServerProcess):
    @staticmethod
    def _Popen(process: Any) -> _Popen:
        return _Popen(process)
