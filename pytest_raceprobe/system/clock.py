"""The real clock, which all processes share."""

from __future__ import annotations

from pytest_raceprobe.system.unpatched import time

# The clock behind time.monotonic, since event loops' deadlines are compared with ours. Only macOS
# has the first. time-machine replaces time.monotonic itself, in every copy of the module.
_CLOCK: int = getattr(time, "CLOCK_UPTIME_RAW", time.CLOCK_MONOTONIC)


def now() -> float:
    """Read the clock. freezegun and mocks leave this alone."""
    return time.clock_gettime(_CLOCK)
