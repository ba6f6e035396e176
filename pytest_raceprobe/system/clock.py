"""The real clock, which all processes share."""

from __future__ import annotations

from pytest_raceprobe.system.unpatched import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

# The clock behind time.monotonic, since event loops' deadlines are compared with ours. Only macOS
# has the first. time-machine replaces time.monotonic itself, in every copy of the module.
_CLOCK: int = getattr(time, "CLOCK_UPTIME_RAW", time.CLOCK_MONOTONIC)
_skipped: Sequence[float] = (0.0,)


def now() -> float:
    """Read the clock. freezegun and mocks leave this alone."""
    return time.clock_gettime(_CLOCK)


def trace_time() -> float:
    """Read the clock of a trial's records: the real one, plus the time that the trial skipped."""
    return time.clock_gettime(_CLOCK) + _skipped[0]


def follow(skipped: Sequence[float]) -> None:
    """Say where the skipped time is kept, as the only item of a view of shared memory."""
    global _skipped
    _skipped = skipped
