"""Waits for the other actors to run out of things to do.

A fixed pause is either too short for them to get anywhere, or mostly wasted. This one acts as a
drop in priority does: it lasts while any of the trial's processes uses the CPU.
"""

from __future__ import annotations

from os import getpid
from time import clock_gettime, process_time, sleep, thread_time

from pytest_raceprobe.agent.shared_state import now

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pytest_raceprobe.agent.shared_state import SharedState

_POLL_SECONDS = 0.001
# Other actors that wait as we do use less than this share of a CPU.
_BUSY_SHARE = 0.25


def _cpu_times(shared: SharedState) -> dict[int, float]:
    times = {0: process_time() - thread_time()}
    for pid in shared.pids():
        if pid != getpid():
            try:
                times[pid] = clock_gettime(~pid << 3 | 2)  # Linux's clock_getcpuclockid
            except OSError:
                continue  # it has ended, or this system has no such clock
    return times


def wait_for_quiet(shared: SharedState, quiet_seconds: float, deadline: float) -> None:
    before = _cpu_times(shared)
    polled = busy = now()
    while (left := min(deadline, busy + quiet_seconds) - polled) > 0:
        sleep(min(left, _POLL_SECONDS))
        after, time = _cpu_times(shared), now()
        used = sum(cpu - before.get(pid, 0.0) for pid, cpu in after.items())
        if used > _BUSY_SHARE * _POLL_SECONDS:
            busy = time
        before, polled = after, time
