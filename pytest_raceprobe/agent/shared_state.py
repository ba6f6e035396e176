"""The shared memory through which the supervisor steers every process of a trial."""

from __future__ import annotations

import marshal
import mmap
import os
from os import close, ftruncate
from os import open as open_fd
from time import CLOCK_MONOTONIC, clock_gettime

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Indexes into SharedState.counters.
EPOCH, SPAWNED, DUMP_REQUESTS, ORDERS_SIZE = range(4)
# Indexes into SharedState.times.
CREDIT, STOPPED_UNTIL, ALARM = range(3)

MAX_GATES = 64
_SLOTS = 127
_TIMES_AT = 64
_SPENT_AT = 128
_GATES_AT = _SPENT_AT + 8 * _SLOTS
_PIDS_AT = _GATES_AT + 8 * MAX_GATES
_ORDERS_AT = _PIDS_AT + 8 * _SLOTS
_SIZE = 1 << 20
_BLANK = bytes(_ORDERS_AT - _SPENT_AT)


def now() -> float:
    """A clock that all processes share, and that freezegun and mocks leave alone."""
    return clock_gettime(CLOCK_MONOTONIC)


def map_file(path: str, size: int, *, create: bool) -> mmap.mmap:
    fd = open_fd(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o600)
    try:
        if create:
            ftruncate(fd, size)
        memory = mmap.mmap(fd, size)
    finally:
        close(fd)
    # Reading ahead would fill the page cache with the sparse file's zeros.
    memory.madvise(mmap.MADV_RANDOM)
    return memory


class SharedState:
    def __init__(self, root: str, *, create: bool = False) -> None:
        self.root = root
        self._memory = map_file(f"{root}/shared", _SIZE, create=create)
        view = memoryview(self._memory)
        self.counters = view[:_TIMES_AT].cast("q")
        self.times = view[_TIMES_AT:_SPENT_AT].cast("d")
        self._spent = view[_SPENT_AT:_GATES_AT].cast("d")
        self.gates = view[_GATES_AT:_PIDS_AT].cast("q")
        self._pids = view[_PIDS_AT:_ORDERS_AT].cast("q")

    def open_trial(self, epoch: int, orders: dict[str, Any]) -> None:
        data = marshal.dumps(orders, 4)
        self._memory[_SPENT_AT : _ORDERS_AT + len(data)] = _BLANK + data
        self.counters[ORDERS_SIZE] = len(data)
        self.counters[SPAWNED] = self.counters[DUMP_REQUESTS] = 0
        self.times[CREDIT] = self.times[STOPPED_UNTIL] = 0.0
        self.counters[EPOCH] = epoch

    def close_trial(self) -> None:
        """Whatever outlives the trial sees that its epoch is over, and stops pausing."""
        self.counters[EPOCH] = 0
        self.times[ALARM] = 0.0

    def orders(self) -> dict[str, Any]:
        end = _ORDERS_AT + self.counters[ORDERS_SIZE]
        orders: dict[str, Any] = marshal.loads(self._memory[_ORDERS_AT:end])
        return orders

    def enrol(self, pid: int) -> None:
        self._pids[pid % _SLOTS] = pid

    def pids(self) -> list[int]:
        """Of the trial's processes, alive or not. In a crowd, a few may be missing."""
        return list(filter(None, self._pids))

    def spent(self) -> float:
        return sum(self._spent)

    def reserve(self, spender: int, seconds: float, budget: float) -> float:
        """Take up to `seconds` from the trial's budget.

        No lock, since a holder may be killed: each spender writes its own slot before it reads
        the others, so two at once can both get less, but not both get too much.
        """
        self._spent[spender % _SLOTS] += seconds
        excess = min(seconds, max(0.0, self.spent() - budget))
        self.refund(spender, excess)
        return seconds - excess

    def refund(self, spender: int, seconds: float) -> None:
        self._spent[spender % _SLOTS] -= seconds
