"""Reaches lines and returns on Python 3.12 and later, in every thread, whoever started it."""

from __future__ import annotations

import sys
from _thread import get_ident
from sys import _getframe
from types import CodeType, FrameType
from typing import Any

from pytest_raceprobe.agent.accesses.functions import INSIDE
from pytest_raceprobe.agent.pausing.scheduler import Scheduler
from pytest_raceprobe.agent.session.participant import Participant
from pytest_raceprobe.agent.tracing import native_entries
from pytest_raceprobe.model.records import Note

_monitoring: Any = getattr(sys, "monitoring", None)
# Coverage takes 1 and Hypothesis 3, and pytest-timeout turns itself off if 0 is taken.
_TOOL_IDS = (4, 5, 2)


class Tracer:
    """Asks the interpreter for the events of the functions that the scheduler wants."""

    def __init__(self, probe: Participant, scheduler: Scheduler) -> None:
        self._probe, self._scheduler = probe, scheduler
        self._tool: int | None = None
        self._instrumented: dict[int, CodeType] = {}
        self._has_dropped = False  # a line of a function that a rule names
        events = _monitoring.events
        self._callbacks = {
            events.PY_START: self._on_start,
            events.LINE: self._on_line,
            events.JUMP: self._on_jump,
            events.INSTRUCTION: self._on_instruction,
            events.PY_RETURN: self._on_return,
            events.PY_UNWIND: self._on_unwind,
        }

    def start(self) -> None:
        self._tool = next((tool for tool in _TOOL_IDS if not _monitoring.get_tool(tool)), None)
        if self._tool is None:
            self._probe.log.write(Note("not reached: other tools hold every sys.monitoring id"))
            return
        _monitoring.use_tool_id(self._tool, "raceprobe")
        for event, callback in self._callbacks.items():
            _monitoring.register_callback(self._tool, event, callback)
        _monitoring.restart_events()  # what the last trial had no use for, this one may
        events = _monitoring.events
        _monitoring.set_events(self._tool, events.PY_START | events.PY_UNWIND)

    def stop(self) -> None:
        tool, self._tool = self._tool, None
        if tool is None:
            return
        _monitoring.set_events(tool, 0)
        while self._instrumented:
            _monitoring.set_local_events(tool, self._instrumented.popitem()[1], 0)
        for event in self._callbacks:
            _monitoring.register_callback(tool, event, None)
        _monitoring.free_tool_id(tool)

    def callbacks(self) -> list[Any]:
        return list(self._callbacks.values())

    def follow_native_entry(self, entry: tuple[str, str, str]) -> None:
        """Do nothing, since events are for the whole interpreter already."""

    def enter_running_thread(self) -> None:
        """Follow the frames that this thread is in, which will never say that they start."""
        frame = _getframe().f_back
        while frame is not None:
            self._instrument(frame.f_code)
            frame = frame.f_back

    def _instrument(self, code: CodeType) -> bool:
        """Returns whether each call of it matters."""
        scheduler, tool, events = self._scheduler, self._tool, _monitoring.events
        known = scheduler.watchlist.watched
        watched = known[id(code)] if id(code) in known else scheduler.inspect(code)
        if watched is None or watched.is_hot or not watched.is_wanted or tool is None:
            return False
        if id(code) not in self._instrumented:
            self._instrumented[id(code)] = code
            wanted = events.PY_RETURN | (events.LINE | events.JUMP) * watched.has_lines
            wanted |= events.INSTRUCTION * bool(watched.lines_with_inside_sites)
            _monitoring.set_local_events(tool, code, wanted)
        return True

    def _on_start(self, code: CodeType, offset: int) -> object:
        try:
            if not self._instrument(code):
                return _monitoring.DISABLE
            frame = _getframe(1)
            self._scheduler.forget(frame)  # an earlier one at its address
            self._arrive(code, None, frame)
        except (RecursionError, ValueError):
            pass  # the test's stack is full, or another thread has just ended the trial
        return None

    def _on_line(self, code: CodeType, line: int) -> object:
        try:
            return self._arrive(code, line, _getframe(1))
        except RecursionError:
            return None

    def _on_jump(self, code: CodeType, origin: int, target: int) -> object:
        """A loop that fits in one line, as a comprehension does, gives no event for that line."""
        watched = self._scheduler.watchlist.watched.get(id(code))
        try:
            line = watched and target < origin and watched.function.line_of_both(origin, target)
            return self._arrive(code, line, _getframe(1)) if line else _monitoring.DISABLE
        except RecursionError:
            return None

    def _on_instruction(self, code: CodeType, offset: int) -> object:
        watched = self._scheduler.watchlist.watched.get(id(code))
        try:
            if watched is None or offset not in watched.function.moments:
                return _monitoring.DISABLE
            return self._arrive(code, INSIDE - offset, _getframe(1))
        except RecursionError:
            return None

    def _arrive(self, code: CodeType, position: int | None, frame: FrameType) -> object:
        scheduler, probe, thread = self._scheduler, self._probe, get_ident()
        watched = scheduler.watchlist.watched.get(id(code))
        if watched is None or not watched.is_wanted:
            return _monitoring.DISABLE
        if thread in probe.outsiders:
            return None
        actor = probe.actors.get(thread) or probe.native_actor(
            native_entries.actor_name(probe, frame)
        )
        if self._has_dropped and not actor.events:
            self._has_dropped = False
            _monitoring.restart_events()  # a rule may be for this newcomer
        call = scheduler.enter(watched, frame)
        if call is None or position is None:
            return None
        drop = scheduler.arrive(actor, watched, call, position, frame)
        if drop is None or not scheduler.may_drop_for_all(actor, watched, position):
            return None
        self._has_dropped |= watched.is_named
        return _monitoring.DISABLE

    def _on_return(self, code: CodeType, offset: int, value: object) -> None:
        try:
            if (watched := self._scheduler.watchlist.watched.get(id(code))) is not None:
                self._scheduler.leave(watched, _getframe(1), value, returns=True)
        except RecursionError:
            return

    def _on_unwind(self, code: CodeType, offset: int, error: BaseException) -> None:
        try:
            if (watched := self._scheduler.watchlist.watched.get(id(code))) is not None:
                self._scheduler.leave(watched, _getframe(1), None, returns=False)
        except RecursionError:
            return
