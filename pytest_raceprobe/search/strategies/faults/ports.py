"""The fault `ports`: takes a port that the test has picked and let go."""

from random import Random

from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.search.knowledge import Knowledge, Lesson
from pytest_raceprobe.search.strategy import Strategy

# Another path through the test may pick other ports, so it starts again after this many trials.
_REST = 25


class Ports(Strategy):
    """The first such port, then the second, until a trial has no more."""

    name, share = "ports", 20.0

    def __init__(self, knowledge: Knowledge) -> None:
        super().__init__(knowledge)
        self._next, self._rest = 1, 0

    def propose(self, rng: Random) -> Schedule | None:
        if self._rest:
            return None
        return Schedule(records="nothing", conditions={"port_taken": self._next})

    def observe(self, lesson: Lesson) -> None:
        attempt = lesson.attempt
        if "port_taken" not in attempt.schedule.conditions:
            self._rest = max(0, self._rest - 1)
        elif any(fault.kind == "port_taken" for fault in attempt.trace.faults):
            self._next += 1
        else:
            self._next, self._rest = 1, _REST
