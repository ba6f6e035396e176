"""Follows threads that C started, from the functions through which they enter Python."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any

from pytest_raceprobe.agent.session.participant import Participant
from pytest_raceprobe.system.patches import ORIGINALS, locate


def actor_name(probe: Participant, frame: FrameType) -> str | None:
    """Name the thread of a frame after its outermost one."""
    while frame.f_back is not None:
        frame = frame.f_back
    module = frame.f_globals.get("__name__")
    return next((name for home, _, name in probe.catalog.native_entries if home == module), None)


def _trampoline(*args: Any, **kwargs: Any) -> Any:
    target: Any = "TARGET"
    return target(*args, **kwargs)


def route(
    probe: Participant, entry: tuple[str, str, str], enter: Callable[[str, Callable[[], Any]], Any]
) -> None:
    """Route an entry point through `enter`. C holds the function itself, so its code is swapped."""
    module, path, name = entry

    def patch(found: Any) -> None:
        place = locate(found, path)
        function = place and getattr(*place)
        if not isinstance(function, FunctionType) or function.__closure__:
            return
        original = FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__
        )
        ORIGINALS.add(original.__code__)

        def target(*args: Any, **kwargs: Any) -> Any:
            return enter(name, lambda: original(*args, **kwargs))

        template = _trampoline.__code__
        constants = tuple(target if value == "TARGET" else value for value in template.co_consts)
        probe.patches.set(function, "__code__", template.replace(co_consts=constants))

    probe.patches.when_imported(module, patch)
