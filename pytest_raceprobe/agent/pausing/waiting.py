"""Holds threads, and lets them go one at a time once nobody else can go on.

Say that rank0 is held until rank1 has read a file, and rank1 first waits in a barrier for rank0:

1. rank0 takes a place in the queue, which is in shared memory and so serves all processes.
2. It's first in line, so it asks the kernel about every other thread of the trial. While one is
   running, or will wake from a short sleep, it goes on waiting.
3. rank1 blocks in the barrier. Two looks in a row now find nobody who can go on.
4. The wait ends as "idle", and the next in line starts to look.

Had rank1 read the file first, it would have opened the rule's gate, and the wait would have ended
as "passed".
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf

from pytest_raceprobe.agent.pausing.watch import BRIEF, Watch
from pytest_raceprobe.agent.session.participant import Participant
from pytest_raceprobe.agent.timing.clock import TrialClock
from pytest_raceprobe.agent.timing.native_waits import FIRST_LOOK, NativeWaits
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.trace import Ending
from pytest_raceprobe.system import kernel
from pytest_raceprobe.system.clock import now
from pytest_raceprobe.system.unpatched import thread, time

_POLL_SECONDS = 0.0002
# Those further back in the queue look up less often, and are called when their turn comes.
_SECONDS_PER_PLACE, _LONGEST_POLL = 0.001, 0.05
_STALE_SECONDS = 0.02
_LONGEST_HAND_OVER = 1.0  # seconds. Beside an actor that spins, it would last as long as it may
# In the queue, those that only await their turn go first, and then those that give way. Orders lose
# their point by ending early.
_AWAITS_TURN, _GIVES_WAY, _AWAITS_ORDER, _AWAITS_TIME = 0.0, 1e8, 2e8, 3e8
SEVERAL = 1  # in a gate: more than one thread has passed it


class Waiting:
    """The held threads of one process. They queue in shared memory, with those of the others."""

    def __init__(self, probe: Participant, clock: TrialClock, schedule: Schedule) -> None:
        self._probe, self._shared, self._clock = probe, probe.shared, clock
        self._budget, self._patience = schedule.budget or 0.0, schedule.patience
        self._schedule, self._real_budget = schedule, schedule.real_budget or inf
        self._native_waits = NativeWaits(probe)
        self._bells: dict[float, Callable[[], None]] = {}

    def seconds_left(self) -> float:
        return max(0.0, self._budget - self._shared.spent())

    def sit_out(self, pause: Pause, rule: int | None, tid: int = 0) -> Ending:
        """Block for as long as a pause lasts. `tid` is the held thread, if it isn't this one."""
        seconds = None if pause.ms is None else pause.ms / 1000
        if pause.until is None:
            return self.sleep(seconds or 0.0)
        if not pause.is_order:
            return self._wait(_GIVES_WAY, None, seconds, tid=tid)
        return self._wait(
            _AWAITS_ORDER if seconds is None else _AWAITS_TIME, rule, seconds, tid=tid
        )

    def hand_over(self) -> Ending:
        """Give way to those whom this thread has just let go."""
        return self._wait(_GIVES_WAY, None, _LONGEST_HAND_OVER, is_brief=True)

    def sleep(self, seconds: float) -> Ending:
        shared, began = self._shared, self._clock.read()
        allowed = min(seconds, shared.prepaid(began) + self.seconds_left())
        shared.spend(began, began + allowed)
        self._clock.wait(partial(self._doze, now()), allowed, allowed, self._real_budget)
        if (ended := self._clock.read()) >= began + allowed:
            return "time" if allowed == seconds else "budget"
        if not self._probe.is_current():
            return "over"
        shared.cut_short(ended)
        return "budget"

    def _doze(self, since: float, seconds: float) -> bool:
        """Sleep, but not past the end of the trial. Returns whether that has come."""
        deadline = now() + seconds
        while (left := deadline - now()) > 0 and self._probe.is_current():
            time.sleep(min(left, _LONGEST_POLL, max(FIRST_LOOK, now() - since)))
            self._native_waits.look(since)
        return not self._probe.is_current()

    def is_ready(self, tid: int) -> bool | None:
        """Whether a thread of this process is running or wants the GIL. None if it has ended."""
        state = kernel.thread(tid, tid)
        if state is None:
            return None
        return state.is_running or self._shared.is_gil(self._probe.pid, state.futex)

    def has_passed(self, gate: int) -> bool:
        """Whether this thread's passing of a gate would change nothing."""
        return self._shared.gates[gate] in (SEVERAL, thread.get_native_id())

    def pass_gate(self, gate: int, key: int) -> bool:
        """Pass a gate, and return whether this is the first to, or lets somebody go."""
        shared = self._shared
        before = shared.gates[gate]
        shared.gates[gate] = key if before in (0, key) else SEVERAL
        is_awaited = any(awaited == gate for _, _, awaited in shared.waiters())
        if is_awaited:
            self._ring(list(self._bells))
        return is_awaited or not before

    def _ring(self, turns: list[float]) -> None:
        for turn in turns:
            try:
                self._bells[turn]()
            except (KeyError, RuntimeError):
                continue  # it has left, or has been called already

    def wait_for_turn(self, is_free: Callable[[], bool], seconds: float) -> bool:
        """Block until this thread may run, and return False if time ran out first.

        The pause budget isn't charged, since only one thread could have run anyway.
        """
        deadline = now() + seconds

        def look(is_first: bool, turn: float) -> Ending | None:
            return "idle" if is_first and is_free() else "time" if now() > deadline else None

        return self._queue(thread.get_native_id(), _AWAITS_TURN, None, look) != "time"

    def _wait(
        self,
        precedence: float,
        gate: int | None = None,
        seconds: float | None = None,
        *,
        is_brief: bool = False,
        tid: int = 0,
    ) -> Ending:
        shared, tid = self._shared, tid or thread.get_native_id()
        clock, checked, real_began = self._clock, now(), now()
        began = last = clock.read()
        patience = min(self._patience or BRIEF, BRIEF) if is_brief else self._patience
        if precedence == _AWAITS_TIME:
            patience = seconds
        watch = Watch(self._probe, clock, patience, self._schedule, gate)

        def look(is_first: bool, turn: float) -> Ending | None:
            nonlocal last, checked
            if gate is not None and shared.is_open(gate, tid):
                return "passed"
            last, since = clock.read(), last
            shared.spend(since, last)
            if seconds is not None and last >= began + seconds:
                return "time"
            if shared.spent() >= self._budget + watch.outwaited:
                return "budget"
            if is_first and now() > checked + _STALE_SECONDS:
                checked = now()
                self._drop_the_dead()
            if not (is_first and shared.first_turn() == turn):
                watch.calm = 0
                return None
            self._native_waits.look(real_began)
            if precedence != _AWAITS_TIME:
                return ("unseen" if watch.is_blind else "idle") if watch.is_idle() else None
            if not clock.is_real and watch.is_idle():
                watch.skip_to(began + (seconds or 0.0))
            return None

        return self._queue(tid, precedence, gate, look, watch)

    def _queue(
        self,
        tid: int,
        precedence: float,
        gate: int | None,
        look: Callable[[bool, float], Ending | None],
        watch: Watch | None = None,
    ) -> Ending:
        """Wait in line until `look` gives an ending. It's told if this thread is first here."""
        bell, began = thread.allocate_lock(), now()
        turn = precedence + began
        bell.acquire()
        self._bells[turn] = bell.release
        slot = self._shared.queue_up(tid, turn, gate)
        try:
            while self._probe.is_current():
                if not self._shared.is_queued(slot, turn):  # two took one slot at once
                    slot = self._shared.queue_up(tid, turn, gate)
                ahead = sum(other < turn for other in list(self._bells))
                if (ending := look(not ahead, turn)) is not None:
                    return ending
                waited = now() - max(began, watch.skipped_at if watch else 0.0)
                poll = _POLL_SECONDS + max(ahead**2 * _SECONDS_PER_PLACE, waited / 50)
                bell.acquire(True, min(poll, _LONGEST_POLL))
            return "over"
        finally:
            self._shared.leave_queue(turn)
            self._bells.pop(turn, None)
            self._ring(sorted(self._bells)[:1])

    def _drop_the_dead(self) -> None:
        """A process that is killed while it's held would keep its place for good."""
        for turn, tid, _ in self._shared.waiters() if kernel.IS_AVAILABLE else ():
            if turn not in self._bells and not kernel.thread(tid, tid, timed=False):
                self._shared.leave_queue(turn)
