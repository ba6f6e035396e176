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

import ctypes
from collections.abc import Callable

from pytest_raceprobe.agent.session.participant import Participant
from pytest_raceprobe.model.trace import Ending
from pytest_raceprobe.system import kernel
from pytest_raceprobe.system.clock import now
from pytest_raceprobe.system.unpatched import os, thread, time

_POLL_SECONDS = 0.0002
# Those further back in the queue look up less often, and are called when their turn comes.
_SECONDS_PER_PLACE, _LONGEST_POLL = 0.001, 0.05
# One look at the threads isn't atomic: one may wake another that has been looked at, and block.
_CALM_LOOKS = 2
_CALM_SECONDS_WITHOUT_PROC = 0.02
_STALE_SECONDS = 0.02
# A pinned pause waits this long for timeouts and for actors that poll, and for a longer sleep too.
_PINNED_PATIENCE, _LONG_SLEEP, _LONGEST_SLEEP = 0.25, 0.1, 2.0
_BRIEF = 0.025  # the patience of one who only hands over to a held actor
# In the queue, those that only await their turn go first, and then those that give way. Orders lose
# their point by ending early.
_AWAITS_TURN, GIVES_WAY, AWAITS_ORDER, AWAITS_TIME = 0.0, 1e8, 2e8, 3e8
_RUNTIME = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))
SEVERAL = 1  # in a gate: more than one thread has passed it


class Waiting:
    """The held threads of one process. They queue in shared memory, with those of the others."""

    def __init__(self, probe: Participant, budget: float, patience: float | None) -> None:
        self._probe, self._shared = probe, probe.shared
        self._budget, self._patience = budget, patience
        self._shared.set_runtime(os.getpid(), _RUNTIME)
        self._bells: dict[float, Callable[[], None]] = {}

    def seconds_left(self) -> float:
        return max(0.0, self._budget - self._shared.spent())

    def sleep(self, seconds: float) -> Ending:
        allowed, began = self._shared.affordable(seconds, self._budget), now()
        self._shared.spend(began, began + allowed)
        time.sleep(allowed)
        return "time" if allowed == seconds else "budget"

    def is_ready(self, tid: int) -> bool | None:
        """Whether a thread of this process is running or wants the GIL. None if it has ended."""
        state = kernel.thread(tid, tid)
        if state is None:
            return None
        return state.is_running or self._shared.is_gil(self._probe.pid, state.futex)

    def is_open(self, gate: int, key: int) -> bool:
        return self._shared.gates[gate] not in (0, key)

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

        return self._queue(_AWAITS_TURN, None, look) != "time"

    def wait(
        self,
        precedence: float,
        gate: int | None = None,
        seconds: float | None = None,
        *,
        is_brief: bool = False,
    ) -> Ending:
        shared, tid = self._shared, thread.get_native_id()
        began = last = checked = now()
        patience = min(self._patience or _BRIEF, _BRIEF) if is_brief else self._patience
        watch, calm = Watch(self._probe, began, patience), 0

        def look(is_first: bool, turn: float) -> Ending | None:
            nonlocal last, checked, calm
            if gate is not None and self.is_open(gate, tid):
                return "passed"
            last, since = now(), last
            shared.spend(since, last)
            if seconds is not None and last >= began + seconds:
                return "time"
            if not self.seconds_left():
                return "budget"
            if is_first and last > checked + _STALE_SECONDS:
                checked = last
                self._drop_the_dead()
            if is_first and precedence != AWAITS_TIME and shared.first_turn() == turn:
                calm = 0 if watch.others_can_go_on() else calm + 1
                return "idle" if calm >= _CALM_LOOKS else None
            calm = 0
            return None

        return self._queue(precedence, gate, look)

    def _queue(
        self, precedence: float, gate: int | None, look: Callable[[bool, float], Ending | None]
    ) -> Ending:
        """Wait in line until `look` gives an ending. It's told if this thread is first here."""
        tid, bell, began = thread.get_native_id(), thread.allocate_lock(), now()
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
                poll = _POLL_SECONDS + max(ahead**2 * _SECONDS_PER_PLACE, (now() - began) / 50)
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


class Watch:
    """Tells, for one held thread, whether anybody else in the trial can still go on."""

    def __init__(self, probe: Participant, began: float, patience: float | None) -> None:
        self._shared, self._began = probe.shared, began
        self._horizon = began + (_PINNED_PATIENCE if patience is None else patience)
        self._longest_sleep = began + (_LONGEST_SLEEP if patience is None else 0.0)
        # An actor may be joining a native thread that polls, as gloo's do. One round shows that.
        self._native_patience = min(_BRIEF, patience or _BRIEF)
        self._native_horizon = began + self._native_patience
        self._pids = [probe.pid]

    def others_can_go_on(self) -> bool:
        shared, own = self._shared, thread.get_native_id()
        waiters = shared.waiters()
        for _, tid, gate in waiters:
            if gate is not None and shared.gates[gate] not in (0, tid):
                return True  # it's about to notice
        held = {own, *(tid for _, tid, _ in waiters)}
        if not kernel.IS_AVAILABLE:
            return now() < self._began + _CALM_SECONDS_WITHOUT_PROC
        pids = list(dict.fromkeys([*self._pids, *shared.pids()]))
        for pid in pids:
            for tid in kernel.thread_ids(pid):
                if tid not in held and self._can_go_on(pid, tid):
                    self._pids[0] = pid  # most likely to be busy next time too
                    return True
            if pid != shared.supervisor():
                pids += [child for child in kernel.children(pid, pid) if child not in pids]
        return False

    def _can_go_on(self, pid: int, tid: int) -> bool:
        is_actor = self._shared.is_actor(tid) or (tid == pid != self._shared.supervisor())
        is_timed = is_actor or (now() < self._native_horizon and tid != pid)
        state = kernel.thread(pid, tid, timed=is_timed)
        if state is None:
            return False
        is_ready = state.is_running or self._shared.is_gil(pid, state.futex)
        if not is_actor:
            return is_ready or state.wakes_at <= self._native_horizon
        if is_ready:
            self._native_horizon = now() + self._native_patience
        if state.is_sleep and now() + _LONG_SLEEP < state.wakes_at < self._longest_sleep:
            self._horizon = max(self._horizon, state.wakes_at)
        return is_ready or state.wakes_at <= self._horizon + _POLL_SECONDS
