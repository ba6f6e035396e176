"""The condition `wall_clock`: a second, minute, hour or day turns during the test."""

from typing import Any, NamedTuple

UNITS = {1: "second", 60: "minute", 3600: "hour", 86_400: "day"}  # by their seconds


class WallClock(NamedTuple):
    """When the wall clock turns."""

    unit: int
    reading: int  # the first of the test's readings after the turn. With 0, all come after it
    lead_ms: int  # about how long after the first reading that one comes

    def plain(self) -> dict[str, int]:
        return self._asdict()

    @classmethod
    def from_plain(cls, value: Any) -> "WallClock":
        """Raises ValueError or TypeError for a value that is none."""
        turn = cls(**value)
        if turn.unit not in UNITS:
            raise ValueError("no such unit")
        return turn
