"""What one process saw in one trial, kept where the supervisor finds it even after a SIGKILL.

Shared memory and not a descriptor: a child that closes all its descriptors and opens others would
have our records land in its own files.
"""

from __future__ import annotations

from marshal import dumps, loads

from pytest_raceprobe.agent.shared_state import map_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Record = tuple[Any, ...]

_SIZE = 16 << 20  # sparse, so only what's written takes room


class MemoryLog:
    """For the process that supervises the trial itself."""

    def __init__(self) -> None:
        self.records: list[Record] = []

    def write(self, record: Record) -> None:
        self.records.append(record)


class FileLog:
    def __init__(self, path: str) -> None:
        self._memory = map_file(path, _SIZE, create=True)

    def write(self, record: Record) -> None:
        data = dumps(record, 4)
        try:
            # One call, so that threads can't interleave.
            self._memory.write(len(data).to_bytes(4, "little") + data)
        except ValueError:
            return  # full


def read_log(path: str) -> list[Record]:
    records: list[Record] = []
    try:
        with map_file(path, _SIZE, create=False) as memory:
            while size := int.from_bytes(memory.read(4), "little"):
                records.append(loads(memory.read(size)))
    except (OSError, EOFError, ValueError, TypeError):
        pass  # the writer was killed in the middle of a record, or before its first
    return records
