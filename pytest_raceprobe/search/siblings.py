"""What the parameters of one test function learn from each other."""

from collections import deque
from collections.abc import Hashable

from pytest_raceprobe.model.attempt import Attempt
from pytest_raceprobe.model.schedule import Schedule

_MOST_FAILURES = 3
_MOST_SURVEYS = 4  # each may hold tens of thousands of events


class Siblings:
    """The surveys and the failing schedules of the parameters that have run so far."""

    def __init__(self) -> None:
        self._surveys: dict[Hashable, Attempt] = {}
        self._failures: dict[str, Schedule] = {}  # by the finding's id

    def learn(self, attempt: Attempt, actors: Hashable) -> None:
        """`actors` are those of this parameter's first trial."""
        schedule = attempt.schedule
        is_survey = schedule.records == "all" and not schedule.pauses and bool(attempt.trace.events)
        if attempt.failure is not None:
            # A fault is for the parameter that asked for it.
            if schedule.pauses and not schedule.conditions and not attempt.is_timing:
                self._failures.setdefault(attempt.failure, schedule)
        elif is_survey and len(self._surveys) < _MOST_SURVEYS:
            self._surveys.setdefault(actors, attempt)

    def survey_of(self, actors: Hashable) -> Attempt | None:
        """A parameter with other threads or processes takes other paths, so it gets none."""
        return self._surveys.get(actors)

    def failing_schedules(self) -> deque[Schedule]:
        return deque(self._failures.values(), maxlen=_MOST_FAILURES)
