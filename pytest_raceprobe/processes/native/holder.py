"""Applies one trial's schedule to its native threads, and keeps their log.

A held thread can't wait for itself, so a thread of the janitor's stands in for it. That one queues
with the held threads of Python, and the pause ends by the same rules as theirs.
"""

import signal
import threading
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from pytest_raceprobe.agent.pausing import native
from pytest_raceprobe.agent.pausing.waiting import Waiting
from pytest_raceprobe.agent.session.actors import matches
from pytest_raceprobe.agent.session.log import FileLog
from pytest_raceprobe.agent.session.participant import Participant
from pytest_raceprobe.agent.session.shared_state import SKIPPED, SharedState
from pytest_raceprobe.agent.timing.clock import TrialClock
from pytest_raceprobe.model import sites
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.records import NativeStepped, WaitBegan, WaitEnded
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.system.clock import follow, now, trace_time
from pytest_raceprobe.system.unpatched import os

# Of each actor. Past this only its start and its end are logged.
_MOST_EVENTS = 5_000
_AFTER_ALL_PAUSES = 1e10  # as a place in the queue
_LONGEST_PARKING = 0.05  # what it spins for may be on its way all the same


class NativeThread(NamedTuple):
    """A thread, under the name that it has for now. Those of one name are one actor."""

    tid: int
    pid: int
    actor: str
    strand: int


class Holder(Participant):
    """The janitor's part in a trial. It's none of the trial's processes, and has no actors."""

    def __init__(self, shared: SharedState, plan: dict[str, Any]) -> None:
        super().__init__(shared, supervises=True)
        follow(shared.times[SKIPPED : SKIPPED + 1])
        self.plan, self.pid = plan, shared.supervisor()
        # A file's name stands for a process that is to be ended, and 0 for none.
        self.log = FileLog(f"{shared.root}/{self.epoch}-0-native.log")
        self._schedule = Schedule.from_plain(plan["schedule"])
        clock = TrialClock(self, is_real=self._schedule.real_time)
        self._waiting = Waiting(self, clock, self._schedule)
        self._released: deque[int] = deque()
        self._parked: dict[int, tuple[float, set[float]]] = {}  # its turn, and those of the held
        self._events: Counter[str] = Counter()
        self._visits: Counter[tuple[int, str]] = Counter()  # by rule and actor

    def give_up(self, reason: str) -> None:
        self.log.write(native.unprobed(reason))

    def note(self, thread: NativeThread, moment: str, *, is_new_work: bool) -> None:
        self._events[thread.actor] += 1
        if self._events[thread.actor] <= _MOST_EVENTS or moment in ("start", "end"):
            step = (thread.actor, thread.strand, moment, is_new_work)
            self.log.write(NativeStepped(trace_time(), *step))

    def holds(self, thread: NativeThread, moment: str) -> bool:
        """Begin a pause if one is due. The thread is among the `released` once that has ended."""
        pauses = () if self._schedule.disarmed else self._schedule.pauses
        due = [
            rule for rule, pause in enumerate(pauses) if self._is_due(rule, pause, thread, moment)
        ]
        for rule in due[:1]:
            pause, began = pauses[rule], trace_time()
            line = sites.split_native(pause.at)[1]
            place = (sites.native(moment, line), pause.visit or 1)
            self.log.write(
                WaitBegan(began, thread.actor, thread.strand, *place, rule, pause.kind, ())
            )
            arguments = (pause, rule, thread.tid, began)
            threading.Thread(target=self._stand_in, args=arguments, daemon=True).start()
        return bool(due)

    def _is_due(self, rule: int, pause: Pause, thread: NativeThread, moment: str) -> bool:
        wanted, line = sites.split_native(pause.at)
        if wanted not in (moment, sites.ANY_MOMENT) or not matches(pause.actor, thread.actor):
            return False
        if line and not self.shared.is_armed(thread.pid, rule):
            return False
        self._visits[rule, thread.actor] += 1
        visit = self._visits[rule, thread.actor]
        if pause.visit and not line:
            return visit == pause.visit
        is_over = pause.is_order and self.shared.is_open(rule, thread.tid)
        return visit == 1 or (self._waiting.seconds_left() > 0 and not is_over)

    def _stand_in(self, pause: Pause, rule: int, tid: int, began: float) -> None:
        try:
            ending = self._waiting.sit_out(pause, rule, tid)
            self.log.write(WaitEnded(began, trace_time() - began, ending))
        finally:
            self._released.append(tid)
            os.kill(os.getpid(), signal.SIGCHLD)  # which the tracer waits for

    def parks(self, tid: int) -> bool:
        """Hold a thread that spins while others are held, until any of those pauses ends.

        It may spin for a lock that a held thread has, as gloo's loop does. It would then seem able
        to go on, and that pause would last as long as it may.
        """
        if held := self._held():
            self._parked[tid] = (turn := _AFTER_ALL_PAUSES + now()), held
            self.shared.queue_up(tid, turn, None)
        return bool(held)

    def _held(self) -> set[float]:
        return {turn for turn, _, _ in self.shared.waiters() if turn < _AFTER_ALL_PAUSES}

    def released(self) -> Iterator[int]:
        for tid, (turn, held) in list(self._parked.items()):
            if not held <= self._held() or now() > turn - _AFTER_ALL_PAUSES + _LONGEST_PARKING:
                del self._parked[tid]
                self.shared.leave_queue(turn)
                yield tid
        while self._released:
            yield self._released.popleft()
