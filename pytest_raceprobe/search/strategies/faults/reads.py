"""The fault `reads`: a stream socket or a pipe gives fewer bytes than it could."""

from random import Random

from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.short_read import EVERY_READ, ShortRead
from pytest_raceprobe.search.knowledge import Knowledge, Lesson
from pytest_raceprobe.search.strategy import Strategy

# A cut in the middle, one in a header or at every character, and one in a closing delimiter.
_PERCENTS = (50, 0, 100)
_EACH_READ, _GROWTH = 16, 1.5  # past so many reads, ever more are left out
# Another path through the test may have other reads, so it starts again after this many trials.
_REST = 40


class Reads(Strategy):
    """Every read at once, in each way. Then one at a time, since the first may hide the others."""

    name, share = "reads", 15.0

    def __init__(self, knowledge: Knowledge) -> None:
        super().__init__(knowledge)
        self._read, self._way, self._rest = EVERY_READ, 0, 0

    def propose(self, rng: Random) -> Schedule | None:
        if self._rest:
            return None
        percent = _PERCENTS[self._way % len(_PERCENTS)]
        cut = ShortRead(self._read, percent)
        return Schedule(records="nothing", conditions={"short_read": cut.plain()})

    def observe(self, lesson: Lesson) -> None:
        attempt = lesson.attempt
        if "short_read" not in attempt.schedule.conditions:
            self._rest = max(0, self._rest - 1)
        elif not any(fault.kind == "short_read" for fault in attempt.trace.faults):
            self._read, self._way, self._rest = 1, self._way + 1, _REST
        elif self._read == EVERY_READ:
            self._way += 1
            self._read = 1 if self._way == len(_PERCENTS) else EVERY_READ
        else:
            self._read = self._read + 1 if self._read < _EACH_READ else round(self._read * _GROWTH)
