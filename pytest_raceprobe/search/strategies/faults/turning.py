"""The fault `clock`: a minute or a day turns between two readings of the wall clock."""

from random import Random

from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.wall_clock import WallClock
from pytest_raceprobe.search.knowledge import Knowledge, Lesson
from pytest_raceprobe.search.strategy import Strategy

# A second turns with a minute, and an hour with a day. The minute sets the clock less far ahead.
_UNITS = (60, 86_400)
_EACH_READING, _GROWTH = 24, 1.3  # past so many readings, ever more are left out


class Turning(Strategy):
    """Before the second reading, then before the third, until a trial has no more."""

    name, share = "clock", 12.0

    def __init__(self, knowledge: Knowledge) -> None:
        super().__init__(knowledge)
        self._next = dict.fromkeys(_UNITS, 2)

    def propose(self, rng: Random) -> Schedule | None:
        surveys = self.knowledge.surveys
        times = [one.began for one in surveys[0].timers if one.kind == "date"] if surveys else []
        if len(times) < 2 or not self._next:
            return None
        unit, reading = min(self._next.items(), key=lambda pair: pair[1])
        lead = times[min(reading, len(times)) - 1] - times[0]
        turn = WallClock(unit, reading, round(1000 * lead))
        return Schedule(records="nothing", conditions={"wall_clock": turn.plain()})

    def observe(self, lesson: Lesson) -> None:
        if (value := lesson.attempt.schedule.conditions.get("wall_clock")) is None:
            return
        unit, reading, _ = WallClock.from_plain(value)
        if any(fault.kind == "wall_clock" for fault in lesson.attempt.trace.faults):
            self._next[unit] = reading + 1 if reading < _EACH_READING else round(reading * _GROWTH)
        else:
            self._next.pop(unit, None)
