"""Keeps the program's SIGCHLD handler from raising over children that we have killed.

torch's DataLoader has one that does, wherever the main thread happens to be.
"""

import contextlib
import signal
from collections.abc import Callable
from types import FrameType
from typing import Any

from pytest_raceprobe.processes import handlers


class _Muffled:
    """The program's handler, which still runs."""

    def __init__(self, handler: Callable[..., Any], is_our_doing: Callable[[], bool]) -> None:
        self.handler, self._is_our_doing = handler, is_our_doing

    def __call__(self, number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        with contextlib.suppress(*[Exception] * self._is_our_doing()):
            self.handler(number, frame)


def muffle_after(is_our_doing: Callable[[], bool]) -> None:
    """Drop the handler's exceptions whenever the condition holds, until `unmuffle`."""
    if callable(handler := signal.getsignal(signal.SIGCHLD)) and handlers.is_main_thread():
        handler = handler.handler if isinstance(handler, _Muffled) else handler
        signal.signal(signal.SIGCHLD, _Muffled(handler, is_our_doing))


def unmuffle() -> None:
    if isinstance(muffled := signal.getsignal(signal.SIGCHLD), _Muffled):
        signal.signal(signal.SIGCHLD, muffled.handler)
