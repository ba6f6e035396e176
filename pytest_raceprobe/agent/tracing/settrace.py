"""Reaches lines and returns on Python 3.11, beside whatever tracer was there first.

Never read `frame.f_locals` here: see `peek`.
"""

from __future__ import annotations

import sys
from _thread import get_ident
from collections.abc import Callable
from opcode import opmap
from sys import gettrace, settrace
from types import FrameType, MethodType
from typing import Any

from pytest_raceprobe.agent.accesses.functions import INSIDE
from pytest_raceprobe.agent.accesses.strands import Activation
from pytest_raceprobe.agent.pausing.scheduler import Drop, Scheduler
from pytest_raceprobe.agent.pausing.watchlist import Watched
from pytest_raceprobe.agent.session.participant import Participant
from pytest_raceprobe.agent.tracing import native_entries

Trace = Callable[[FrameType, Any, Any], Any]

# Yields and exceptions raise "return" events too.
_RETURN_VALUE, _YIELD_VALUE = opmap["RETURN_VALUE"], opmap["YIELD_VALUE"]
_CALLS_PER_DISCOUNT = 64


class _ThreadTracer:
    """One thread's trace function, which picks the frames to follow."""

    def __init__(self, tracer: Tracer, displaced: Trace | None) -> None:
        self.tracer = tracer
        self.displaced = displaced
        self.calls = 0  # of its own and its frames' trace functions, since the last discount

    def on_call(self, frame: FrameType, event: str, arg: Any) -> Trace | None:
        theirs: Trace | None = None
        if self.displaced is not None:
            theirs = self.displaced(frame, event, arg)
            settrace(self.on_call)  # coverage's C tracer installs itself on every call
        tracer = self.tracer
        if not tracer.active:
            self.leave()
            return theirs
        self.calls += 1
        try:
            if self.calls >= _CALLS_PER_DISCOUNT:
                tracer.scheduler.clock.discount(self.calls)
                self.calls = 0
            watched = tracer.watched.get(id(frame.f_code), tracer)
            return theirs if watched is None else self.follow(frame, theirs)
        except RecursionError:
            return theirs  # the test's own next call will raise it

    def follow(self, frame: FrameType, theirs: Trace | None) -> Trace | None:
        scheduler, code = self.tracer.scheduler, frame.f_code
        known = scheduler.watchlist.watched
        watched = known[id(code)] if id(code) in known else scheduler.inspect(code)
        if watched is None or watched.is_hot or not watched.is_wanted:
            return theirs
        call = scheduler.enter(watched, frame)
        if call is None:
            return theirs
        if watched.lines_with_inside_sites:
            frame.f_trace_opcodes = True
        return _FrameTracer(self, watched, call, theirs).on_event

    def leave(self) -> None:
        if Tracer.installed() is self:
            settrace(self.displaced)


class _FrameTracer:
    """One frame's trace function."""

    def __init__(
        self, thread: _ThreadTracer, watched: Watched, call: Activation, theirs: Trace | None
    ) -> None:
        self.thread, self.watched, self.call, self.theirs = thread, watched, call, theirs
        self.has_lines = watched.has_lines
        self._dropped: set[int] = set()  # the lines of a hot loop

    def on_event(self, frame: FrameType, event: str, arg: Any) -> Trace | None:
        """To return None leaves the frame's trace function as it is."""
        if self.theirs is not None and event != "opcode":
            self.theirs = self.theirs(frame, event, arg) or self.theirs
            frame.f_trace = self.on_event
        self.thread.calls += 2
        if event == "line" and frame.f_lineno in self._dropped:
            return None
        tracer, watched = self.thread.tracer, self.watched
        if not (tracer.active and watched.is_wanted):
            tracer.scheduler.forget(frame)
            frame.f_trace, frame.f_trace_opcodes = self.theirs, False
            return self.theirs
        try:
            if event == "line" and self.has_lines:
                self._arrive(frame, frame.f_lineno)
            elif event == "opcode" and frame.f_lasti in watched.function.moments:
                self._arrive(frame, INSIDE - frame.f_lasti)
            elif event == "return":
                operation = frame.f_code.co_code[frame.f_lasti]
                if operation != _YIELD_VALUE:
                    tracer.scheduler.leave(watched, frame, arg, returns=operation == _RETURN_VALUE)
        except RecursionError:
            pass
        return None

    def _arrive(self, frame: FrameType, position: int) -> None:
        tracer, watched = self.thread.tracer, self.watched
        actor = tracer.probe.actors.get(get_ident())
        drop = actor and tracer.scheduler.arrive(actor, watched, self.call, position, frame)
        is_on_named_line = position <= INSIDE or position in watched.lines_with_inside_sites
        if watched.lines_with_inside_sites:
            frame.f_trace_opcodes = is_on_named_line or drop is None
        if drop is None:
            self._dropped.clear()  # the next line may pass a gate
        elif drop is Drop.THREAD:
            self.thread.leave()
        elif drop is Drop.CALL and self.theirs is None:
            frame.f_trace_lines = frame.f_trace_opcodes = False
        elif not is_on_named_line:
            self._dropped.add(position)


class Tracer:
    """Puts a trace function in each of the trial's threads."""

    def __init__(self, probe: Participant, scheduler: Scheduler) -> None:
        self.probe, self.scheduler = probe, scheduler
        self.watched = scheduler.watchlist.watched
        self.active = False

    def start(self) -> None:
        self.active = True
        self.probe.patches.when_imported("threading", self._hook_threads)
        importing = sys.modules["_frozen_importlib"]
        self.probe.patches.set(
            importing, "_load_unlocked", self._untraced(importing._load_unlocked)
        )
        self.enter_thread()

    def _untraced(self, load: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Nothing that a library does as it's imported is followed, and tracing would double it."""

        def _load_unlocked(spec: Any) -> Any:
            thread = self.installed()
            if thread is None or not self.scheduler.watchlist.is_foreign(spec.origin):
                return load(spec)
            settrace(thread.displaced)
            try:
                return load(spec)
            finally:
                if gettrace() is thread.displaced:
                    settrace(thread.on_call)

        # Warnings and tracebacks leave out the frames of this file.
        code = _load_unlocked.__code__
        _load_unlocked.__code__ = code.replace(co_filename="<frozen importlib._bootstrap>")
        return _load_unlocked

    def callbacks(self) -> list[Any]:
        return [_ThreadTracer.on_call, _FrameTracer.on_event]

    def follow_native_entry(self, entry: tuple[str, str, str]) -> None:
        native_entries.route(self.probe, entry, self._run_on_native_thread)

    def stop(self) -> None:
        """Other threads leave at their next event."""
        self.active = False
        if (thread := self.installed()) is not None:
            thread.leave()

    @staticmethod
    def installed() -> _ThreadTracer | None:
        hook = gettrace()
        owner = hook.__self__ if type(hook) is MethodType else None
        return owner if type(owner) is _ThreadTracer else None

    def enter_thread(self) -> _ThreadTracer | None:
        if (stale := self.installed()) is not None:
            stale.leave()
        actor = self.probe.actors.get(get_ident())
        if not self.active or actor is None or not self.scheduler.cares_for(actor):
            return None
        thread = _ThreadTracer(self, gettrace())
        settrace(thread.on_call)
        return thread

    def enter_running_thread(self) -> None:
        """Trace a thread that is in the middle of its frames, as after a fork."""
        frames, frame = [], sys._getframe().f_back
        while frame is not None:
            frames.append(frame)
            frame = frame.f_back
        thread = self.enter_thread()
        if thread is None:
            return
        settrace(None)  # or this would trace itself
        for frame in reversed(frames):
            earlier = getattr(frame.f_trace, "__self__", None)
            theirs = earlier.theirs if isinstance(earlier, _FrameTracer) else frame.f_trace
            frame.f_trace = thread.follow(frame, theirs)
        settrace(thread.on_call)

    def _hook_threads(self, threading: Any) -> None:
        earlier = threading.gettrace()

        def first_event(frame: FrameType, event: str, arg: Any) -> Trace | None:
            settrace(earlier)
            theirs: Trace | None = earlier(frame, event, arg) if earlier else None
            thread = self.enter_thread()
            return thread.follow(frame, theirs) if thread else theirs

        self.probe.patches.set(threading, "_trace_hook", first_event)

    def _run_on_native_thread(self, role: str, run: Callable[[], Any]) -> Any:
        if not self.active or self.installed() is not None:
            return run()
        if get_ident() not in self.probe.actors:
            self.probe.native_actor(role)
        thread = self.enter_thread()
        try:
            return run()
        finally:
            if thread is not None:
                thread.leave()
