"""The passes that simplify a failing schedule. Each gives a new failing attempt, or None.

Like Hypothesis's shrinker, it's a list of named passes. `fewest` is delta debugging (Zeller and
Hildebrandt, 2002), and `to_orders` and `narrow` bisect as Hermit's `analyze` does.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from math import inf

from pytest_raceprobe.experiment import shrink
from pytest_raceprobe.explain import lateness
from pytest_raceprobe.explain.experiments import Experiments
from pytest_raceprobe.explain.short_reads import one_short_read
from pytest_raceprobe.explain.windows import Window, telling_waits
from pytest_raceprobe.model import sites
from pytest_raceprobe.model.attempt import Attempt
from pytest_raceprobe.model.pause import MOST_PAUSES, Pause
from pytest_raceprobe.model.schedule import Recording, Schedule
from pytest_raceprobe.model.trace import STRAND_BITS, Event, Place, Trace, Wait
from pytest_raceprobe.model.wall_clock import UNITS, WallClock
from pytest_raceprobe.search import awaits, native_work, orders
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
_STAYING_MS = 4000  # that a process is kept from its exit, for the limits of those who wait for it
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
    is_costly |= attempt.schedule.records == "native"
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
        if wait.rule is None:
            pauses.setdefault(_spelled_out(wait), wait)
        else:
            pauses.setdefault(schedule.pauses[wait.rule], telling_waits(trace, wait.rule)[0])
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
    # A library's lines tell nothing of a native thread.
    for records in _DEPTHS[-1:] if any(pause.is_native for pause in pauses) else _DEPTHS:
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
    experiments: Experiments,
    schedules: Sequence[Schedule],
    guess: int | None,
    is_alike: Callable[[Attempt], bool] = lambda attempt: True,
) -> Attempt | None:
    """Supposing that all those after it fail too. If the guess is right, two runs show it."""
    best, low, high = None, 0, len(schedules)
    while low < high:
        middle = (low + high) // 2 if guess is None else guess
        if (attempt := experiments.reproduce(schedules[middle])) and is_alike(attempt):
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


def _first_of(
    experiments: Experiments, attempt: Attempt, rule: int, pauses: Iterable[Pause]
) -> Attempt | None:
    others = [one for one in dict.fromkeys(pauses) if one != attempt.schedule.pauses[rule]]
    runs = (experiments.reproduce(_with(attempt, rule, pause)) for pause in others[:_SINGLES])
    return next(filter(None, runs), None)


@_each_pause
def to_python(
    experiments: Experiments, attempt: Attempt, rule: int, window: Window
) -> Attempt | None:
    """Where a held native thread only made some actor late, hold that one. Its lines tell more."""
    if not attempt.schedule.pauses[rule].is_native:
        return None
    trace, began = attempt.trace, window.wait.began
    going_on = {event.strand for event in window.during}
    own = [
        one
        for one in trace.events
        if one.site and one.phase == "start" and trace.point(one.site).is_own
    ]
    stuck = {one.strand: one for one in own if one.time < began and one.strand not in going_on}
    waiting = [
        one
        for one in stuck.values()
        if one.actor != "main" and not one.site.endswith(sites.RETURN_TEXT)
    ]
    following = (_next_in_surveys(one, [trace, *experiments.surveys]) for one in waiting)
    pauses = (orders.giving_way(one.actor, one.place) for one in following if one)
    return _first_of(experiments, attempt, rule, pauses)


def _next_in_surveys(event: Event, traces: Sequence[Trace]) -> Event | None:
    """Find the user's statement that an actor runs after this one, if any run got there."""
    for trace in traces:
        own = [one for one in trace.events if one.actor == event.actor and one.phase == "start"]
        own = [one for one in own if one.site and trace.point(one.site).is_own]
        if following := next((b for a, b in pairwise(own) if a.place == event.place), None):
            return following
    return None


@_each_pause
def one_native_thread(
    experiments: Experiments, attempt: Attempt, rule: int, window: Window
) -> Attempt | None:
    """Hold the native threads of one process alone, and until its end only if they lasted to it."""
    pause = attempt.schedule.pauses[rule]
    waits = telling_waits(attempt.trace, rule) if pause.is_native else []
    if pause.until in sites.ENDINGS and window.awaited_exit(pause) is None:
        pause = replace(pause, until=sites.IDLE, by=None)
    narrower = (replace(pause, actor=orders.literal(wait.actor)) for wait in waits)
    return _first_of(experiments, attempt, rule, narrower)


@_each_pause
def latest_work(
    experiments: Experiments, attempt: Attempt, rule: int, window: Window
) -> Attempt | None:
    """Hold a native thread from the latest line from which that still fails.

    That line set off the work: by the next one, the thread has taken it up.
    """
    pause, trace, wait = attempt.schedule.pauses[rule], attempt.trace, window.wait
    if not pause.is_native:
        return None
    moment = sites.split_native(pause.at)[0]
    lines = native_work.statements_before(window.ended, wait.strand, trace)
    schedules = [
        _with(attempt, rule, replace(pause, at=sites.native(moment, one.site), visit=one.visit))
        for one in lines
    ]
    began = native_work.work_began(wait.began, wait.strand, trace)
    guess = next((index for index, line in enumerate(lines) if line.time <= began), None)
    return _first_that_fails(experiments, schedules, guess)


@_each_pause
def one_moment(
    experiments: Experiments, attempt: Attempt, rule: int, window: Window
) -> Attempt | None:
    """Hold a native thread at one kind of moment alone."""
    pause = attempt.schedule.pauses[rule]
    waits = telling_waits(attempt.trace, rule) if pause.is_native else []
    return _first_of(experiments, attempt, rule, (replace(pause, at=wait.site) for wait in waits))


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
    if pause.is_native:  # it shares memory with its own process alone, whose exit also ends it
        own = [one for one in (*events, *window.exits) if one.process == window.held.process]
        events = own or events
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
    guess = places.index(place) if place in places else None
    is_alike = partial(_fails_alike, window)
    if found := _first_that_fails(experiments, schedules, guess, is_alike):
        return found
    # An order that fails in another way misleads the bisection.
    place = trace.failing and (trace.failing.strand, trace.failing.place)
    last_resort = [schedules[places.index(place)]] if place in places[:-1] else []
    return _first_that_fails(experiments, last_resort, None, is_alike)


def _fails_alike(window: Window, attempt: Attempt) -> bool:
    """Ranks may all fail at one line. If another did while this one was held, then for this one to
    fail is another story, though it's the same finding."""
    before, now = window.trace.failing, attempt.trace.failing
    was_anothers = before and before.actor != window.held.actor and before.time < window.ended
    return not (was_anothers and now and now.actor == window.held.actor)


@_each_pause
def to_exit(
    experiments: Experiments, attempt: Attempt, rule: int, window: Window
) -> Attempt | None:
    """Wait for a process's exit, if the held actor passes for as long as that process stays.

    Without that test any exit would do, as a mere sign of how far the others have got.
    """
    pause, trace, failing = attempt.schedule.pauses[rule], attempt.trace, attempt.trace.failing
    if failing is None or failing.strand != window.held.strand or pause.is_native:
        return None
    for leaving in islice(_leaving(window, pause, failing), _SINGLES):
        hold = orders.giving_way(leaving.actor, leaving.place)
        staying = replace(orders.waiting_for(hold, leaving, failing, trace), ms=_STAYING_MS)
        kept = replace(_with(attempt, rule, pause, staying), patience=None, budget=None)
        if experiments.run(kept).failure is None:
            until_gone = replace(pause, until=sites.EXIT, by=hold.actor, until_visit=None, ms=None)
            return experiments.reproduce(_with(attempt, rule, until_gone))
    return None


def _leaving(window: Window, pause: Pause, failing: Event) -> Iterator[Event]:
    """Yield the return after the last statement of each process whose exit may matter."""
    trace = window.trace
    passers = [one for one in window.during if one.site == pause.until]
    if pause.until in sites.ENDINGS:
        return
    if pause.is_order:
        handing_over = (one for one in trace.waits if one.kind == "hand over")
        left = max((one.began + one.seconds for one in handing_over), default=inf)
        begun = native_work.statements_before(trace.failed_at, failing.strand, trace)
        is_after = trace.failed_at > left or (pause.until or "").endswith(sites.RETURN_TEXT)
        if not is_after or any(one.time > left and one.visit == 1 for one in begun):
            return  # the passer's line was enough, or the call that failed wasn't waiting by then
    for process in dict.fromkeys(one.process for one in passers or window.during):
        lines = native_work.statements_before(inf, main := process << STRAND_BITS, trace)
        has_exited = any(one.process == process and one.site == sites.EXIT for one in window.exits)
        if lines and (lines[0].time <= passers[0].time if passers else has_exited):
            later = (one for one in trace.events if one.strand == main and one.time > lines[0].time)
            returns = (one for one in later if one.site.endswith(sites.RETURN_TEXT))
            own = (
                one
                for one in returns
                if trace.point(one.site).is_own and one.frame <= lines[0].frame
            )
            yield from islice((one for one in own if one.actor != "main"), 1)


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
        if again is not None and _has_waited(again, rule) and _fails_alike(window, again):
            best, low, step = again, middle + 1, 2 * step
        else:
            high = middle
    return best


def _has_waited(attempt: Attempt, rule: int) -> bool:
    """If not, it failed because the passer gave way, and the hold has no part in it."""
    window = Window.of(attempt, rule)
    return window is not None and bool(
        window.during or window.awaited_exit(attempt.schedule.pauses[rule])
    )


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
    "to_python": to_python,
    "one_native_thread": one_native_thread,
    "latest_work": latest_work,
    "one_moment": one_moment,
    "one_actor": one_actor,
    "passer_alone": passer_alone,
    "to_orders": to_orders,
    "to_exit": to_exit,
    "fewest_again": fewest,  # an order's passer gives way, which may do another pause's work
    "narrow": narrow,
    "lift": lift,
    "shortest": shortest,
}
