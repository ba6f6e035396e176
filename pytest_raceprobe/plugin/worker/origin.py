"""A copy of the session as it was before any test ran, which forks once for each assignment.

A fork of it is as good as a new pytest that has collected the same files, and pays for no imports.
"""

import _socket
import contextlib
import fcntl
import inspect
import os
import signal
import stat
import threading
from collections.abc import Callable

import pytest

from pytest_raceprobe.config import adapters
from pytest_raceprobe.execution import live
from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.worker.assignment import Assignment
from pytest_raceprobe.processes import by_id, forking
from pytest_raceprobe.processes.child import Child
from pytest_raceprobe.processes.link import Link
from pytest_raceprobe.processes.own_psutil import psutil
from pytest_raceprobe.processes.warm.fork_safety import fork_breaks_cuda
from pytest_raceprobe.system import kernel

_LOOK_SECONDS, _IDLE_LOOK_SECONDS = 0.002, 0.2
# For a fork whose pytest has died, to clean up.
_EXIT_SECONDS = 5.0


def can_fork(*, may_share_children: bool) -> bool:
    """A fork would lack the threads that imports started, and share their children and ports."""
    if not kernel.IS_AVAILABLE:
        return False  # macOS's own libraries may crash in a fork
    others = [one for one in threading.enumerate() if one is not threading.main_thread()]
    if threading.current_thread() in others or any(map(live.may_serve_the_test, others)):
        return False
    children = psutil.Process().children()
    if may_share_children:  # but not one that waits for a pipe to close, which a fork holds open
        children = [one for one in children if by_id.has_lifeline(one.pid)]
    return not (children or _holds_a_port() or fork_breaks_cuda())


def _holds_a_port() -> bool:
    ours = kernel.sockets(os.getpid()) - live.harness_sockets  # mostly none, and quick to learn
    held = (one for one in psutil.net_connections("inet") if one.pid == os.getpid()) if ours else ()
    return any(str(os.fstat(one.fd).st_ino) in ours for one in held)


class Origin:
    """pytest's handle on that process. It's no child of pytest's, where a test might see it."""

    def __init__(self, config: pytest.Config, carry_out: Callable[[], None]) -> None:
        """`carry_out` takes the assignment from the environment, and runs it."""
        self._line, theirs = (Link(end.detach()) for end in _socket.socketpair())
        owner = psutil.Process()

        def serve() -> None:
            self._line.close()
            _Server(config, theirs, owner, carry_out).serve()

        def detach() -> None:
            os.setsid()
            Child.fork(serve)

        Child.fork(detach).wait()
        theirs.close()
        self._process = psutil.Process(self._line.receive()[0])

    def start(self, assignment: Assignment) -> "Fork":
        self._line.send(assignment.give())
        return Fork(self._line)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._line.send(False)  # a test's fork may hold the line open
        self._line.close()
        by_id.kill(by_id.wait_gone([self._process], 2 * _EXIT_SECONDS))
        with contextlib.suppress(ChildProcessError):  # as pid 1, pytest has become its parent
            os.waitpid(self._process.pid, os.WNOHANG)


class Fork:
    """pytest's handle on the fork that carries out one assignment."""

    def __init__(self, line: Link) -> None:
        self._line = line

    def ends_within(self, seconds: float) -> bool:
        return self._line.has_message(seconds)

    def ask_to_stop(self) -> None:
        self._line.send(signal.SIGTERM)

    def stop(self) -> int:
        """Kill it, and all that it started. Return its status."""
        self._line.send(signal.SIGKILL)
        status: int = self._line.receive()[0]
        return status


def _let_go_of_outputs() -> None:
    """Point each file that is open only to be written, such as a log, at nothing."""
    with open(os.devnull, "wb") as nowhere:
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):  # the listing's own has been closed
                flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
                is_output = flags & (os.O_WRONLY | os.O_APPEND)
                if is_output and stat.S_ISREG(os.fstat(descriptor).st_mode):
                    os.dup2(nowhere.fileno(), descriptor, os.get_inheritable(descriptor))


class _Server:
    """The process itself."""

    def __init__(
        self,
        config: pytest.Config,
        line: Link,
        owner: psutil.Process,
        carry_out: Callable[[], None],
    ) -> None:
        self._config, self._line, self._owner, self._carry_out = config, line, owner, carry_out

    def serve(self) -> None:
        _let_go_of_outputs()
        internals.fall_silent(self._config)
        forking.adopt_orphans()
        with contextlib.suppress(OSError):
            self._line.send(os.getpid())
            while by_id.is_running(self._owner):
                if not self._line.has_message(_IDLE_LOOK_SECONDS):
                    continue
                if (message := self._line.receive()[0]) is False:
                    return
                if isinstance(message, dict):  # or it's a signal for a fork that has ended
                    self._line.send(self._fork(message))

    def _fork(self, variables: dict[str, str]) -> int:
        """Return the fork's status, once all that it started has ended too."""

        def work() -> None:
            self._line.close()
            os.environ.update(variables)
            self._carry_out()

        # These fill caches, for each fork's first traceback and first pause.
        inspect.getmodule(work.__code__)
        adapters.installed()
        child = Child.fork(work)
        try:
            # Orphans too, since a test may be waiting for one to be gone.
            while (status := forking.reap_ended().get(child.pid)) is None:
                if not by_id.is_running(self._owner):
                    child.ask_to_stop()
                    return child.stop(_EXIT_SECONDS)
                if self._line.has_message(_LOOK_SECONDS):
                    if self._line.receive()[0] != signal.SIGTERM:
                        return child.stop()
                    child.ask_to_stop()
            return status
        finally:
            by_id.kill(psutil.Process().children())
            forking.reap_ended()
