"""The trial clock: the time that a provoked trial's code sees, in all of its processes.

It's real time, plus what it has skipped, less what it has stood still for. Say that main sleeps for
2 s while its worker waits for a queue:

1. main lists its deadline in shared memory, and sleeps for a fraction of a millisecond.
2. Its deadline is the earliest, so it asks the kernel about every other thread of the trial.
3. Two looks in a row find them all blocked, with nothing outside that could wake one.
4. main adds 2 s to the skipped time. Its sleep is over, and every clock reads 2 s later.

While a pause waits for the others, the held thread does the skipping: see `waiting`.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf

from pytest_raceprobe.agent.session.participant import Participant
from pytest_raceprobe.agent.session.shared_state import (
    KEEPS_REAL_TIME,
    LATEST,
    SKIPPED,
    SKIPPED_IN_PAUSES,
    STANDS_SINCE,
    STOOD,
    STOOD_UNTIL,
)
from pytest_raceprobe.agent.timing.idleness import Idleness
from pytest_raceprobe.model.records import KeptRealTime
from pytest_raceprobe.system import in_place, kernel
from pytest_raceprobe.system.clock import now
from pytest_raceprobe.system.unpatched import thread

# A wait is made in slices, so that it notices the clock. They grow while others are at work.
_FIRST_SLICE, _SLICE_PER_WAITER, _GROWTH = 0.0002, 0.001, 0.25
_CALM_LOOKS = 2
# A real wait ends this much late. Without it, rounding could make one seem to end early.
_OVERSHOOT = 0.0001
# A process may be killed while the clock stands still for it.
_LONGEST_STAND = 0.6
# What a call from the interpreter into the agent takes before `stop` and after `go_on`, measured
# as so many readings of the clock, so that it scales with the machine.
_EDGE_READINGS = 16
_EDGES = min(-now() + max(now() for _ in range(_EDGE_READINGS)) for _ in range(5))
_STALE_SECONDS = 0.02
# A pinned pause waits out a line's first sleep, and for a while its later ones that are long.
LONG_SLEEP, LONGEST_SLEEP = 0.1, 2.0
APART = "in its processes that outlive a trial"


class TrialClock:
    """One process's hold on the clock."""

    def __init__(self, probe: Participant, *, is_real: bool) -> None:
        """A clock that `is_real` only measures what it would have stood still for."""
        self._probe, self._shared, self._times = probe, probe.shared, probe.shared.times
        self.is_real = is_real or not (in_place.IS_POSSIBLE and kernel.IS_AVAILABLE)
        # An older process has set timers in real time, and its clock would go back after the trial.
        self.is_apart = not (probe.supervises or probe.is_new)
        self._idleness = Idleness(probe, self.keep_real)
        self._latest = self._checked = 0.0
        self._reasons: set[str] = set()

    def read(self, real: float = 0.0) -> float:
        """Return the time, on the scale of time.monotonic. `real` is a fresh reading of that."""
        real, times = real or now(), self._times
        if self.is_real:
            return real
        if since := times[STANDS_SINCE]:
            real -= min(max(0.0, real - since), _LONGEST_STAND)
        # No lock guards these, so a reading may come out a little early.
        time = max(real + times[SKIPPED] - times[STOOD], times[LATEST], self._latest)
        self._latest = times[LATEST] = time
        return time

    def stop(self) -> float:
        """Stand still for our own work. Returns what `go_on` needs."""
        real = now()
        if not self._times[STANDS_SINCE]:
            self._times[STANDS_SINCE] = real
        return real

    def go_on(self, stopped: float) -> None:
        real, times = now(), self._times
        since = max(times[STANDS_SINCE] or stopped, times[STOOD_UNTIL], real - _LONGEST_STAND)
        times[STOOD] += max(0.0, real - max(since - _EDGES, times[STOOD_UNTIL]))
        times[STOOD_UNTIL], times[STANDS_SINCE] = real, 0.0

    def discount(self, calls: int) -> None:
        """Stand still for so many calls from the interpreter that led to no work."""
        self._times[STOOD] += calls * _EDGES / 2

    def ours(self) -> float:
        """Return how much of this clock's time has gone on our pauses and our work."""
        held = self._shared.spent() - self._shared.prepaid(self.read())
        return held + (self._times[STOOD] if self.is_real else 0.0)

    def is_pausing(self) -> bool:
        return self._shared.prepaid(self.read()) > 0 or bool(self._shared.first_turn())

    def keep_real(self, reason: str, *, is_lasting: bool = True) -> None:
        """Skip no more time in this test. If the reason isn't lasting, only say it."""
        if is_lasting:
            self._shared.counters[KEEPS_REAL_TIME] = 1
        if reason not in self._reasons and not self.is_real:
            self._reasons.add(reason)
            self._probe.log.write(KeptRealTime(reason, is_lasting))

    def begin_pause(self) -> None:
        """An older process reads real time, so it would see a skipped pause as none at all."""
        if self.is_apart:
            self._shared.counters[KEEPS_REAL_TIME] = 1
            self.keep_real(APART, is_lasting=False)

    def wait(
        self,
        attempt: Callable[[float], bool],
        seconds: float,
        patience: float = 0.0,
        real_seconds: float = inf,
    ) -> bool:
        """Call `attempt` with short times until it succeeds, or `seconds` have passed."""
        shared, tid, began = self._shared, thread.get_native_id(), now()
        deadline, calm, length = self.read() + seconds, 0, _FIRST_SLICE
        slot = shared.set_deadline(tid, deadline, patience)
        try:
            if self.is_real or slot is None or seconds == inf:
                return attempt(min(seconds, real_seconds))
            while not attempt(max(0.0, min(length, deadline - self.read()))):
                if not self._probe.is_current():
                    return attempt(max(0.0, began + seconds - now()))
                if self.read() >= deadline or now() > began + real_seconds:
                    return False
                if calm >= _CALM_LOOKS and self.skip_to(deadline):
                    return False
                others = shared.deadlines()
                if others.pop(tid, None) is None:  # two took one slot at once
                    slot = shared.set_deadline(tid, deadline, patience)
                calm = (calm + 1) % (_CALM_LOOKS + 1) if self._is_next(deadline, others) else 0
                longest = _SLICE_PER_WAITER * (2 + len(others))
                length = 0.0 if calm else min(longest, _FIRST_SLICE + _GROWTH * (now() - began))
                # With no jump to notice, slices would only make a trial that polls look busy.
                if shared.counters[KEEPS_REAL_TIME]:
                    length = began + real_seconds - now()
            return True
        finally:
            shared.clear_deadline(tid, slot)

    def _is_next(self, deadline: float, others: dict[int, tuple[float, float]]) -> bool:
        """Whether nothing can happen before this thread's deadline."""
        if self._shared.counters[KEEPS_REAL_TIME] or self._shared.first_turn():
            return False
        for tid, (other, _) in others.items():
            if other < deadline:
                if self._is_due_to_check() and kernel.thread(tid, tid, timed=False) is None:
                    self._shared.clear_deadline(tid)  # it was killed as it waited
                return False
        return self.all_are_blocked()

    def _is_due_to_check(self) -> bool:
        is_due = now() > self._checked + _STALE_SECONDS
        self._checked = now() if is_due else self._checked
        return is_due

    def all_are_blocked(self) -> bool:
        return self._idleness.all_are_blocked()

    def skip_to(self, deadline: float) -> bool:
        """Move the clock, just after `all_are_blocked`. Returns False if that would be unsafe."""
        times, time = self._times, self.read()
        seconds = deadline + _OVERSHOOT - time
        paused = seconds if self._shared.first_turn() else min(seconds, self._shared.prepaid(time))
        own = times[SKIPPED] - times[SKIPPED_IN_PAUSES] + seconds - paused
        if self.is_real or self._shared.counters[KEEPS_REAL_TIME] or seconds <= 0:
            return False
        # The time limit is kept in real time, and a test that would overrun it must still do so.
        if own > self._probe.plan["most_skipped"]:
            self._shared.counters[KEEPS_REAL_TIME] = 1
            return False
        if not self._idleness.allows_skipping(times[SKIPPED] + seconds):
            return False
        times[SKIPPED] += seconds
        times[SKIPPED_IN_PAUSES] += paused
        # Or a clock that was waiting for its discounts to wear off would still fall short.
        times[LATEST] = max(times[LATEST], deadline + _OVERSHOOT)
        return True
