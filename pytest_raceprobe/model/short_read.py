"""The condition `short_read`: a stream socket or a pipe gives fewer bytes than it could."""

from typing import Any, NamedTuple

EVERY_READ = 0


class ShortRead(NamedTuple):
    """Which reads are cut short, and where."""

    read: int  # of each actor's reads that could be, from 1; or EVERY_READ
    percent: int  # of the bytes that it could give. It gives at least one, and never all

    def size(self, ready: int) -> int:
        return max(1, min(ready - 1, ready * self.percent // 100))

    def plain(self) -> dict[str, int]:
        return self._asdict()

    @classmethod
    def from_plain(cls, value: Any) -> "ShortRead":
        """Raises TypeError for a value that is none."""
        return cls(**value)
