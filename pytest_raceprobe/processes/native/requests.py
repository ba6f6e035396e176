"""Waits for a trial's processes to ask that their native threads be followed."""

import signal
import threading

from pytest_raceprobe.system import kernel
from pytest_raceprobe.system.unpatched import os, time


class Requests:
    """Gives each trial that asks a thread of its own, whose end lets all of the trial's go."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._tracer: threading.Thread | None = None
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGURG, signal.SIGCHLD})

    def serve_for(self, seconds: float) -> None:
        """Return within this time."""
        if self._tracer is not None:
            self._tracer.join(seconds)
            # A join returns a moment before the kernel has let the trial's threads go.
            if self._tracer.native_id not in kernel.thread_ids(os.getpid()):
                self._tracer = None
        elif not kernel.IS_AVAILABLE:
            time.sleep(seconds)
        elif signal.sigtimedwait({signal.SIGURG}, seconds):
            from pytest_raceprobe.processes.native import tracer  # here, since few runs need it

            self._tracer = threading.Thread(target=tracer.follow, args=[self._root], daemon=True)
            self._tracer.start()
