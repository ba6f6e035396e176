"""A copy of the session as it was before any test ran, which forks once for each assignment.

A fork of it is as good as a new pytest that has collected the same files, and pays for no imports.
"""

import contextlib
import ctypes
import inspect
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection

import pytest

from pytest_raceprobe.config import adapters
from pytest_raceprobe.execution import live
from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.worker.assignment import Assignment
from pytest_raceprobe.processes import by_id
from pytest_raceprobe.processes.child import Child
from pytest_raceprobe.processes.own_psutil import psutil
from pytest_raceprobe.processes.warm.fork_safety import fork_breaks_cuda
from pytest_raceprobe.system import kernel

_SET_CHILD_SUBREAPER = 36
_LOOK_SECONDS, _IDLE_LOOK_SECONDS = 0.002, 0.2
# For a fork that has been told to stop, to clean up.
_EXIT_SECONDS = 5.0


def can_fork() -> bool:
    """A fork would lack the threads that imports started, and share their children and ports."""
    others = [one for one in threading.enumerate() if one is not threading.main_thread()]
    if threading.current_thread() in others or any(map(live.may_serve_the_test, others)):
        return False
    return not (psutil.Process().children() or _holds_a_port() or fork_breaks_cuda())


def _holds_a_port() -> bool:
    ours = kernel.sockets(os.getpid())  # mostly none, and far quicker to learn
    return bool(ours) and any(one.pid == os.getpid() for one in psutil.net_connections("inet"))


class Origin:
    """pytest's handle on that process. It's no child of pytest's, where a test might see it."""

    def __init__(self, config: pytest.Config, carry_out: Callable[[], None]) -> None:
        """`carry_out` takes the assignment from the environment, and runs it."""
        self._line, theirs = multiprocessing.Pipe()
        for end in (self._line, theirs):
            os.set_blocking(end.fileno(), True)  # gevent's sockets aren't
        owner = psutil.Process()

        def serve() -> None:
            self._line.close()
            _Server(config, theirs, owner, carry_out).serve()

        def detach() -> None:
            os.setsid()
            Child.fork(serve)

        Child.fork(detach).wait()
        theirs.close()
        self._process = psutil.Process(self._line.recv())

    def run(self, assignment: Assignment, meanwhile: Callable[[], None]) -> None:
        """Return once the fork and all that it started have ended. `meanwhile` may raise."""
        self._line.send(assignment.give())
        try:
            while not self._line.poll(_IDLE_LOOK_SECONDS):
                meanwhile()
        except BaseException:
            self._line.send(None)
            raise
        finally:
            self._line.recv()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._line.send(False)  # a test's fork may hold the line open
        self._line.close()
        by_id.kill(by_id.wait_gone([self._process], 2 * _EXIT_SECONDS))
        with contextlib.suppress(ChildProcessError):  # as pid 1, pytest has become its parent
            os.waitpid(self._process.pid, os.WNOHANG)


class _Server:
    """The process itself."""

    def __init__(
        self,
        config: pytest.Config,
        line: Connection,
        owner: psutil.Process,
        carry_out: Callable[[], None],
    ) -> None:
        self._config, self._line, self._owner, self._carry_out = config, line, owner, carry_out

    def serve(self) -> None:
        internals.fall_silent(self._config)
        with contextlib.suppress(AttributeError):  # only Linux has it
            ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # so that no daemon gets away
        with contextlib.suppress(EOFError, OSError):
            self._line.send(os.getpid())
            while by_id.is_running(self._owner):
                if not self._line.poll(_IDLE_LOOK_SECONDS):
                    continue
                if (variables := self._line.recv()) is False:
                    return
                if variables is not None:  # or it's a late request to stop
                    self._fork(variables)
                    self._line.send(None)

    def _fork(self, variables: dict[str, str]) -> None:
        def work() -> None:
            self._line.close()
            os.environ.update(variables)
            self._carry_out()

        # These fill caches, for each fork's first traceback and first pause.
        inspect.getmodule(work.__code__)
        adapters.installed()
        child = Child.fork(work)
        try:
            while not self._has_reaped(child.pid):
                if self._line.poll(_LOOK_SECONDS) or not by_id.is_running(self._owner):
                    os.kill(child.pid, signal.SIGINT)
                    child.stop(_EXIT_SECONDS)
                    break
        finally:
            by_id.kill(psutil.Process().children())
            self._has_reaped(child.pid)

    @staticmethod
    def _has_reaped(pid: int) -> bool:
        """Reap the orphans too, since a test may be waiting for one to be gone."""
        reaped = set()
        with contextlib.suppress(ChildProcessError):
            while ended := os.waitpid(-1, os.WNOHANG)[0]:
                reaped.add(ended)
        return pid in reaped
