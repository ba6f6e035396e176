"""What the function that a rank runs may use of the rank: its line to pytest, and a tidy end."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

from pytest_raceprobe.agent.session import state
from pytest_raceprobe.errors import UsageError

ASK = b"ask:"
# Tells a rank that a peer has failed. Programs seldom use it, and without a handler it kills.
DISMISS_SIGNAL = signal.SIGRTMAX - 5 if hasattr(signal, "SIGRTMAX") else signal.SIGPROF


class Dismissed(BaseException):
    """A peer has failed, so this rank's work is of no more use."""


class Inside:
    """One call of the function, in one rank."""

    def __init__(self, channel: Connection) -> None:
        self._channel, self._pid, self._turn = channel, os.getpid(), threading.Lock()
        self.doing = ""  # such as "the set-up of the fixture mesh", for the failure's headline
        self.tear_down: Callable[[], object] = lambda: None  # is called after any failure
        self.is_dismissed = self._may_interrupt = False

    def ask(self, question: bytes) -> bytes:
        if os.getpid() != self._pid:
            raise UsageError(
                "a rank's child process can't use pytest's objects, such as `request`: "
                "read the value in the rank, and pass that on"
            )
        with state.probe.unobserved() if state.probe else contextlib.nullcontext(), self._turn:
            self._channel.send_bytes(ASK + question)
            return self._channel.recv_bytes()

    def outlive_dismissal(self) -> None:
        """From now on a peer's failure doesn't kill this rank at once, so that it can tear down."""
        signal.signal(DISMISS_SIGNAL, self._on_dismissal)

    def _on_dismissal(self, number: int, frame: object) -> None:
        is_first, self.is_dismissed = not self.is_dismissed, True
        if is_first and self._may_interrupt:
            raise Dismissed

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        __tracebackhide__ = True
        self._may_interrupt = True
        try:
            if self.is_dismissed:
                raise Dismissed
            yield
        finally:
            self._may_interrupt = False


current: Inside | None = None
