"""Reaches lines and returns on Python 3.11, beside whatever tracer was there first.

Never read `frame.f_locals` here. That makes CPython write the snapshot back after the event,
which undoes what other threads wrote to shared cells during a pause.
"""

from __future__ import annotations

import sys
from _thread import get_ident
from sys import gettrace, settrace

from pytest_raceprobe.agent import torch_hooks
from pytest_raceprobe.agent.source import RETURN

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    from pytest_raceprobe.agent.patches import Patches
    from pytest_raceprobe.agent.pauser import Code, Pauser
    from pytest_raceprobe.agent.probe import Probe

    Trace = Callable[[FrameType, Any, Any], Any]

_RETURN_VALUE = 83  # yields and exceptions raise "return" events too


class _ThreadTracer:
    def __init__(self, tracer: Tracer, displaced: Trace | None) -> None:
        self.tracer = tracer
        self.displaced = displaced
        self.hook: Trace = self.on_call

    def on_call(self, frame: FrameType, event: str, arg: Any) -> Trace | None:
        theirs: Trace | None = None
        if self.displaced is not None:
            theirs = self.displaced(frame, event, arg)
            settrace(self.hook)  # coverage's C tracer installs itself on every call
        tracer = self.tracer
        if not tracer.active:
            self.leave()
            return theirs
        try:
            info = tracer.codes.get(id(frame.f_code), tracer)
            return theirs if info is None else self.follow(frame, theirs)
        except RecursionError:
            return theirs  # the test's own next call will raise it

    def follow(self, frame: FrameType, theirs: Trace | None) -> Trace | None:
        pauser = self.tracer.pauser
        code = frame.f_code
        info = pauser.codes[id(code)] if id(code) in pauser.codes else pauser.inspect(code)
        if info is None or not info.wanted:
            return theirs
        if pauser.depth(frame) < 0:
            pauser.cool(info)
            return theirs
        return _FrameTracer(self, info, theirs).on_event

    def leave(self) -> None:
        if gettrace() is self.hook:
            settrace(self.displaced)


class _FrameTracer:
    def __init__(self, thread: _ThreadTracer, info: Code, theirs: Trace | None) -> None:
        self.thread, self.info, self.theirs = thread, info, theirs

    def on_event(self, frame: FrameType, event: str, arg: Any) -> Trace | None:
        if self.theirs is not None:
            self.theirs = self.theirs(frame, event, arg) or self.theirs
        tracer = self.thread.tracer
        if not (tracer.active and self.info.wanted):
            frame.f_trace = self.theirs
            return self.theirs
        if event == "line":
            line = frame.f_lineno
        elif event == "return" and frame.f_code.co_code[frame.f_lasti] == _RETURN_VALUE:
            line = RETURN
        else:
            return self.on_event
        try:
            actor = tracer.probe.actors.get(get_ident())
            if actor is not None and not tracer.pauser.arrive(actor, self.info, line, frame):
                self.thread.leave()
        except RecursionError:
            pass
        return self.on_event


class Tracer:
    def __init__(self, probe: Probe, pauser: Pauser) -> None:
        self.probe, self.pauser = probe, pauser
        self.codes = pauser.codes
        self.active = False

    def start(self, patches: Patches) -> None:
        self.active = True
        patches.when_imported("threading", lambda module: self._hook_threads(module, patches))
        torch_hooks.enter_native_threads(patches, self._run_on_native_thread)
        self.enter_thread()

    def stop(self) -> None:
        """Other threads leave at their next event."""
        self.active = False
        if (thread := self._installed()) is not None:
            thread.leave()

    @staticmethod
    def _installed() -> _ThreadTracer | None:
        owner = getattr(gettrace(), "__self__", None)
        return owner if isinstance(owner, _ThreadTracer) else None

    def enter_thread(self) -> _ThreadTracer | None:
        if (stale := self._installed()) is not None:
            stale.leave()
        actor = self.probe.actors.get(get_ident())
        if actor is None or not self.pauser.cares_for(actor):
            return None
        thread = _ThreadTracer(self, gettrace())
        settrace(thread.hook)
        return thread

    def after_fork(self) -> None:
        """The child goes on in frames that the parent may have had no reason to trace."""
        thread = self.enter_thread()
        frame: FrameType | None = sys._getframe()
        while thread is not None and frame is not None:
            if not isinstance(getattr(frame.f_trace, "__self__", None), _FrameTracer):
                frame.f_trace = thread.follow(frame, frame.f_trace)
            frame = frame.f_back

    def _hook_threads(self, threading: Any, patches: Patches) -> None:
        earlier = threading.gettrace()

        def first_event(frame: FrameType, event: str, arg: Any) -> Trace | None:
            settrace(earlier)
            theirs: Trace | None = earlier(frame, event, arg) if earlier else None
            thread = self.enter_thread() if self.active else None
            return thread.follow(frame, theirs) if thread else theirs

        patches.set(threading, "_trace_hook", first_event)

    def _run_on_native_thread(self, role: str, run: Callable[[], Any]) -> Any:
        if not self.active or self._installed() is not None:
            return run()
        if get_ident() not in self.probe.actors:
            self.probe.native_actor(role)
        thread = self.enter_thread()
        try:
            return run()
        finally:
            if thread is not None:
                thread.leave()
