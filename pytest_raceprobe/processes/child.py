"""Starts, keeps and ends a process that does a job for the run, as a fork or as a command."""

import contextlib
import os
import signal
import subprocess
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from pytest_raceprobe.processes import by_id, forking
from pytest_raceprobe.processes.own_psutil import psutil
from pytest_raceprobe.processes.workspace import Workspace

_LAST_LINES = 15


class Child:
    """One such process. As a context manager, it ends the process on the way out."""

    def __init__(self, pid: int, popen: subprocess.Popen[bytes] | None = None) -> None:
        self.pid, self._popen = pid, popen
        self.status: int | None = None  # negative for a signal
        self._workspace: Workspace | None = None

    @classmethod
    def fork(cls, work: Callable[[], None]) -> Self:
        """Run `work` in a fork, which never comes back into the caller."""
        forking.flush()
        if pid := forking.fork():
            return cls(pid)
        status = 1
        try:
            work()
            forking.flush()
            status = 0
        except KeyboardInterrupt:
            pass  # the parent has had it too
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    @classmethod
    def command(cls, words: Sequence[str], *, log: str | None = None, **options: Any) -> Self:
        """Run a command with Popen's options, and write all that it prints to the file `log`."""
        with contextlib.ExitStack() as stack:
            if log is not None:
                # Not a pipe, which a process that the test leaves behind would hold open.
                options["stdout"] = options["stderr"] = stack.enter_context(open(log, "wb"))
            popen = subprocess.Popen(words, stdin=subprocess.DEVNULL, **options)
        return cls(popen.pid, popen)

    def kept_in(self, workspace: Workspace) -> Self:
        """Let it outlive trials. The janitor ends it, however this process ends."""
        self._workspace = workspace
        workspace.keep(self.pid)
        return self

    def wait(self) -> int:
        """Wait for it to end, and return its status."""
        if self.status is None and self._popen is not None:
            self.status = self._popen.wait()
        elif self.status is None:
            try:
                self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            except ChildProcessError:
                self.status = -signal.SIGKILL  # the clean-up after a trial has reaped it
        return self.status

    def ends_within(self, seconds: float) -> bool:
        return not by_id.wait_gone(self._running(), seconds)

    def ask_to_stop(self) -> None:
        for process in self._running():
            with contextlib.suppress(psutil.Error):
                process.terminate()

    def stop(self, grace: float = 0.0) -> int:
        """Kill it and its descendants, unless it ends within `grace`. Return its status."""
        try:
            self.ends_within(grace)
        finally:
            by_id.kill(self._running())
            status = self.wait()
            if self._workspace is not None:
                self._workspace.release(self.pid)
        return status

    def _running(self) -> list[psutil.Process]:
        """Its id can't be a stranger's until it has been reaped."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if self.status is None and process.ppid() == os.getpid():
                return [process]
        return []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()


def last_words(log: str) -> str:
    """Return the end of what a command has printed."""
    return "\n".join(Path(log).read_text(errors="replace").strip().splitlines()[-_LAST_LINES:])
