"""Real forkservers of our own, which leave the process-wide one to the code under test."""

import contextlib
import functools
import json
import multiprocessing
import os
import secrets
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterable, Mapping
from multiprocessing import context, forkserver, popen_forkserver
from time import sleep
from types import FunctionType, SimpleNamespace
from typing import Any

from pytest_raceprobe.agent.session import environ
from pytest_raceprobe.processes import by_id
from pytest_raceprobe.processes.environment import replaced
from pytest_raceprobe.processes.warm import fork_server_boot, variables
from pytest_raceprobe.system.unpatched import os as real_os

_ALWAYS = ("pytest_raceprobe.ranks.worker", __name__, "_pytest.assertion.rewrite")
# A socket's path holds 104 bytes on macOS, and ours goes 40 beyond the temporary folder's.
_LONGEST_TMPDIR = 60
# Each holds an imported torch, and few tests give their ranks more environments than this.
_MOST_SERVERS = 3
_POLL_SECONDS = 0.005
# In place of a module's file. A server that has such modules serves only tests that ask for some.
IMPORTED_LATE = "<late>"


class _Server(forkserver.ForkServer):
    """A forkserver that has imported `modules` under the environment `env`."""

    def __init__(self, modules: Mapping[str, str], env: Mapping[str, str], folder: str) -> None:
        super().__init__()
        self.modules, self.env, self.folder, self.owner = modules, env, folder, os.getpid()
        self._answer = f"{folder}/{secrets.token_hex(8)}"
        self.set_forkserver_preload([fork_server_boot.__name__])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """In a copy of pytest. Its owner keeps it alive, so any descriptor will do for that."""
        super().__init__()
        vars(self).update(attributes, _forkserver_alive_fd=real_os.open(os.devnull, os.O_WRONLY))

    def ensure_running(self) -> None:
        if os.getpid() != self.owner:
            return  # a copy uses pytest's server, which it can't wait for
        if self._is_running():
            return
        request = json.dumps([[*self.modules, *_ALWAYS], list(map(str, sys.path)), self._answer])
        config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
        earlier, config["tempdir"] = config.get("tempdir"), self.folder  # where its socket goes
        try:
            with replaced({**self.env, fork_server_boot.VARIABLE: request}):
                super().ensure_running()
        finally:
            config["tempdir"] = earlier

    def _is_running(self) -> bool:
        pid = self._forkserver_pid  # type: ignore[attr-defined]
        return pid is not None and by_id.has_pid(pid)

    def wait_until_loaded(self) -> bool:
        """Returns False if it has died."""
        while not os.path.exists(self._answer):
            if not self._is_running():
                return False
            sleep(_POLL_SECONDS)
        return True

    @functools.cached_property
    def _variables_read(self) -> set[str]:
        if not self.wait_until_loaded():
            return set()  # starting a rank will say so
        with open(self._answer) as file:
            return set(json.load(file))

    def suits(self, env: Mapping[str, str]) -> bool:
        changed = variables.changed(self.env, env)
        return not changed or not variables.too_late(changed, self._variables_read)

    def stop(self) -> None:
        server: Any = self
        if self.owner == os.getpid() and server._forkserver_pid:
            # Left to itself it would wait for every forked child that holds its pipe.
            with contextlib.suppress(OSError):
                os.kill(server._forkserver_pid, signal.SIGKILL)
                server._stop()


_servers: list[_Server] = []  # the last is in use


def start(modules: Mapping[str, str], env: Mapping[str, str]) -> None:
    """Have ranks come from a server that loaded `modules`, by name and file, as `env` would."""
    env = {name: value for name, value in env.items() if name not in variables.PER_RANK}
    environ.unmark(env)
    for server in reversed(_servers):
        has_same_torch = _torch_in(server.modules) == _torch_in(modules)
        if has_same_torch and modules.items() <= server.modules.items() and server.suits(env):
            _servers.remove(server)
            break
    else:
        server = _Server(modules, env, _servers[0].folder if _servers else _new_folder())
    _servers.append(server)
    if len(_servers) > _MOST_SERVERS:
        _servers.pop(0).stop()
    server.ensure_running()


def _torch_in(modules: Mapping[str, str]) -> tuple[bool, bool]:
    return "torch" in modules, IMPORTED_LATE in modules.values()


def ready(modules: Iterable[str], env: Mapping[str, str]) -> forkserver.ForkServer:
    """Return a server that has finished loading `modules`. Ranks keep the one that they had."""
    earlier = _servers[-1:]
    start(dict.fromkeys(modules, ""), env)
    server = _servers[-1]
    server.wait_until_loaded()
    _servers.sort(key=lambda one: one in earlier)
    return server


def lend() -> list[forkserver.ForkServer]:
    """List this process's servers, to be sent to a copy of it."""
    return list(_servers)


def borrow(servers: Iterable[Any]) -> None:
    _servers[:] = servers


def started_here() -> list[tuple[Mapping[str, str], Mapping[str, str]]]:
    """List the arguments of `start` for the servers that end with this process."""
    return [(one.modules, one.env) for one in _servers if one.owner == os.getpid()]


def _new_folder() -> str:
    is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TMPDIR
    return tempfile.mkdtemp(prefix="raceprobe-", dir=None if is_short else "/tmp")


def stop() -> None:
    for server in _servers:
        server.stop()
    if _servers and _servers[0].owner == os.getpid():
        shutil.rmtree(_servers[0].folder, ignore_errors=True)
    _servers.clear()


class _Popen(popen_forkserver.Popen):
    """Starts a process from our server."""

    def _launch(self, process: Any) -> None:
        """The standard library's own code, with our server in the place of its global one."""
        __tracebackhide__ = True
        ours = SimpleNamespace(
            connect_to_new_process=_servers[-1].connect_to_new_process,
            read_signed=forkserver.read_signed,
        )
        launch = popen_forkserver.Popen._launch  # type: ignore[attr-defined]
        FunctionType(launch.__code__, {**launch.__globals__, "forkserver": ours})(self, process)


class Process(context.ForkServerProcess):
    """A rank that our server forks."""

    @staticmethod
    def _Popen(process: Any) -> _Popen:
        return _Popen(process)
