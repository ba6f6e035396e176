"""Changes how threads are switched, for the replay tokens that ask for it."""

from __future__ import annotations

import sys

from pytest_raceprobe.system.unpatched import os


class Switching:
    """The settings in force, and what they were before."""

    def __init__(self, switch_interval: float | None, one_cpu: bool) -> None:
        self._interval = sys.getswitchinterval() if switch_interval else None
        self._cpus: set[int] = set()
        if switch_interval:
            sys.setswitchinterval(switch_interval)
        if one_cpu and hasattr(os, "sched_setaffinity"):
            self._cpus = os.sched_getaffinity(0)
            os.sched_setaffinity(0, {min(self._cpus)})

    def restore(self) -> None:
        if self._interval is not None:
            sys.setswitchinterval(self._interval)
        if len(self._cpus) > 1:
            # Threads started meanwhile have inherited the single CPU.
            for task in map(int, os.listdir("/proc/self/task")):
                try:
                    if os.sched_getaffinity(task) == {min(self._cpus)}:
                        os.sched_setaffinity(task, self._cpus)
                except OSError:
                    continue  # it has ended
