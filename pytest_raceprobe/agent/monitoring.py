"""Reaches lines and returns on Python 3.12 and later, in every thread, whoever started it."""

from __future__ import annotations

import sys
from _thread import get_ident
from sys import _getframe

from pytest_raceprobe.agent import torch_hooks
from pytest_raceprobe.agent.source import RETURN

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType
    from typing import Any

    from pytest_raceprobe.agent.patches import Patches
    from pytest_raceprobe.agent.pauser import Pauser
    from pytest_raceprobe.agent.probe import Probe

_monitoring: Any = getattr(sys, "monitoring", None)
# Coverage takes 1 and Hypothesis 3, and pytest-timeout turns itself off if 0 is taken.
_TOOL_IDS = (4, 5, 2)


class Tracer:
    def __init__(self, probe: Probe, pauser: Pauser) -> None:
        self._probe, self._pauser = probe, pauser
        self._tool: int | None = None
        self._instrumented: list[CodeType] = []

    def start(self, patches: Patches) -> None:
        self._tool = next((tool for tool in _TOOL_IDS if not _monitoring.get_tool(tool)), None)
        if self._tool is None:
            self._probe.log.write(("note", "not reached: other tools hold every sys.monitoring id"))
            return
        events = _monitoring.events
        _monitoring.use_tool_id(self._tool, "raceprobe")
        _monitoring.register_callback(self._tool, events.PY_START, self._on_start)
        _monitoring.register_callback(self._tool, events.LINE, self._on_line)
        _monitoring.register_callback(self._tool, events.PY_RETURN, self._on_return)
        _monitoring.restart_events()  # what the last trial had no use for, this one may
        _monitoring.set_events(self._tool, events.PY_START)

    def stop(self) -> None:
        tool, self._tool = self._tool, None
        if tool is None:
            return
        events = _monitoring.events
        _monitoring.set_events(tool, 0)
        while self._instrumented:
            _monitoring.set_local_events(tool, self._instrumented.pop(), 0)
        for event in (events.PY_START, events.LINE, events.PY_RETURN):
            _monitoring.register_callback(tool, event, None)
        _monitoring.free_tool_id(tool)

    def enter_thread(self) -> None:
        """Events are for the whole interpreter already."""

    def after_fork(self) -> None:
        """The child inherits them."""

    def _on_start(self, code: CodeType, offset: int) -> object:
        tool = self._tool
        try:
            info = self._pauser.codes.get(id(code)) or self._pauser.inspect(code)
            if info is not None and tool is not None:
                self._instrumented.append(code)
                events = _monitoring.events
                _monitoring.set_local_events(tool, code, events.LINE | events.PY_RETURN)
        except (RecursionError, ValueError):
            return None  # the test's stack is full, or another thread has just ended the trial
        return _monitoring.DISABLE

    def _on_line(self, code: CodeType, line: int) -> object:
        try:
            return self._arrive(code, line, _getframe(1))
        except RecursionError:
            return None

    def _on_return(self, code: CodeType, offset: int, value: object) -> object:
        try:
            return self._arrive(code, RETURN, _getframe(1))
        except RecursionError:
            return None

    def _arrive(self, code: CodeType, line: int, frame: FrameType) -> object:
        pauser, probe = self._pauser, self._probe
        info = pauser.codes.get(id(code))
        if info is None or not info.wanted or pauser.is_spent(info, line):
            return _monitoring.DISABLE
        thread = get_ident()
        if thread in probe.outsiders:
            return None
        if pauser.depth(frame) < 0:
            pauser.cool(info)
            return None
        actor = probe.actors.get(thread) or probe.native_actor(torch_hooks.thread_role(frame))
        if pauser.arrive(actor, info, line, frame) or info.named:
            return None
        return _monitoring.DISABLE
