"""The shared memory through which the supervisor steers every process of a trial."""

from __future__ import annotations

import marshal
import mmap

from pytest_raceprobe.system import kernel
from pytest_raceprobe.system.unpatched import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Indexes into SharedState.counters.
EPOCH, SPAWNED, DUMP_REQUESTS, PLAN_SIZE, _SUPERVISOR, KEEPS_REAL_TIME, WALL_READINGS = range(7)
WAITS_FOR_RANKS = 7  # so the supervisor's main thread only polls
# Indexes into SharedState.times.
CREDIT, STOPPED_UNTIL, _SPENT, _SPENT_UNTIL = range(4)
# The trial clock's: see `timing.clock`.
SKIPPED, SKIPPED_IN_PAUSES, STOOD, STANDS_SINCE, STOOD_UNTIL, LATEST = range(4, 10)
WALL_SHIFT, WALL_TURN = range(10, 12)

# Tables of processes and threads are indexed by id, modulo their size. Ids are sequential, so they
# seldom collide, and no lock is needed: its holder might be killed.
_SLOTS, _ACTOR_SLOTS = 127, 2039
_TABLE = 8 * _SLOTS
_TIMES_AT = 64
_TABLES_AT = 192
_ACTORS_AT = _TABLES_AT + 11 * _TABLE
_PLAN_AT = _ACTORS_AT + 8 * _ACTOR_SLOTS
_RUNTIME_BYTES = 1 << 17
_SIZE = 1 << 20
_BLANK = bytes(_PLAN_AT - _TIMES_AT)


def map_file(path: str, size: int, *, create: bool) -> mmap.mmap:
    fd = os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o600)
    try:
        if create:
            os.ftruncate(fd, size)
        memory = mmap.mmap(fd, size)
    finally:
        os.close(fd)
    # Reading ahead would fill the page cache with the sparse file's zeros.
    memory.madvise(mmap.MADV_RANDOM)
    return memory


class SharedState:
    """One trial's schedule, clocks, processes and held threads."""

    def __init__(self, root: str, *, create: bool = False) -> None:
        self.root = root
        self._memory = map_file(f"{root}/shared", _SIZE, create=create)
        view = memoryview(self._memory)
        self.counters = view[:_TIMES_AT].cast("q")
        self.times = view[_TIMES_AT:_TABLES_AT].cast("d")
        tables = [view[at : at + _TABLE] for at in range(_TABLES_AT, _ACTORS_AT, _TABLE)]
        self._actors = view[_ACTORS_AT:_PLAN_AT].cast("q")
        self._turns, self._deadlines, self._patiences = (table.cast("d") for table in tables[:3])
        self.gates, self._pids, self._runtimes, self._waiters, self._awaited, self._timed = (
            table.cast("q") for table in tables[3:9]
        )
        self._starters, self._armed = (table.cast("Q") for table in tables[9:])

    def open_trial(self, epoch: int, plan: dict[str, Any]) -> None:
        data = marshal.dumps(plan, 4)
        self._memory[_TIMES_AT : _PLAN_AT + len(data)] = _BLANK + data
        self.counters[PLAN_SIZE] = len(data)
        self.counters[SPAWNED] = self.counters[DUMP_REQUESTS] = 0
        self.counters[_SUPERVISOR] = os.getpid()
        self.counters[KEEPS_REAL_TIME] = self.counters[WALL_READINGS] = 0
        self.counters[WAITS_FOR_RANKS] = 0
        self.counters[EPOCH] = epoch

    def prolong_trial(self, plan: dict[str, Any]) -> None:
        """Start its time limit anew, under another plan. Its processes stay in it."""
        data = marshal.dumps(plan, 4)
        self._memory[_PLAN_AT : _PLAN_AT + len(data)] = data
        self.counters[PLAN_SIZE] = len(data)
        self.times[CREDIT] = self.times[STOPPED_UNTIL] = 0.0

    def close_trial(self) -> None:
        """Whatever outlives the trial sees that its epoch is over, and stops pausing."""
        self.counters[EPOCH] = 0

    def plan(self) -> dict[str, Any]:
        end = _PLAN_AT + self.counters[PLAN_SIZE]
        plan: dict[str, Any] = marshal.loads(self._memory[_PLAN_AT:end])
        return plan

    def enrol(self, pid: int) -> None:
        self._pids[pid % _SLOTS] = pid

    def pids(self) -> list[int]:
        """Of the trial's processes, alive or not. In a crowd, a few may be missing."""
        return list(filter(None, self._pids))

    def supervisor(self) -> int:
        return self.counters[_SUPERVISOR]

    def set_actor(self, tid: int, is_actor: bool = True) -> None:
        self._actors[tid % _ACTOR_SLOTS] = tid if is_actor else 0

    def is_actor(self, tid: int) -> bool:
        return self._actors[tid % _ACTOR_SLOTS] == tid

    def set_starter(self, tid: int, is_starting: bool) -> None:
        """Say whether a thread is starting a Python thread, which is then no native one."""
        self._starters[tid % _SLOTS] = tid if is_starting else 0

    def is_starter(self, tid: int) -> bool:
        return self._starters[tid % _SLOTS] == tid

    def arm(self, pid: int, rule: int) -> None:
        """Say that a process has come to the line from which a rule holds its native threads."""
        self._armed[pid % _SLOTS] |= 1 << rule

    def is_armed(self, pid: int, rule: int) -> bool:
        return bool(self._armed[pid % _SLOTS] >> rule & 1)

    def is_open(self, gate: int, tid: int) -> bool:
        """A gate holds its passer's id, or the negated pid of a process whose exit passes it."""
        passer = self.gates[gate]
        return kernel.has_exited(-passer) if passer < 0 else passer not in (0, tid)

    def set_runtime(self, pid: int, address: int) -> None:
        self._runtimes[pid % _SLOTS] = address

    def is_gil(self, pid: int, futex: int) -> bool:
        """The GIL lies within the interpreter's own state, and no lock of the test's does."""
        runtime = self._runtimes[pid % _SLOTS]
        return bool(runtime) and 0 <= futex - runtime < _RUNTIME_BYTES

    def queue_up(self, tid: int, turn: float, gate: int | None) -> int:
        """Returns its slot. If all are taken, it pushes another waiter out of sight."""
        slots = ((tid + step) % _SLOTS for step in range(_SLOTS))
        slot = next((slot for slot in slots if not self._turns[slot]), tid % _SLOTS)
        self._waiters[slot], self._awaited[slot] = tid, -1 if gate is None else gate
        self._turns[slot] = turn
        return slot

    def is_queued(self, slot: int, turn: float) -> bool:
        return self._turns[slot] == turn

    def leave_queue(self, turn: float) -> None:
        for slot, other in enumerate(self._turns):
            if other == turn:
                self._turns[slot] = 0.0

    def first_turn(self) -> float:
        return min(filter(None, self._turns), default=0.0)

    def waiters(self) -> list[tuple[float, int, int | None]]:
        """Each held thread's turn, its id, and the gate that it waits at."""
        return [
            (turn, self._waiters[slot], None if self._awaited[slot] < 0 else self._awaited[slot])
            for slot, turn in enumerate(self._turns)
            if turn
        ]

    def set_deadline(self, tid: int, deadline: float, patience: float) -> int | None:
        """List a thread's timed wait, and return its slot, or None if all are taken.

        `patience` is for how long a pinned pause should wait for it to end.
        """
        for step in range(_SLOTS):
            if self._timed[slot := (tid + step) % _SLOTS] in (0, tid):
                self._deadlines[slot], self._patiences[slot] = deadline, patience
                self._timed[slot] = tid
                return slot
        return None

    def clear_deadline(self, tid: int, slot: int | None = None) -> None:
        for one in range(_SLOTS) if slot is None else (slot,):
            if self._timed[one] == tid:
                self._timed[one] = 0

    def deadlines(self) -> dict[int, tuple[float, float]]:
        """Return each listed wait's deadline and patience, by its thread's id."""
        return {
            tid: (self._deadlines[slot], self._patiences[slot])
            for slot, tid in enumerate(self._timed.tolist())
            if tid
        }

    def spent(self) -> float:
        """For how long at least one actor has been held, or is going to be."""
        return self.times[_SPENT]

    def prepaid(self, time: float) -> float:
        """For how long after this time a sleep will go on holding some actor."""
        return max(0.0, self.times[_SPENT_UNTIL] - time)

    def cut_short(self, time: float) -> None:
        """Take back what a sleep has prepaid, which has ended early."""
        self.times[_SPENT] -= self.prepaid(time)
        self.times[_SPENT_UNTIL] = min(time, self.times[_SPENT_UNTIL])

    def spend(self, began: float, ended: float) -> None:
        """Pauses that overlap count once."""
        until = self.times[_SPENT_UNTIL]
        if ended > until:
            self.times[_SPENT_UNTIL] = ended
            self.times[_SPENT] += ended - max(began, until)
