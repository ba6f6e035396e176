"""Records the limits that a test keeps with SIGALRM, and gives them more time where asked."""

from __future__ import annotations

from _signal import ITIMER_REAL  # type: ignore[import-not-found]
from collections.abc import Callable
from math import ceil
from typing import Any

from pytest_raceprobe.agent.host import Host
from pytest_raceprobe.agent.session import state
from pytest_raceprobe.agent.timing.timers import Running
from pytest_raceprobe.system.clock import now, trace_time


def install(host: Host) -> None:
    alarm = _Alarm()
    host.wrap("signal", "setitimer", alarm.around_setitimer)
    host.wrap("signal", "alarm", alarm.around_alarm)


class _Alarm:
    """The one real-time timer of a process. The kernel keeps it, so it's on no clock of ours."""

    def __init__(self) -> None:
        self._running: Running | None = None
        self._rings_at = 0.0

    def around_setitimer(self, setitimer: Callable[..., Any], *args: Any) -> Any:
        __tracebackhide__ = True
        if len(args) > 1 and args[0] == ITIMER_REAL and type(args[1]) in (int, float):
            # One that repeats is a beat, and no limit.
            seconds = self._set(0 if any(args[2:]) else args[1])
            args = (args[0], seconds or args[1], *args[2:])
        return setitimer(*args)

    def around_alarm(self, alarm: Callable[..., Any], *args: Any) -> Any:
        __tracebackhide__ = True
        is_plain = len(args) == 1 and type(args[0]) is int
        return alarm(ceil(self._set(args[0]))) if is_plain else alarm(*args)

    def _set(self, seconds: float) -> float:
        """End the earlier limit and begin this one. Returns for how long it's really to be set."""
        if self._running is not None and now() < self._rings_at:
            self._running.end(has_expired=False)
        self._running = None
        probe = state.probe_of_this_thread()
        if seconds <= 0 or probe is None or (timers := probe.timers()) is None:
            return seconds
        self._running = running = timers.begin("limit", seconds)
        # It can't be put off as it falls due, so it's given all that our pauses could take.
        seconds += probe.plan["budget"] if running.is_eased else 0.0
        # Nothing of ours runs when it rings, so it's taken to have, until it's set again.
        running.will_expire_at(trace_time() + seconds)
        self._rings_at = now() + seconds
        return seconds
