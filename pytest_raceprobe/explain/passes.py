"""The passes that simplify a failing schedule. Each gives a new failing attempt, or None.

Like Hypothesis's shrinker, it's a list of named passes. `fewest` is delta debugging (Zeller and
Hildebrandt, 2002), and `to_orders` and `narrow` bisect as Hermit's `analyze` does.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from pytest_raceprobe.experiment import shrink
from pytest_raceprobe.explain import lateness
from pytest_raceprobe.explain.experiments import Experiments
from pytest_raceprobe.explain.short_reads import one_short_read
from pytest_raceprobe.explain.windows import Window
from pytest_raceprobe.model.attempt import Attempt
from pytest_raceprobe.model.pause import MOST_PAUSES, Pause
from pytest_raceprobe.model.schedule import Recording, Schedule
from pytest_raceprobe.model.trace import Event, Place, Wait
from pytest_raceprobe.model.wall_clock import UNITS, WallClock
from pytest_raceprobe.search import awaits, orders
from pytest_raceprobe.search.conflicts import find_conflicts
from pytest_raceprobe.search.flips import keeping, promise
from pytest_raceprobe.search.knowledge import CHEAP_EVENTS

_SINGLES = 3
_DEPTHS: tuple[Recording, ...] = ("all", "own")
_LEAST_PATIENCE = 0.025
_LEAST_WORTH = 0.02  # beside the most promising conflict
_MOST_NARROWED = 4
_LONGEST_TIMER = 0.75  # so that a pause past it fits the usual `max_pause`
_SAFELY_LONGER = 1.5  # a replay has to fail on a faster machine too
_MOST_WAITS = 4 * MOST_PAUSES


def trimmed(attempt: Attempt) -> Attempt:
    """Without the pauses that nobody reached."""
    schedule, trace = attempt.schedule, attempt.trace
    numbers = {rule: number for number, rule in enumerate(sorted(trace.reached()))}
    waits = [
        wait if wait.rule is None else wait._replace(rule=numbers[wait.rule])
        for wait in trace.waits
        if wait.rule is None or wait.rule in numbers
    ]
    schedule = replace(schedule, pauses=tuple(schedule.pauses[rule] for rule in numbers))
    return replace(attempt, schedule=schedule, trace=replace(trace, waits=waits))


def _with(attempt: Attempt, rule: int, *pauses: Pause) -> Schedule:
    before = attempt.schedule.pauses
    return replace(_light(attempt), pauses=(*before[:rule], *pauses, *before[rule + 1 :]))


def _light(attempt: Attempt) -> Schedule:
    """Functions that a pause names are recorded anyway, so a costly library can be left out."""
    is_costly = len(attempt.trace.events) > CHEAP_EVENTS
    return replace(attempt.schedule, records="own") if is_costly else attempt.schedule


def _spelled_out(wait: Wait) -> Pause:
    pause = orders.giving_way(wait.actor, Place(wait.site, wait.visit))
    if wait.kind == "sleep":
        return replace(pause, until=None, ms=round(wait.seconds * 1000, 2))
    return pause


def longest_waits(attempt: Attempt) -> Attempt:
    """Return the attempt as if its few longest waits had been its only pauses."""
    schedule, trace = attempt.schedule, attempt.trace
    held = [wait for wait in trace.waits if wait.kind != "hand over"]
    pauses: dict[Pause, Wait] = {}
    for wait in sorted(held, key=lambda wait: -wait.seconds)[:_SINGLES]:
        pauses.setdefault(
            _spelled_out(wait) if wait.rule is None else schedule.pauses[wait.rule], wait
        )
    waits = [wait._replace(rule=rule) for rule, wait in enumerate(pauses.values())]
    schedule = replace(schedule, pauses=tuple(pauses), scatter=None)
    return replace(attempt, schedule=schedule, trace=replace(trace, waits=waits))


def repeat(experiments: Experiments, attempt: Attempt) -> Attempt | None:
    """Run it again, with libraries recorded and each scattered pause spelled out."""
    schedule = replace(trimmed(attempt).schedule, cold=False)
    if schedule.records == "nothing":
        return experiments.reproduce(schedule) or experiments.reproduce(schedule)
    scattered = [_spelled_out(wait) for wait in attempt.trace.waits if wait.rule is None]
    pauses = tuple(dict.fromkeys((*schedule.pauses, *scattered)))[:_MOST_WAITS]
    if not pauses and not schedule.conditions:
        return None
    for records in _DEPTHS:
        spelled = replace(schedule, pauses=pauses, scatter=None, records=records)
        if again := experiments.reproduce(spelled, needs_all=False):
            return trimmed(again)
    return None


def overdue(experiments: Experiments, attempt: Attempt) -> Attempt | None:
    """Where a timer overtook what a task awaited, hold just that. Any slowness may have done it."""
    pauses: dict[Pause, float] = {}
    for wake in awaits.overtaken(attempt.trace):
        if (seconds := wake.deadlines[0]) < _LONGEST_TIMER:
            pauses.setdefault(awaits.past_timer(wake, seconds), seconds)
    for pause, seconds in list(pauses.items())[:_MOST_NARROWED]:
        patience = round(1.5 * seconds + _LEAST_PATIENCE, 3)
        conditions = attempt.schedule.conditions
        schedule = Schedule((pause,), records="all", patience=patience, conditions=conditions)
        # Recording libraries is slow, and may itself use up a short timer.
        if again := experiments.reproduce(schedule) or experiments.reproduce(
            replace(schedule, records="own")
        ):
            return again
    return None


def enforce(experiments: Experiments, attempt: Attempt) -> Attempt | None:
    """Make every conflict come out as it did in this trace, for a failure that needed luck."""
    trace = attempt.trace
    worth = {one: promise(one, trace) for one in find_conflicts(trace) if not one.is_synchronised}
    least = _LEAST_WORTH * max(worth.values(), default=0.0)
    conflicts = [one for one in worth if worth[one] >= least]
    conflicts = sorted(conflicts, key=lambda one: -worth[one])[:_MOST_WAITS]
    conflicts.sort(key=lambda one: (one.second.event.time, -one.first.event.time))
    enforced: dict[tuple[int, int], float] = {}
    pauses: dict[Pause, float] = {}
    for conflict in conflicts:
        first, second = conflict.first.event, conflict.second.event
        # An order between two strands also holds for all that they did before and after.
        if first.time > enforced.get((first.strand, second.strand), 0.0):
            enforced[first.strand, second.strand] = first.time
            if (pause := keeping(conflict, trace)) is not None:
                pauses[pause] = worth[conflict]
    if not pauses:
        return None
    patience = max(attempt.schedule.patience or 0.0, _LEAST_PATIENCE)
    schedule = replace(_light(attempt), scatter=None, patience=patience, budget=None)
    schedule = replace(schedule, provoked=True, cold=False)
    # The likeliest come last, where `fewest` keeps them longest. Often one is enough.
    ranked = tuple(sorted(pauses, key=pauses.__getitem__))
    singles = [(pause,) for pause in reversed(ranked[-_SINGLES:])]
    for chosen in dict.fromkeys((*singles, ranked[-MOST_PAUSES:])):
        again = experiments.reproduce(replace(schedule, pauses=chosen), needs_all=len(chosen) == 1)
        if again is not None:
            return trimmed(again)
    return None


def fewest_conditions(experiments: Experiments, attempt: Attempt) -> Attempt | None:
    """Change one thing at a time: first leave out all pauses, then each condition and setting."""
    best, schedule = None, attempt.schedule
    if schedule.conditions and schedule.pauses:
        best = experiments.reproduce(replace(schedule, pauses=()))
    for kind in schedule.conditions:
        schedule = (best or attempt).schedule
        rest = {name: value for name, value in schedule.conditions.items() if name != kind}
        best = experiments.reproduce(replace(schedule, conditions=rest)) or best
    return best


def smallest_turn(experiments: Experiments, attempt: Attempt) -> Attempt | None:
    """A day's turn is also an hour's, a minute's and a second's. Find the one that matters."""
    conditions = attempt.schedule.conditions
    turn = WallClock.from_plain(conditions["wall_clock"]) if "wall_clock" in conditions else None
    for unit in UNITS:
        if turn is not None and unit < turn.unit:
            smaller = {**conditions, "wall_clock": turn._replace(unit=unit).plain()}
            if again := experiments.reproduce(replace(attempt.schedule, conditions=smaller)):
                return again
    return None


def fewest(experiments: Experiments, attempt: Attempt) -> Attempt | None:
    """Leave out as many pauses as possible, in ever smaller groups."""
    best, pauses = None, attempt.schedule.pauses
    size = len(pauses) // 2
    while size and len(pauses) > 1:
        start = 0
        while start < len(pauses) > size:
            rest = pauses[:start] + pauses[start + size :]
            if again := experiments.reproduce(
                replace(_light(attempt), pauses=rest), needs_all=False
            ):
                best = trimmed(again)
                pauses = best.schedule.pauses
            else:
                start += size
        size = min(size, len(pauses)) // 2
    return best


def one_actor(experiments: Experiments, attempt: Attempt) -> Attempt | None:
    """Where a pause holds whoever comes by, hold just the one that matters."""
    best = None
    for rule, pause in enumerate(attempt.schedule.pauses[:_MOST_NARROWED]):
        waits = [one for one in attempt.trace.waits if one.rule == rule and one.kind != "hand over"]
        actors = dict.fromkeys(wait.actor for wait in sorted(waits, key=lambda one: -one.seconds))
        for actor in list(actors)[:_SINGLES] if pause.actor == "*" else ():
            named = replace(pause, actor=orders.literal(actor))
            if again := experiments.reproduce(_with(best or attempt, rule, named)):
                best = again
                break
    return best


def passer_alone(experiments: Experiments, attempt: Attempt) -> Attempt | None:
    """Where an order never came about, it may have failed only because its passer gave way."""
    best, waits = None, attempt.trace.waits
    for rule in range(min(len(attempt.schedule.pauses), _MOST_NARROWED)):
        own = [wait for wait in waits if wait.rule == rule]
        handed = [wait for wait in own if wait.kind == "hand over"]
        if handed and all(wait.ending != "passed" for wait in own):
            best = (
                experiments.reproduce(_with(best or attempt, rule, _spelled_out(handed[0]))) or best
            )
    return best


def _first_that_fails(
    experiments: Experiments, schedules: Sequence[Schedule], guess: int | None
) -> Attempt | None:
    """Supposing that all those after it fail too. If the guess is right, two runs show it."""
    best, low, high = None, 0, len(schedules)
    while low < high:
        middle = (low + high) // 2 if guess is None else guess
        if (attempt := experiments.reproduce(schedules[middle])) is not None:
            guess = middle - 1 if best is None and guess else None
            best, high = attempt, middle
        else:
            low, guess = middle + 1, None
    return best


def _each_pause(
    improve: Callable[[Experiments, Attempt, int, Window], Attempt | None],
) -> Callable[[Experiments, Attempt], Attempt | None]:
    def for_each(experiments: Experiments, attempt: Attempt) -> Attempt | None:
        best = None
        for rule, pause in enumerate(attempt.schedule.pauses[:_MOST_NARROWED]):
            window = Window.of(best or attempt, rule)
            if window is not None and pause.on == "host":
                best = improve(experiments, best or attempt, rule, window) or best
        return best

    return for_each


@_each_pause
def to_orders(
    experiments: Experiments, attempt: Attempt, rule: int, window: Window
) -> Attempt | None:
    """Wait only for the earliest of the others' statements that is enough."""
    pause, trace = attempt.schedule.pauses[rule], attempt.trace
    # Tasks that ran only once the wait was over can't be waited for.
    events = [
        one for one in window.awaited() if one.time <= window.wait.began + window.wait.seconds
    ]
    # An event loop's own lines come by so often that an order on one would hardly survive an edit.
    events = [one for one in events if not one.site.startswith("asyncio.base_events:")] or events
    if pause.is_order or (pause.ms and experiments.timer):  # no order says how long it takes
        return None
    # The trace is of a run in which the strand was held already, so the visits stand as they are.
    held = window.held._replace(time=float("inf"))
    patience = max(attempt.schedule.patience or 0.0, round(1.2 * window.wait.seconds, 3))
    schedules = [
        replace(
            _with(attempt, rule, orders.waiting_for(pause, held, event, trace)), patience=patience
        )
        for event in events
    ]
    likeliest = max(window.overtaking, key=window.promise, default=None)
    places = [(event.strand, event.place) for event in events]
    place = likeliest and (likeliest.first.event.strand, likeliest.first.event.place)
    return _first_that_fails(
        experiments, schedules, places.index(place) if place in places else None
    )


def _moved(pause: Pause, place: Place) -> Pause:
    return replace(pause, at=place.site, visit=pause.visit and place.visit)


@_each_pause
def narrow(experiments: Experiments, attempt: Attempt, rule: int, window: Window) -> Attempt | None:
    """Hold the actor at the last of its statements at which that still works."""
    pause, best = attempt.schedule.pauses[rule], None
    if pause.ms and experiments.timer and experiments.timer.is_reading:
        return None  # anywhere between two readings is as good
    later, trace = window.later_holds(experiments.surveys), attempt.trace
    # Mere lateness is the same anywhere, so it's best named by a line of the test's.
    if pause.ms and not pause.is_order and trace.point(pause.at).file in trace.test_files:
        later = [one for one in later if trace.point(one.site).file in trace.test_files]
    places = [event.place for event in later]
    low, high, step = 0, len(places), 1
    while low < high:
        # Most holds are in the right place already, so look near at first.
        middle = min(low + step - 1, (low + high) // 2)
        again = experiments.reproduce(_with(attempt, rule, _moved(pause, places[middle])))
        if again is not None and _has_waited(again, rule):
            best, low, step = again, middle + 1, 2 * step
        else:
            high = middle
    return best


def _has_waited(attempt: Attempt, rule: int) -> bool:
    """If not, it failed because the passer gave way, and the hold has no part in it."""
    window = Window.of(attempt, rule)
    return window is not None and bool(window.during)


@_each_pause
def lift(experiments: Experiments, attempt: Attempt, rule: int, window: Window) -> Attempt | None:
    """Name the user's own lines in place of a library's, where the race isn't over its memory."""
    pause, best = attempt.schedule.pauses[rule], None
    # To hold a task at any `await` on the way in delays the same arrival.
    is_at_await = awaits.is_await(pause.actor, pause.at, attempt.trace)
    if not is_at_await and any(not one.first.access.is_external for one in window.overtaking):
        return None
    awaited = next((event for event in reversed(window.during) if event.site == pause.until), None)
    if awaited is not None and (via := _own_line(awaited, attempt)):
        lifted = replace(pause, until=via.site, until_visit=via.visit)
        if best := experiments.reproduce(_with(attempt, rule, lifted)):
            pause = lifted
    if via := _own_line(window.held, attempt):
        return experiments.reproduce(_with(attempt, rule, _moved(pause, via))) or best
    return best


def _own_line(event: Event, attempt: Attempt) -> Place | None:
    """Not the line from which its process was forked."""
    starts = (one for one in attempt.trace.events if one.phase == "start")
    ran = (one.place for one in starts if one.strand == event.strand)
    return next((place for place in ran if place == event.via), None)


def shortest(experiments: Experiments, attempt: Attempt) -> Attempt | None:
    """Make a lone sleep safely longer than the least that fails, and no longer than that."""
    pauses = attempt.schedule.pauses
    if len(pauses) != 1 or not pauses[0].ms or pauses[0].until or pauses[0].on != "host":
        return None

    def sleeping(seconds: float) -> Schedule:
        return _with(attempt, 0, replace(pauses[0], ms=round(1000 * seconds, 1)))

    late, most = lateness.estimate(attempt, experiments.timer), pauses[0].ms / 1000
    seconds = shrink.least(
        lambda seconds: experiments.shows(experiments.run(sleeping(seconds))),
        late.seconds if late else most / 4,
        most,
    )
    if seconds is None:
        return None
    experiments.least_lateness[pauses[0].at] = seconds
    enough = round(_SAFELY_LONGER * seconds + _LEAST_PATIENCE, 2)
    return experiments.reproduce(sleeping(enough)) if enough < most else None


def anchored(attempt: Attempt) -> Schedule | None:
    """With the order that came about by itself made certain too: the check before the change."""
    pauses = attempt.schedule.pauses
    for rule in range(min(len(pauses), _MOST_NARROWED)):
        window = Window.of(attempt, rule)
        if window is None or not window.during:
            continue
        before: list[Event] = [
            event
            for event in attempt.trace.events
            if event.strand == window.wait.strand and event.site and event.time < window.wait.began
        ]
        if window.overtaken:
            nearest = max(window.overtaken, key=lambda conflict: conflict.first.event.time)
            check, change = nearest.first.event, nearest.second.event
        elif before:
            check, change = before[-1], window.during[0]
        else:
            continue
        place = change.locks[0][1] if change.locks else change.place
        hold = orders.giving_way(change.actor, place)
        # Held in the middle of its check, an actor passes that line only after the change.
        if check.place != window.held.place:
            hold = orders.waiting_for(hold, change, check, attempt.trace)
        pauses += (hold,)
    return replace(attempt.schedule, pauses=pauses) if pauses != attempt.schedule.pauses else None


PASSES: dict[str, Callable[[Experiments, Attempt], Attempt | None]] = {
    "fewest_conditions": fewest_conditions,
    "smallest_turn": smallest_turn,
    "one_short_read": one_short_read,
    "fewest": fewest,
    "one_actor": one_actor,
    "passer_alone": passer_alone,
    "to_orders": to_orders,
    "fewest_again": fewest,  # an order's passer gives way, which may do another pause's work
    "narrow": narrow,
    "lift": lift,
    "shortest": shortest,
}
