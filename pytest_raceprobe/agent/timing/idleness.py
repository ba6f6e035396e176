"""Tells whether all of a trial is blocked, and on nothing that real time alone can bring."""

from __future__ import annotations

from _signal import ITIMER_REAL, getitimer  # type: ignore[import-not-found]
from collections.abc import Callable, Iterator
from math import inf

from pytest_raceprobe.agent.session.participant import Participant
from pytest_raceprobe.agent.session.shared_state import SharedState
from pytest_raceprobe.system import kernel
from pytest_raceprobe.system.clock import now
from pytest_raceprobe.system.unpatched import thread

# A wait that we can't move, and that has this long to go, only guards against a hang.
_AS_GOOD_AS_ENDLESS = 10.0


def threads_of_trial(shared: SharedState, first: int) -> Iterator[tuple[int, int]]:
    """Yield each thread's process and its id, starting with one process."""
    pids = list(dict.fromkeys([first, *shared.pids()]))
    for pid in pids:
        for tid in kernel.thread_ids(pid):
            yield pid, tid
        if pid != shared.supervisor():
            pids += [child for child in kernel.children(pid, pid) if child not in pids]


class Idleness:
    """What one process has last seen of the trial's threads."""

    def __init__(self, probe: Participant, tell: Callable[..., None]) -> None:
        """`tell` is given each reason for which time can't be skipped."""
        self._probe, self._shared, self._tell = probe, probe.shared, tell
        self._busy = 0  # the process that is likeliest to be at work
        self._pids: set[int] = set()
        self._unmovable = inf  # the earliest end of a timed wait that isn't on the trial clock
        self._sockets: set[str] = set()
        self._has_outside_peer = False

    def all_are_blocked(self) -> bool:
        shared, older = self._shared, self._probe.plan["older_threads"]
        is_traced = self._probe.plan["follows_native"]
        held = {thread.get_native_id(), *(tid for _, tid, _ in shared.waiters())}
        listed, pids, unmovable = shared.deadlines(), set(), inf
        for pid, tid in threads_of_trial(shared, self._busy or self._probe.pid):
            pids.add(pid)
            if tid in held:
                continue
            state = kernel.thread(pid, tid, timed=tid not in listed, traced=is_traced)
            if state is None:
                continue
            if state.is_running or shared.is_gil(pid, state.futex):
                self._busy = pid
                return False
            is_main = tid == pid != shared.supervisor()
            # A native library's threads poll for ever, so only their sleeps count.
            is_native_sleep = state.is_sleep and tid not in self._probe.plan["bystanders"]
            if shared.is_actor(tid) or is_main or tid in older or is_native_sleep:
                unmovable = min(unmovable, state.wakes_at)
        self._pids, self._unmovable = pids, unmovable
        return listed == shared.deadlines()

    def allows_skipping(self, seconds: float) -> bool:
        """Whether the clock may come to be so far ahead, given what the last look saw."""
        if (owner := self._probe.catalog.clock_owner()) is not None:
            self._tell(owner)
            return False
        left = min(self._unmovable - now(), getitimer(ITIMER_REAL)[0] or inf)
        if left < max(_AS_GOOD_AS_ENDLESS, seconds):
            return False
        sockets = set().union(*map(kernel.sockets, self._pids))
        sockets -= self._probe.plan["harness_sockets"]
        # The kernel's table of connections is slow to read.
        if sockets - self._sockets or (self._has_outside_peer and sockets != self._sockets):
            self._has_outside_peer = kernel.has_outside_peer(sockets)
        self._sockets = sockets
        if self._has_outside_peer:
            self._tell("while it has a connection to something outside the trial", is_lasting=False)
        return not self._has_outside_peer
