"""One rank, as its supervisor sees it."""

import contextlib
import multiprocessing
import os
import pickle
import select
import signal
import subprocess
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

from pytest_raceprobe.agent.adapters.processes.following import IDENTITY
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.processes import forking
from pytest_raceprobe.processes.warm import fork_server
from pytest_raceprobe.ranks import inside, worker
from pytest_raceprobe.ranks.output import Output
from pytest_raceprobe.ranks.results import RankResult
from pytest_raceprobe.ranks.shipping import Parcel, unpack_on_cpu
from pytest_raceprobe.system.clock import now


def readable(sources: Sequence[Any], seconds: float) -> list[Any]:
    """multiprocessing's `wait`, without the selector that it builds each time."""
    by_fd = {one if isinstance(one, int) else one.fileno(): one for one in sources}
    poll = select.poll()
    for fd in by_fd:
        poll.register(fd, select.POLLIN)
    return [by_fd[fd] for fd, _ in poll.poll(seconds * 1000)]


class RankProcess:
    """A rank's process, its output, and what it has said so far."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.name = f"rank{rank}"
        self.stdout, self.stderr = Output(), Output()
        self.channel: Connection | None = None
        self.pid = 0
        self.is_script = False
        self.said: set[bytes] = set()
        self.report: worker.RankReport | None = None
        self.question: bytes | None = None  # whose answer it waits for
        self.exitcode: int | None = None
        self.was_ended = False  # by us
        self._is_dismissed = False
        self._process: Any = None
        self._value = b""
        self._began = self._ended = now()

    def start_process(self, setup: worker.Setup, parcel: Parcel) -> None:
        __tracebackhide__ = True
        method = setup.start_method
        context: Any = (
            fork_server if method == "forkserver" else multiprocessing.get_context(method)
        )
        self.channel, theirs = multiprocessing.Pipe()
        pipes = [
            Connection(os.dup(out.write_fd), readable=False) for out in (self.stdout, self.stderr)
        ]
        process = context.Process(
            target=worker.run_rank, args=(setup, theirs, *pipes, parcel), name=self.name
        )
        setattr(process, IDENTITY, (self.name, "rank"))
        self.stdout.hand_over()
        self.stderr.hand_over()
        was_unset = multiprocessing.get_start_method(allow_none=True) is None
        try:
            with forking.without_warning() if method == "fork" else contextlib.nullcontext():
                process.start()
        finally:
            if was_unset:
                # Starting fixes the default, after which the test's set_start_method would raise.
                multiprocessing.set_start_method(None, force=True)
            for end in (theirs, *pipes):
                end.close()
        self._process, self.pid = process, process.pid

    def start_command(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        role: str,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self.is_script = True
        process = subprocess.Popen.__new__(subprocess.Popen)
        setattr(process, IDENTITY, (self.name, role))
        process.__init__(  # type: ignore[misc]
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=self.stdout.write_fd,
            stderr=self.stderr.write_fd,
            pass_fds=pass_fds,
            process_group=0,
        )
        self.stdout.hand_over()
        self.stderr.hand_over()
        self._process, self.pid = process, process.pid

    def sources(self) -> list[Any]:
        """What to wait on for news of it."""
        sources: list[Any] = [out for out in (self.stdout, self.stderr) if out.is_open]
        if isinstance(self._process, fork_server.Process) and self.exitcode is None:
            sources.append(self._process.sentinel)
        return [*sources, self.channel] if self.channel else sources

    @property
    def is_leaving(self) -> bool:
        """Its descriptors are closed, so its exit status is only a moment away."""
        is_told = isinstance(self._process, fork_server.Process)
        return self.exitcode is None and not self.stderr.is_open and not is_told

    def update(self, ready: Sequence[Any]) -> None:
        for output in (self.stdout, self.stderr):
            if output in ready:
                output.read()
        if self.exitcode is None and self._process is not None:
            self.exitcode = self._process.poll() if self.is_script else self._process.exitcode
            self._ended = now()
        # After the exit status, so that one that has exited is never missing its last words.
        if self.channel in ready or self.exitcode is not None:
            self._receive()

    def _receive(self) -> None:
        while self.channel is not None and readable([self.channel], 0):
            try:
                message = self.channel.recv_bytes()
                if message in (worker.HELLO, worker.READY):
                    self.said.add(message)
                elif message.startswith(inside.ASK):
                    self.question = message.removeprefix(inside.ASK)
                else:
                    self._value = self.channel.recv_bytes()
                    self.report = pickle.loads(message)
            except (EOFError, OSError):
                self.channel.close()
                self.channel = None

    def send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # it has died, which update() will find
            if self.channel is not None:
                self.channel.send_bytes(message)

    def dismiss(self) -> None:
        """Let it leave, if it has raised."""
        if self.raised and not self._is_dismissed:
            self._is_dismissed = True
            self.send(worker.GO)

    @property
    def raised(self) -> worker.RankRaised | None:
        return self.report and self.report.raised

    @property
    def has_failed(self) -> bool:
        if self.raised is not None:
            return self.raised.verdict is None
        left_early = self.exitcode == 0 and self.report is None and not self.is_script
        return not self.was_ended and (bool(self.exitcode) or left_early)

    def interrupt(self) -> None:
        """Have it tear its fixtures down, and end itself."""
        if self.report is not None:
            self.kill()
        elif self.pid and self.exitcode is None:
            self.was_ended = True
            with contextlib.suppress(OSError):
                os.kill(self.pid, inside.DISMISS_SIGNAL)

    def kill(self) -> None:
        """With its group. That id can't be a stranger's while the rank is yet to be reaped."""
        if self.pid and self.exitcode is None:
            self.was_ended = True
            for send in (os.killpg, os.kill):  # it may not have its own group yet
                with contextlib.suppress(OSError):
                    send(self.pid, signal.SIGKILL)

    def take_output(self) -> RankResult:
        return RankResult(self.rank, stdout=self.stdout.take(), stderr=self.stderr.take())

    def _unpack(self, packed: bytes) -> Any:
        __tracebackhide__ = True
        try:
            return unpack_on_cpu(packed) if packed else None
        except Exception as error:
            raise UsageError(
                f"what {self.name} returned can't be unpickled here ({error!r}). Return plain data"
            ) from None

    def take_result(self) -> RankResult:
        report, packed = self.report, self._value
        self._value = b""
        exception: BaseException | None = None
        if (raised := self.raised) is not None:
            exception = RuntimeError(f"{raised.name}: {raised.message}")
            with contextlib.suppress(Exception):  # many exceptions don't survive pickling
                exception = unpack_on_cpu(raised.pickled or b"")
        return RankResult(
            self.rank,
            self._unpack(packed),
            exception,
            0 if self.exitcode is None and report else self.exitcode,
            self.stdout.take(),
            self.stderr.take(),
            report.seconds if report else self._ended - self._began,
        )

    def close(self) -> None:
        self.stdout.close()
        self.stderr.close()
        if self.channel is not None:
            self.channel.close()
            self.channel = None
        if self._process is not None and not self.is_script and self.exitcode is not None:
            self._process.close()
        self._process = None
