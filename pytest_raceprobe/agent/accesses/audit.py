"""Passes CPython's audit events on to the trial's recorder."""

from __future__ import annotations

import sys
from collections.abc import Callable, Container
from opcode import opmap
from typing import Any

Listener = Callable[[str, tuple[Any, ...]], None]

_events: Container[str] = ()
_listener: Listener | None = None
_is_added = False


def listen(events: Container[str], listener: Listener | None) -> None:
    """An audit hook can't be removed, so ours is added once and does nothing between trials."""
    global _events, _listener, _is_added
    _events, _listener = events, listener
    if listener is not None and not _is_added:
        _is_added = True
        sys.addaudithook(hook)


def _without_thread_switch(function: Any) -> Any:
    """Keep a function from letting go of the GIL as it starts, on Python 3.11.

    There sys.settrace fails while another thread is inside it, which it can be only if an audit
    hook has let the GIL go. coverage.py calls it all the time. A RESUME whose argument is 2 or more
    doesn't look whether another thread is waiting.
    """
    code = function.__code__.co_code
    if sys.version_info[:2] == (3, 11) and code[0] == opmap["RESUME"]:
        function.__code__ = function.__code__.replace(co_code=code[:1] + b"\2" + code[2:])
    return function


@_without_thread_switch
def hook(event: str, args: tuple[Any, ...]) -> None:
    if event in _events and (listener := _listener) is not None:
        try:
            listener(event, args)
        except (ValueError, RecursionError):
            return  # no Python code made the call, or its stack is full
