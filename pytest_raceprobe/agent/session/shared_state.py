"""The shared memory through which the supervisor steers every process of a trial."""

from __future__ import annotations

import marshal
import mmap

from pytest_raceprobe.system.clock import now
from pytest_raceprobe.system.unpatched import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Indexes into SharedState.counters.
EPOCH, SPAWNED, DUMP_REQUESTS, PLAN_SIZE, _SUPERVISOR = range(5)
# Indexes into SharedState.times.
CREDIT, STOPPED_UNTIL, _SPENT, _SPENT_UNTIL = range(4)

# Tables of processes and threads are indexed by id, modulo their size. Ids are sequential, so they
# seldom collide, and no lock is needed: its holder might be killed.
_SLOTS, _ACTOR_SLOTS = 127, 2039
_TABLE = 8 * _SLOTS
_TIMES_AT = 64
_TABLES_AT = 128
_ACTORS_AT = _TABLES_AT + 6 * _TABLE
_PLAN_AT = _ACTORS_AT + 8 * _ACTOR_SLOTS
_RUNTIME_BYTES = 1 << 17
_SIZE = 1 << 20
_BLANK = bytes(_PLAN_AT - _TABLES_AT)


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
        self._turns = tables.pop().cast("d")
        self.gates, self._pids, self._runtimes, self._waiters, self._awaited = (
            table.cast("q") for table in tables
        )

    def open_trial(self, epoch: int, plan: dict[str, Any]) -> None:
        data = marshal.dumps(plan, 4)
        self._memory[_TABLES_AT : _PLAN_AT + len(data)] = _BLANK + data
        self.counters[PLAN_SIZE] = len(data)
        self.counters[SPAWNED] = self.counters[DUMP_REQUESTS] = 0
        self.counters[_SUPERVISOR] = os.getpid()
        for index in (CREDIT, STOPPED_UNTIL, _SPENT, _SPENT_UNTIL):
            self.times[index] = 0.0
        self.counters[EPOCH] = epoch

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

    def spent(self) -> float:
        """For how long at least one actor has been held, or is going to be."""
        return self.times[_SPENT]

    def affordable(self, seconds: float, budget: float) -> float:
        is_paid = max(0.0, self.times[_SPENT_UNTIL] - now())
        return min(seconds, is_paid + max(0.0, budget - self.spent()))

    def spend(self, began: float, ended: float) -> None:
        """Pauses that overlap count once."""
        until = self.times[_SPENT_UNTIL]
        if ended > until:
            self.times[_SPENT_UNTIL] = ended
            self.times[_SPENT] += ended - max(began, until)
