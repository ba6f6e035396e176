"""Notes, while a pause lasts, which threads the kernel shows in a timed wait of native code."""

from __future__ import annotations

from pytest_raceprobe.agent.session.participant import Participant
from pytest_raceprobe.agent.timing.idleness import threads_of_trial
from pytest_raceprobe.model.records import NativeWaitSeen
from pytest_raceprobe.system import kernel
from pytest_raceprobe.system.clock import now, trace_time
from pytest_raceprobe.system.unpatched import thread

# Looks come this far apart at first, and later a share of the pause so far.
FIRST_LOOK, _SHARE_BETWEEN_LOOKS = 0.01, 0.25
_SHORTEST_OF_NATIVE_THREADS = 0.025  # such threads poll all the time
_LONGEST = 130.0
_MOST_RECORDS = 500


class NativeWaits:
    """What the held threads of one process have seen."""

    def __init__(self, probe: Participant) -> None:
        self._probe, self._looked, self._records = probe, 0.0, 0

    def look(self, since: float) -> None:
        """Look if it's time to, in a pause that began then."""
        gap = max(FIRST_LOOK, _SHARE_BETWEEN_LOOKS * (now() - since))
        if now() < max(since, self._looked) + gap or self._records > _MOST_RECORDS:
            return
        shared, self._looked = self._probe.shared, now()
        ours = {
            thread.get_native_id(),
            *shared.deadlines(),
            *(tid for _, tid, _ in shared.waiters()),
        }
        for pid, tid in threads_of_trial(shared, self._probe.pid):
            state = None if tid in ours else kernel.thread(pid, tid)
            if state is None or shared.is_gil(pid, state.futex):
                continue
            left, is_actor = state.wakes_at - now(), shared.is_actor(tid)
            if left < _LONGEST and (is_actor or left > _SHORTEST_OF_NATIVE_THREADS):
                self._records += 1
                self._probe.log.write(
                    NativeWaitSeen(trace_time(), pid, left, is_actor, state.is_sleep)
                )
