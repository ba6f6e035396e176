"""Makes SIGTERM, which ends a CI job at its limit, act as Ctrl-C does: the counts are kept."""

import contextlib
import signal
from collections.abc import Callable
from typing import Any

from pytest_raceprobe.processes import handlers
from pytest_raceprobe.system.unpatched import os

_received_by = 0  # a pid, since a forked child hasn't received its parent's
# Ends the running trial, which may swallow the KeyboardInterrupt, or be left stuck by it.
call_off: Callable[[], None] | None = None


def _on_sigterm(*_: Any) -> None:
    __tracebackhide__ = True
    global _received_by
    _received_by = os.getpid()
    handlers.release(signal.SIGTERM)  # a second one ends it at once
    if call_off is not None:
        call_off()
    raise KeyboardInterrupt("SIGTERM")


def install() -> None:
    if _received_by != os.getpid():
        handlers.claim(signal.SIGTERM, _on_sigterm)


def uninstall() -> None:
    global _received_by
    _received_by = 0
    with contextlib.suppress(ValueError):  # not the main thread
        handlers.release(signal.SIGTERM)


def check() -> None:
    """In case the test swallowed the KeyboardInterrupt."""
    if _received_by == os.getpid():
        raise KeyboardInterrupt("SIGTERM")
