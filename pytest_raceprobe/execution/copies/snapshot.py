"""A process that stays as this one was at one moment, and forks a copy of that for each job.

It's no child of pytest's, where a test might see it. It adopts the orphans of its copies, and ends
all that a copy has left before it forks the next.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import contextlib
import gc
import signal
import traceback
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, NoReturn

from pytest_raceprobe.agent.session.postmortem import out_of_the_way
from pytest_raceprobe.execution.copies import descriptors
from pytest_raceprobe.processes import by_id, forking
from pytest_raceprobe.processes.link import Link
from pytest_raceprobe.processes.own_psutil import psutil
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.system import kernel
from pytest_raceprobe.system.unpatched import os

_LONGEST_CALL_SECONDS = 300.0
# For a process that was about to exit anyway.
_GRACE_SECONDS = 0.02

Work = Callable[[Any, list[int]], None]  # is given a job and its descriptors, in a copy


class Exit(NamedTuple):
    """How a copy ended."""

    status: int  # negative for a signal
    left: list[int]  # the pids of its descendants that had to be killed


class Snapshot:
    """The handle on that process. Its methods raise OSError if that has gone."""

    def __init__(self, link: Link, workspace: Workspace) -> None:
        self._link, self._workspace = link, workspace
        self.pid: int = link.receive(_LONGEST_CALL_SECONDS)[0]
        self._process = psutil.Process(self.pid)
        workspace.keep(self.pid)

    @classmethod
    def take(
        cls,
        workspace: Workspace,
        work: Work,
        begin: Callable[[], None],
        kept: Collection[int] | None,
    ) -> "Snapshot":
        """`begin` is called in the new process. It shares only the descriptors `kept`, or all."""
        ours, theirs = _pair()
        forking.flush()
        mask = _signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            if (middle := forking.fork()) == 0:
                if forking.fork():
                    os._exit(0)
                os.close(ours)
                _Server(Link(theirs), work, mask).start(begin, kept)
            with contextlib.suppress(ChildProcessError):  # the program reaps all children itself
                os.waitpid(middle, 0)
        finally:
            os.close(theirs)
            link = Link(ours)
            _signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return cls(link, workspace)

    def branch(self) -> "Snapshot":
        """Return a second snapshot of the same moment, which can be changed by itself."""
        ours, theirs = _pair()
        link = Link(ours)
        try:
            self._link.send(("branch", None), [theirs])
        finally:
            os.close(theirs)
        return Snapshot(link, self._workspace)

    def call(self, function: Callable[..., object], *args: object) -> None:
        """Change the snapshot itself, and so all its later copies."""
        self._link.send(("call", (function, args)))
        self._link.receive(_LONGEST_CALL_SECONDS)

    def start_copy(self, job: object, passed: Sequence[int]) -> int:
        """Return the copy's pid."""
        self._link.send(("copy", job), passed)
        return int(self._link.receive(_LONGEST_CALL_SECONDS)[0])

    def wait(self, seconds: float) -> Exit | None:
        """Return None if the copy is still running after that long."""
        try:
            return Exit(*self._link.receive(seconds)[0])
        except TimeoutError:
            return None

    def close(self) -> None:
        by_id.kill([self._process])
        self._workspace.release(self.pid)
        self._link.close()
        with contextlib.suppress(ChildProcessError):  # as pid 1, pytest has become its parent
            os.waitpid(self.pid, os.WNOHANG)


def _pair() -> tuple[int, int]:
    ours, theirs = (end.detach() for end in _socket.socketpair())
    return out_of_the_way(ours), theirs


class _Server:
    """The process itself. It takes no signal, and its copies take those that pytest did."""

    def __init__(self, link: Link, work: Work, mask: Collection[int]) -> None:
        self._link, self._work, self._mask = link, work, mask
        self._ignores_children = _signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN
        self._offsets: dict[int, int] = {}
        self._branches: set[int] = set()

    def start(self, begin: Callable[[], None], kept: Collection[int] | None) -> NoReturn:
        try:
            # Or a collection in each copy would write to every page, and finalize pytest's garbage.
            self._collects = gc.isenabled()
            gc.disable()
            if self._ignores_children:
                _signal.signal(signal.SIGCHLD, _signal.SIG_DFL)
            if kept is not None:
                self._offsets = descriptors.set_apart([*kept, self._link.socket.fileno()])
            self._link.send(os.getpid())
            begin()
            self._serve()
        finally:
            os._exit(0)

    def _serve(self) -> NoReturn:
        forking.adopt_orphans()
        while True:
            (request, details), passed = self._link.receive()
            if request == "call":
                with contextlib.suppress(Exception):  # it only saves the copies some work
                    details[0](*details[1])
                self._link.send(None)
            elif request == "branch":
                self._branch(passed)
            else:
                self._link.send(tuple(self._copy(details, passed)))

    def _branch(self, passed: list[int]) -> None:
        if (pid := forking.fork()) == 0:
            self._link.close()
            self._link = Link(passed[0])
            self._link.send(os.getpid())
            self._serve()
        self._branches.add(pid)
        os.close(passed[0])

    def _copy(self, job: object, passed: list[int]) -> Exit:
        descriptors.rewind(self._offsets)
        gc.freeze()
        if (pid := forking.fork()) == 0:
            self._become_copy(job, passed)
        for descriptor in passed:
            os.close(descriptor)
        self._link.send(pid)
        # Orphans too, since the test may be waiting for one to be gone.
        while (ended := os.waitpid(-1, 0))[0] != pid:
            pass
        return Exit(os.waitstatus_to_exitcode(ended[1]), self._end_orphans())

    def _become_copy(self, job: object, passed: list[int]) -> NoReturn:
        status = 1
        try:
            self._link.close()
            if self._collects:
                gc.enable()
            if self._ignores_children:
                _signal.signal(signal.SIGCHLD, _signal.SIG_IGN)
            _signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
            self._work(job, passed)
            status = 0
        except KeyboardInterrupt:
            pass  # pytest has had it too
        except BaseException:
            traceback.print_exc()
            forking.flush()
        finally:
            os._exit(status)

    def _end_orphans(self) -> list[int]:
        """A resource tracker is left, since it ends by itself once it has unlinked what leaked."""
        left: list[int] = []
        while orphans := by_id.wait_gone(self._orphans(), 0.0 if left else _GRACE_SECONDS):
            left += [one.pid for one in orphans]
            by_id.kill(orphans)
            if len(left) > len(set(left)):
                break  # it survives SIGKILL
        forking.reap_ended()
        return left

    def _orphans(self) -> list[psutil.Process]:
        found = []
        for pid in set(kernel.children(os.getpid(), os.getpid())) - self._branches:
            with contextlib.suppress(psutil.Error):
                found.append(psutil.Process(pid))
        return [one for one in found if not by_id.is_tracker(one)]
