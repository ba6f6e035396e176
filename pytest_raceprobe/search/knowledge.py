"""What the trials of one test have shown so far: its sites, its conflicts and its pace."""

import statistics
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

from pytest_raceprobe.model.attempt import Attempt
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import Recording, Scatter, Schedule
from pytest_raceprobe.model.sites import split
from pytest_raceprobe.model.trace import Event, Point, Trace, Verb
from pytest_raceprobe.search.conflicts import Conflict, find_conflicts
from pytest_raceprobe.search.orders import family

_MOST_REMEMBERED = 40_000
# Long enough for an actor that polls to come round again.
_LEAST_PATIENCE = 0.025
_GAP_MARGIN = 1.5  # the others may take longer than they did in the survey
# A trial's pauses may last this long, and this many of its runtimes, besides their own sleeps.
_LEAST_BUDGET, _BUDGET_RUNTIMES = 0.25, 3
# Libraries are recorded in every directed trial if that costs no more than this.
CHEAP_EVENTS = 2_500
_FEW_EVENTS, _SECONDS_PER_EVENT = 400, 0.0001
# A process stops recording soon after this, so a longer survey may lack some functions.
_WHOLE_SURVEY_EVENTS = 25_000


@dataclass(frozen=True)
class Lesson:
    """One attempt, with what was new in it."""

    attempt: Attempt
    conflicts: list[Conflict]
    new_conflicts: list[Conflict]  # these two lines had never come in this order
    new_sites: set[str]


class Knowledge:
    """Shared by all the strategies of one search."""

    def __init__(self, max_pause: float, leads: Iterable[tuple[str, int]] = ()) -> None:
        self.max_pause = max_pause
        self.leads = frozenset(leads)  # files and lines at which to search first
        self.surveys: deque[Trace] = deque(maxlen=3)
        self.passing_surveys: deque[Trace] = deque(maxlen=3)
        self.is_deep = False  # trials record the packages that are searched last too
        self.has_much_own_code = False  # so that it's recorded as seldom as a library is
        self.is_recording_dear = False  # to record the project's code would double a trial
        self.spinning: set[str] = set()
        self.on_cuda: set[str] = set()
        self.picked_port: Point | None = None  # where the test lets go of a port that it has picked
        self.held: Counter[tuple[str, str, int]] = Counter()  # by family, site and visit
        self.sites: set[str] = set()
        self.pairs: set[frozenset[str]] = set()
        self.both_ways: set[frozenset[str]] = set()
        self._only_one_way: set[frozenset[str]] = set()
        self._orders: set[tuple[str, str, str, str]] = set()
        self._survey_seconds = 0.0
        self._functions: set[tuple[str, str]] = set()  # of the project, with their modules
        self._runtimes: deque[float] = deque(maxlen=15)

    @property
    def runtime(self) -> float:
        """Of a trial that passes with no pause."""
        return statistics.median_low(self._runtimes or [0.0])

    @property
    def ordered(self) -> set[frozenset[str]]:
        return self._only_one_way - self.both_ways

    @property
    def recording(self) -> Recording:
        is_cheap = bool(self.surveys) and len(self.surveys[0].events) <= CHEAP_EVENTS
        return "all" if is_cheap else "own"

    def functions_run(self) -> dict[str, tuple[str, ...]]:
        """The project's functions that the test ran, by module. Empty if some may be missing."""
        is_whole = any(len(one.events) < _WHOLE_SURVEY_EVENTS for one in self.surveys)
        by_module = groupby(sorted(self._functions if is_whole else ()), key=lambda one: one[0])
        return {module: tuple(name for _, name in names) for module, names in by_module}

    def schedule(
        self,
        *pauses: Pause,
        gap: float = 0.0,
        scatter: Scatter | None = None,
        records: Recording = "own",
    ) -> Schedule:
        """With time for the others to get as far as they did `gap` seconds later."""
        patience = round(min(self.max_pause, _GAP_MARGIN * gap) + _LEAST_PATIENCE, 3)
        sleeps = sum(pause.ms or 0 for pause in pauses) / 1000
        # An actor that spins never lets the others look idle, so there has to be an end.
        runtimes = _BUDGET_RUNTIMES * max(self.runtime, self._survey_seconds)
        budget = round(min(self.max_pause, _LEAST_BUDGET + runtimes + 2 * patience + sleeps), 3)
        return Schedule(pauses, scatter, records, patience=patience, budget=budget)

    def learn(self, attempt: Attempt) -> Lesson:
        schedule, trace = attempt.schedule, attempt.trace
        trace.leads = self.leads
        if not schedule.provoked and attempt.failure is None:
            self._runtimes.append(attempt.seconds)
        if schedule.records == "all" and not schedule.pauses and trace.events:
            self.surveys.appendleft(trace)
            self.passing_surveys.extendleft([trace] * (attempt.failure is None))
            own = sum(trace.point(one.site).is_own for one in trace.events if one.site)
            self.has_much_own_code = own > CHEAP_EVENTS // 2
            far = sum(
                point.is_own and point.file not in trace.test_files
                for point in map(trace.point, (one.site for one in trace.events if one.site))
            )
            self.is_recording_dear = far > max(_FEW_EVENTS, self.runtime / _SECONDS_PER_EVENT)
            self._survey_seconds = attempt.seconds - trace.paused_seconds()
            picks = (
                one for one in trace.events if any(use.verb is Verb.LETS_GO for use in one.accesses)
            )
            self.picked_port = next(
                (trace.point((one.via or one).site) for one in picks), self.picked_port
            )
        self.on_cuda |= trace.on_cuda
        self.spinning |= trace.spinning
        new_sites = trace.points.keys() - self.sites
        own_sites = (split(site) for site in new_sites if trace.points[site].is_own)
        self._functions.update(
            (module, function.partition(".<locals>")[0])
            for module, function, _ in own_sites
            if module
        )
        conflicts = find_conflicts(trace)
        new_conflicts = [one for one in conflicts if _direction(one) not in self._orders]
        if len(self.sites) + len(self.held) + len(self._orders) < _MOST_REMEMBERED:
            self.sites |= new_sites
            self.held.update((family(wait.actor), wait.site, wait.visit) for wait in trace.waits)
            self._orders.update(map(_direction, new_conflicts))
            self._count_pairs(new_conflicts)
        return Lesson(attempt, conflicts, new_conflicts, new_sites)

    def _count_pairs(self, conflicts: list[Conflict]) -> None:
        for conflict in conflicts:
            direction = _direction(conflict)
            if not conflict.is_synchronised:
                self.pairs.add(conflict.lines)
            if direction[2:] + direction[:2] in self._orders and conflict.lines in self.pairs:
                self.both_ways.add(conflict.lines)

    def note_flip(self, lines: frozenset[str], has_turned: bool) -> None:
        """Whether the other actor could come first while this one was held."""
        if lines in self.pairs:
            (self.both_ways if has_turned else self._only_one_way).add(lines)


def _direction(conflict: Conflict) -> tuple[str, str, str, str]:
    first, second = conflict.first.event, conflict.second.event
    return first.actor, first.site, second.actor, second.site


def in_company(trace: Trace) -> list[Event]:
    """The statements from when a second strand began until the last was joined, or else all."""
    events = [event for event in trace.events if event.site and event.phase == "start"]
    if not events:
        return []
    others = [event.time for event in trace.events if event.strand != events[0].strand]
    first, last = min(others, default=0.0), max(others, default=0.0)
    joins = (one.time for one in trace.events if any(use.mode == "follow" for use in one.accesses))
    alone = max((time for time in joins if time > last), default=float("inf"))
    return [event for event in events if first <= event.time <= alone] or events
