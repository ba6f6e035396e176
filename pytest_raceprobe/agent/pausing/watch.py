"""Tells, for one held thread, whether anybody else in the trial can still go on."""

from __future__ import annotations

from pytest_raceprobe.agent.session.participant import Participant
from pytest_raceprobe.agent.timing.clock import LONG_SLEEP, LONGEST_SLEEP, TrialClock
from pytest_raceprobe.agent.timing.idleness import threads_of_trial
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.system import kernel
from pytest_raceprobe.system.clock import now
from pytest_raceprobe.system.unpatched import thread

# One look at the threads isn't atomic: one may wake another that has been looked at, and block.
_CALM_LOOKS = 2
_CALM_SECONDS_WITHOUT_PROC = 0.02
# A pinned pause waits this long for timeouts and for actors that poll.
_PINNED_PATIENCE = 0.25
BRIEF = 0.025  # the patience of one who only hands over to a held actor
_SLACK = 0.0002


class Watch:
    """An actor in a timed wait can go on if that ends before the horizon."""

    def __init__(
        self,
        probe: Participant,
        clock: TrialClock,
        patience: float | None,
        schedule: Schedule,
        gate: int | None,
    ) -> None:
        self._gate, self._is_traced = gate, probe.plan["follows_native"]
        self._shared, self._clock, self._began = probe.shared, clock, clock.read()
        self._is_pinned, self._outwaits = patience is None, schedule.outwaits
        self._pid, self._most_work = probe.pid, schedule.most_work
        self._cpu_at_first: dict[int, float] = {}  # of each thread, when it was first seen running
        self._horizon = self._began + (_PINNED_PATIENCE if patience is None else patience)
        # An actor may be joining a native thread that polls, as gloo's do. One round shows that.
        self._native_patience = min(BRIEF, patience or BRIEF)
        self._native_horizon = now() + self._native_patience
        self._busy = probe.pid
        self.calm = 0
        self.outwaited = 0.0  # the length of the sleeps that it has agreed to wait out
        self.skipped_at = 0.0
        self.is_blind = not kernel.IS_AVAILABLE  # in the latest look, to some actor's wait

    def is_idle(self) -> bool:
        """Take a look, and skip time if all that is left is to wait for a deadline."""
        listed = self._shared.deadlines()
        self.calm = 0 if self._others_can_go_on(listed) else self.calm + 1
        if self.calm < _CALM_LOOKS:
            return False
        live = (wait for tid, wait in sorted(listed.items(), key=_deadline) if self._is_alive(tid))
        if (wait := next(live, None)) is not None:
            self._consider_sleep(*wait)
            if wait[0] <= self._horizon + _SLACK:
                self.skip_to(wait[0])
                return False
        return True

    def skip_to(self, deadline: float) -> None:
        self.calm, clock = 0, self._clock
        if not clock.is_real and clock.all_are_blocked():
            first = min((one for one, _ in self._shared.deadlines().values()), default=deadline)
            if clock.skip_to(min(first, deadline)):
                self.skipped_at = now()

    def _is_alive(self, tid: int) -> bool:
        if kernel.IS_AVAILABLE and kernel.thread(tid, tid, timed=False) is None:
            self._shared.clear_deadline(tid)
            return False
        return True

    def _consider_sleep(self, deadline: float, patience: float) -> None:
        longest = min(patience, max(self._outwaits, LONGEST_SLEEP))
        if self._is_pinned and self._horizon < deadline < self._began + longest:
            self._horizon = deadline + (_PINNED_PATIENCE if patience > LONGEST_SLEEP else 0.0)
            self.outwaited = min(self._outwaits, deadline - self._began)

    def _others_can_go_on(self, listed: dict[int, tuple[float, float]]) -> bool:
        shared = self._shared
        waiters = shared.waiters()
        for _, tid, gate in waiters:
            if gate is not None and shared.is_open(gate, tid):
                return True  # it's about to notice
        held = {thread.get_native_id(), *(tid for _, tid, _ in waiters)}
        if not kernel.IS_AVAILABLE:
            # Only waiting tells. A replay waits as long as it may, or it would pass for a fix.
            is_replay = self._is_pinned and self._gate is not None
            least = self._began + _CALM_SECONDS_WITHOUT_PROC
            return is_replay or self._clock.read() < max(least, self._horizon)
        self.is_blind = False
        for pid, tid in threads_of_trial(shared, self._busy):
            if tid not in held and self._can_go_on(pid, tid, is_listed=tid in listed):
                self._busy = pid  # most likely to be busy next time too
                return True
        return listed != shared.deadlines()

    def _is_spinning(self, pid: int, tid: int) -> bool:
        if self._most_work is None or pid == self._pid:
            return False
        used = kernel.cpu_seconds(pid, tid)
        return used - self._cpu_at_first.setdefault(tid, used) > self._most_work

    def _can_go_on(self, pid: int, tid: int, *, is_listed: bool) -> bool:
        is_actor = self._shared.is_actor(tid) or (tid == pid != self._shared.supervisor())
        is_timed = is_actor or (now() < self._native_horizon and tid != pid)
        state = kernel.thread(pid, tid, timed=is_timed and not is_listed, traced=self._is_traced)
        if state is None:
            return False
        if state.is_running and self._is_spinning(pid, tid):
            self.is_blind = True
            return False
        is_ready = state.is_running or self._shared.is_gil(pid, state.futex)
        if is_listed:
            return is_ready
        if not is_actor:
            return is_ready or state.wakes_at <= self._native_horizon
        self.is_blind |= state.is_unseen
        if state.is_unseen and state.wakes_at == kernel.FOR_EVER:
            return self._clock.read() < self._horizon  # it may be in a timed wait
        if is_ready:
            self._native_horizon = now() + self._native_patience
        left = state.wakes_at - now()
        # A process whose exit is awaited has begun it, and may give its threads a moment to end.
        if self._gate is not None and self._shared.gates[self._gate] == -pid:
            return is_ready or left <= LONGEST_SLEEP
        if state.is_sleep and left > LONG_SLEEP:
            self._consider_sleep(self._clock.read() + left, LONGEST_SLEEP)
        return is_ready or self._clock.read() + left <= self._horizon + _SLACK


def _deadline(item: tuple[int, tuple[float, float]]) -> float:
    return item[1][0]
