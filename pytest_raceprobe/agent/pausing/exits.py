"""Makes this process's exit an event, for which a pause can wait.

A shutdown harms a thread that has found Python still running and asked for the GIL, and gets it
only once the interpreter has stopped. So a thread that is held until then is let go in two steps:

1. After the last exit handler, this thread lets it go, and keeps the GIL until it blocks.
2. As the interpreter empties `sys.modules`, it lets go of the GIL, and gives way.
"""

from __future__ import annotations

import atexit
import ctypes
import sys
from collections.abc import Callable
from functools import partial

from pytest_raceprobe.agent.pausing.scheduler import Scheduler
from pytest_raceprobe.agent.session.actors import matches
from pytest_raceprobe.agent.session.participant import Participant
from pytest_raceprobe.model import sites
from pytest_raceprobe.model.records import Exiting
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.system.clock import now, trace_time
from pytest_raceprobe.system.unpatched import os

_LONGEST_WITH_GIL, _POLL_MICROSECONDS, _CALM_LOOKS = 1.0, 500, 3
_with_gil = ctypes.pythonapi  # has the C library's functions too, and calls them as it does its own


class _WhenFreed:
    """Calls a function when the interpreter lets go of it."""

    def __init__(self, action: Callable[[], object]) -> None:
        self._action = action

    def __del__(self) -> None:
        self._action()


class Exits:
    """Passes the gates that wait for this process to shut down, or to be gone."""

    def __init__(self, probe: Participant, schedule: Schedule, scheduler: Scheduler) -> None:
        self._probe, self._schedule, self._scheduler = probe, schedule, scheduler
        self._is_shutting_down = False
        listeners = probe.catalog.listeners
        listeners.setdefault("exit", []).append(partial(self._begin, shuts_down=False))
        listeners.setdefault("shutdown", []).append(partial(self._begin, shuts_down=True))
        if not probe.supervises and any(one.until == sites.SHUTDOWN for one in schedule.pauses):
            atexit.register(id, _WhenFreed(self._after_exit_handlers))

    def _rules(self, ending: str) -> list[int]:
        return [
            rule
            for rule, pause in enumerate(self._schedule.pauses)
            if pause.until == ending and matches(pause.by or "*", self._probe.process)
        ]

    @property
    def must_be_real(self) -> bool:
        """Whether a pause is about the parts of an exit that a warm child would skip."""
        pauses = (self._schedule.pauses[rule] for rule in self._rules(sites.EXIT))
        return any(pause.is_native for pause in pauses) or bool(self._rules(sites.SHUTDOWN))

    def _begin(self, *, shuts_down: bool) -> None:
        probe = self._probe
        if probe.supervises or probe.pid != os.getpid() or not probe.is_current():
            return
        self._scheduler.sighting.look()
        probe.log.write(Exiting(probe.process, trace_time(), shuts_down))
        for rule in self._rules(sites.EXIT):
            probe.shared.gates[rule] = probe.shared.gates[rule] or -probe.pid
        self._is_shutting_down = shuts_down
        if not shuts_down and self._pass_shutdown():
            self._scheduler.waiting.hand_over()

    def _pass_shutdown(self) -> list[int]:
        """Return the ids of the threads that this lets go."""
        rules = self._rules(sites.SHUTDOWN)
        held = [tid for _, tid, gate in self._probe.shared.waiters() if gate in rules]
        for rule in rules:
            self._scheduler.waiting.pass_gate(rule, self._probe.pid)
        return held

    def _after_exit_handlers(self) -> None:
        if not (self._is_shutting_down and self._probe.is_current()):
            return
        interval = sys.getswitchinterval()
        sys.setswitchinterval(2 * _LONGEST_WITH_GIL)
        if released := self._pass_shutdown():
            _keep_gil_until_blocked(released)
            giving_way = _WhenFreed(self._scheduler.waiting.hand_over)
            sys.modules[f"{__name__}.giving_way"] = giving_way  # type: ignore[assignment]
        sys.setswitchinterval(interval)


def _keep_gil_until_blocked(tids: list[int]) -> None:
    deadline, calm = now() + _LONGEST_WITH_GIL, 0
    while calm < _CALM_LOOKS and now() < deadline:
        _with_gil.usleep(_POLL_MICROSECONDS)
        calm = 0 if any(map(_is_on_its_way, tids)) else calm + 1


def _is_on_its_way(tid: int) -> bool:
    """Whether a thread runs, or has yet to be let go. Python's own reads would free the GIL."""
    text = ctypes.create_string_buffer(128)
    if (fd := _with_gil.open(f"/proc/{tid}/stat".encode(), os.O_RDONLY)) < 0:
        return False
    _with_gil.read(fd, text, len(text) - 1)
    _with_gil.close(fd)
    return text.value.rpartition(b") ")[2][:1] in (b"R", b"t", b"D")
