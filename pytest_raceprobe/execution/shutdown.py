"""Makes SIGTERM, which ends a CI job at its limit, act as Ctrl-C does: the counts are kept."""

import contextlib
import os
import signal
import threading
from typing import Any

_received = False
_blocked_by: set[int] = set()


def _on_sigterm(*_: Any) -> None:
    __tracebackhide__ = True
    global _received
    _received = True
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a second one ends it at once
    raise KeyboardInterrupt("SIGTERM")


def _is_installed() -> bool:
    return signal.getsignal(signal.SIGTERM) is _on_sigterm


def install() -> None:
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and not _received:
        signal.signal(signal.SIGTERM, _on_sigterm)


def uninstall() -> None:
    global _received
    _received = False
    if _is_installed():
        with contextlib.suppress(ValueError):  # not the main thread
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def check() -> None:
    """In case the test swallowed the KeyboardInterrupt."""
    if _received:
        raise KeyboardInterrupt("SIGTERM")


# A forked child must die of SIGTERM as it would have without us. It's blocked across the fork,
# since CPython drops a signal that arrives before the child has set itself up.
def _before_fork() -> None:
    if _is_installed():
        was_blocked = signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        if not was_blocked:
            _blocked_by.add(threading.get_ident())


def _after_fork() -> None:
    if threading.get_ident() in _blocked_by:
        _blocked_by.discard(threading.get_ident())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def _after_fork_in_child() -> None:
    uninstall()
    _after_fork()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)
