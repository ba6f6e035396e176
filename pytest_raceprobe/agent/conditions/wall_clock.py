"""Sets the wall clock so that a second, minute, hour or day turns between two of its readings."""

from __future__ import annotations

from pytest_raceprobe.agent.conditions.condition import Condition
from pytest_raceprobe.agent.session.shared_state import WALL_READINGS, WALL_SHIFT, WALL_TURN
from pytest_raceprobe.system.unpatched import time

_INSTANT = 0.001  # by which a reading is kept from the turn, so that rounding can't cross it
_TICK = 5e-6  # between readings that are held back, so that rounding can't put one before the last


class WallClock(Condition):
    """The clock is set once, to just short of the turn, and then runs as usual.

    It's held back from the turn until the chosen reading, and put past it then. So the turn comes
    at the same place in every run, and the clock is never off its pace by more than the run is.
    """

    kind = "wall_clock"

    def attach(self) -> None:
        if self.value is not None:
            self.probe.wall_shift = self._shift

    def _shift(self, wall: float, is_asked: bool) -> float:
        """Return how far ahead the clock is to be. `is_asked` is whether the reading counts."""
        times, counters = self.probe.shared.times, self.probe.shared.counters
        unit, reading = self.value["unit"], self.value["reading"]
        if not times[WALL_TURN]:
            lead = self.value["lead_ms"] / 1000 if reading else 0.0
            local = wall + lead + time.localtime(wall).tm_gmtoff
            # A control, which has no reading, must be ahead by no less than any run that has.
            times[WALL_SHIFT] = unit - local % unit + (0 if reading else unit)
            times[WALL_TURN] = wall + lead + times[WALL_SHIFT]
        counters[WALL_READINGS] += is_asked
        short_by = times[WALL_TURN] - (wall + times[WALL_SHIFT])
        if (to_come := reading - counters[WALL_READINGS]) > 0:
            times[WALL_SHIFT] += min(0.0, short_by - _INSTANT - to_come * _TICK)
        else:
            times[WALL_SHIFT] += max(0.0, short_by + _INSTANT)
        if is_asked and counters[WALL_READINGS] in (reading - 1, reading) and reading:
            is_after = counters[WALL_READINGS] == reading
            self.record(self.kind if is_after else "before the turn", str(unit))
        return times[WALL_SHIFT]
