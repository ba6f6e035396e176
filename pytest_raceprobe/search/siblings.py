"""What the parameters of one test function learn from each other."""

from collections import deque

from pytest_raceprobe.model.attempt import Attempt
from pytest_raceprobe.model.schedule import Schedule

_MOST_FAILURES = 3


class Siblings:
    """The failing schedules of the parameters that have run so far."""

    def __init__(self) -> None:
        self._failures: dict[str, Schedule] = {}  # by the finding's id

    def learn(self, attempt: Attempt) -> None:
        schedule = attempt.schedule
        # A fault is for the parameter that asked for it.
        if attempt.failure and schedule.pauses and not (schedule.conditions or attempt.is_timing):
            self._failures.setdefault(attempt.failure, schedule)

    def failing_schedules(self) -> deque[Schedule]:
        return deque(self._failures.values(), maxlen=_MOST_FAILURES)
