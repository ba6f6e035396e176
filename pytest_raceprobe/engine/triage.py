"""Tells what a failure is: the test's own, only `timing`, or raceprobe's doing.

It's ours only if `compare` shows that it comes more often with one of these than without, and it
has never come without. On anything less, the failure stays.

    what a run has of ours      the same run without it     if that is the cause
    ------------------------    ------------------------    -----------------------------------
    a wall clock set ahead      the real date               the run passes
    the tracer                  no tracing                  it's dropped, and we trace less
    warm children, the clock    cold, in real time          it's dropped, and the rest do without
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.engine.lab import Lab
from pytest_raceprobe.engine.tally import Group
from pytest_raceprobe.engine.timing import Timing
from pytest_raceprobe.experiment.budget import OutOfTime
from pytest_raceprobe.experiment.compare import Answer, Arm, compare, look_for, runs_to_rule_out
from pytest_raceprobe.explain.contrast import likeliest_conflicts
from pytest_raceprobe.model.attempt import Purpose, RunLabel
from pytest_raceprobe.model.schedule import WARM_NATURAL, Scatter, Schedule, Tracing
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.model.wall_clock import WallClock
from pytest_raceprobe.search import orders
from pytest_raceprobe.search.flips import flips

# A shortcut may only make a real failure likelier. So it's also looked for without, until a rate of
# a half is ruled out, and a lower one if that takes no more than these seconds.
_FEWEST_PLAIN_RUNS, _MOST_PLAIN_RUNS = runs_to_rule_out(0.5), runs_to_rule_out(0.15)
_PATIENT_SECONDS = 10.0
PAIRS_TO_DECIDE = 4  # where one arm always fails, and the other never
_MOST_STARVED = 6
_UNTRACED = Schedule(records="nothing")
_WHAT_IS_LEFT = {
    Tracing.NATIVE: "native threads weren't probed",
    Tracing.ALL: "only the test's own code was traced",
    Tracing.OWN: "only the functions that a pause names were traced",
    Tracing.NAMED: "nothing was traced, so only `jitter` calls could be paused",
}


class Triage:
    """Judges the failures of one test, each once."""

    def __init__(self, lab: Lab) -> None:
        self._lab, self._history, self._timing = lab, lab.history, Timing(lab)
        self._is_of_the_date: dict[str, bool] = {}  # by the id of a finding, as are the rest
        self._not_of_tracing: set[str] = set()
        self._kept: set[str] = set()  # though they may have come only with a shortcut
        self._notes: dict[str, str] = {}

    def judge(self, outcome: Outcome) -> Outcome | None:
        """Return the outcome as it's to be counted, or None if it's the tracer's doing.

        Whether it needs a shortcut is asked later, when its best schedule is known.
        """
        if outcome.finding is None:
            return outcome
        if self._comes_of_the_date(outcome):
            return outcome.as_passed()
        outcome = self._timing.judged(outcome)
        return None if self._comes_of_tracing(outcome) else outcome

    def _arm(self, schedules: Iterable[Schedule], identity: str | None, by: str) -> Arm:
        turns, label = itertools.cycle(schedules), RunLabel(Purpose.CHECK, by)
        return Arm(lambda: self._lab.run(next(turns), label).failure == identity)

    def _is_ours(self, with_it: Arm, without_it: Arm, is_hopeless: Callable[[], object]) -> bool:
        def is_over() -> bool:
            return bool(without_it.failures or is_hopeless())

        return compare(with_it, without_it, self._lab.with_grace, unless=is_over) is Answer.MORE

    def _comes_of_the_date(self, outcome: Outcome) -> bool:
        """Whether it also comes with no turn of the clock, as where a file's time is compared."""
        conditions, identity = outcome.schedule.conditions, outcome.failure
        if identity is None or "wall_clock" not in conditions or outcome.hung:
            return False
        if identity not in self._is_of_the_date:
            unturned = WallClock.from_plain(conditions["wall_clock"])._replace(reading=0).plain()
            ahead = replace(outcome.schedule, conditions={**conditions, "wall_clock": unturned})
            with_it, without_it = (self._arm([one], identity, "date") for one in (ahead, _UNTRACED))
            self._is_of_the_date[identity] = self._is_ours(
                with_it, without_it, lambda: with_it.passes
            )
        return self._is_of_the_date[identity]

    def _comes_of_tracing(self, outcome: Outcome) -> bool:
        """A test may ask for sys.gettrace(), or count its garbage. Such a failure comes in every
        traced run, whatever the order, so one traced run that passes clears the tracer."""
        assert outcome.finding is not None
        identity, summary = outcome.finding.id, outcome.finding.summary
        least = self._history.least_tracing.get(identity, Tracing.NONE)
        is_cleared = identity in self._not_of_tracing or least <= self._history.passes_under
        if is_cleared or outcome.is_timing:
            return False
        others = list(_other_orders(outcome))
        with_it = self._arm([outcome.schedule.control()], identity, "tracer")
        without_it = self._arm([_UNTRACED], identity, "tracer")
        is_ours = self._is_ours(with_it, without_it, lambda: with_it.passes)
        reordered = self._arm(others, identity, "tracer")
        passing = Arm(lambda: not reordered.run())
        if not is_ours or look_for(passing, len(others), self._lab.with_grace) is not False:
            self._not_of_tracing.add(identity)
            return False
        least = self._history.least_tracing.pop(identity)
        self._lab.most_tracing = Tracing(least - 1)
        self._notes[f"{identity} {least}"] = (
            f"{summary} came whenever the test was traced, and never without, so it's "
            f"raceprobe's doing. That isn't counted, and from then on {_WHAT_IS_LEFT[least]}"
        )
        return True

    def is_unsettled(self, group: Group) -> bool:
        """Whether it has come only with a shortcut, and hasn't been tried without."""
        known = self._kept | self._history.came_plainly
        has_shortcut = group.came_warm or group.came_on_clock
        return has_shortcut and known.isdisjoint((group.finding.id, group.same_as))

    def try_without_shortcuts(self, group: Group) -> None:
        """Make one such run, if a pause has brought it on and so may well again."""
        if any(sample.trace.waits for sample in group.samples[:1]):
            with contextlib.suppress(OutOfTime):
                if _PlainRuns(self._lab, self._timing, group, _best_chances(group)).fails():
                    self._kept.add(group.finding.id)

    def comes_of_shortcuts(self, group: Group) -> bool:
        """Whether warm children or the trial clock bring it on. If so, `do_without` follows."""
        if not self.is_unsettled(group):
            return False
        identity = group.finding.id
        schedules, label = _best_chances(group), RunLabel(Purpose.CONFIRM, "with shortcuts")
        turns = itertools.cycle(replace(one, needs_clock=group.came_on_clock) for one in schedules)
        plain = _PlainRuns(self._lab, self._timing, group, schedules)
        with_it = Arm(lambda: self._lab.run(next(turns), label).failure == identity)
        without_it = Arm(plain.fails)
        patience = self._lab.with_grace.part(most=_PATIENT_SECONDS)

        def is_hopeless() -> bool:
            return with_it.passes > with_it.failures and not patience.allows()

        with contextlib.suppress(OutOfTime):
            without_it.run()  # for a real failure, this is mostly the only run
        is_ours = self._is_ours(with_it, without_it, is_hopeless)
        if is_ours:
            look_for(without_it, _FEWEST_PLAIN_RUNS, self._lab.with_grace)
            look_for(without_it, _MOST_PLAIN_RUNS, patience)
        if without_it.failures or not (is_ours and plain.has_made_the_order):
            self._kept.add(identity)
            if not without_it.failures:
                self._notes[identity] = _doubt(group, without_it.trials)
            return False
        return True

    def do_without(self, group: Group) -> None:
        """Keep from all later runs the shortcut that has been shown to bring this failure on."""
        identity, summary = group.finding.id, group.finding.summary
        if group.came_on_clock:
            self._lab.real_time_reason = f"{summary} came on the trial clock only"
        if group.came_warm:
            self._lab.executor.end_templates()
            self._notes[identity] = (
                f"{summary} showed only when children were started warm, so it's raceprobe's "
                "doing. Those trials aren't counted, and the rest were started cold"
            )

    def notes(self, groups: Iterable[Group]) -> list[str]:
        """Say what was dropped, and which of these failures were never seen without a shortcut."""
        notes = {one.finding.id: _doubt(one, 0) for one in groups if self.is_unsettled(one)}
        notes |= self._notes
        return [note for key, note in notes.items() if key not in self._history.came_plainly]


class _PlainRuns:
    """Runs a failure's schedules with cold children, in real time."""

    def __init__(
        self, lab: Lab, timing: Timing, group: Group, schedules: Sequence[Schedule]
    ) -> None:
        self._lab, self._timing, self._group = lab, timing, group
        self._schedules, self._known = itertools.cycle(schedules), set(lab.history.came_plainly)
        self.has_made_the_order = False  # a pause that ran out of time refutes nothing

    def fails(self) -> bool:
        """One bug may fail in another way when cold, so there any failure that is new will do."""
        plainly, group = replace(next(self._schedules), cold=True, real_time=True), self._group
        outcome = self._lab.run(plainly, RunLabel(Purpose.CONFIRM, "without shortcuts"))
        waits = (wait for wait in outcome.evidence.trace.waits if wait.rule is not None)
        self.has_made_the_order |= all(wait.ending != "budget" for wait in waits)
        if outcome.failure in (None, group.finding.id):
            return outcome.failure is not None
        is_new = group.came_warm and outcome.failure not in self._known
        return is_new and (group.is_timing or not self._timing.judged(outcome).is_timing)


def _doubt(group: Group, plain_runs: int) -> str:
    how, option = (
        ("with children started warm", "--race-no-warm")
        if group.came_warm
        else ("on the trial clock", "--race-real-time")
    )
    tried = (
        f"didn't come in {plain_runs} more runs" if plain_runs > 1 else "couldn't be tried in time"
    )
    return (
        f"{group.finding.summary} came {how}, and {tried} without. That doesn't show it to be "
        f"false, so it's counted. To see whether it stays, use {option}"
    )


def _best_chances(group: Group) -> list[Schedule]:
    schedules = [sample.seeded_schedule for sample in group.samples] or [WARM_NATURAL]
    # In real time, to record libraries may itself use up the test's timers.
    costly = [one for one in schedules if one.records == "all" and one.pauses]
    schedules[:0] = [replace(one, records="own") for one in costly if group.came_on_clock]
    if (replay := group.finding.replay) is not None:
        schedules[:0] = [Token.decode(replay.token).schedule] * 2
    return schedules


def _other_orders(outcome: Outcome) -> Iterator[Schedule]:
    """Yield schedules under one of which a race would pass, if tracing only tips its order.

    Each actor is made the last in turn: first the one that failed, and then each process's own.
    """
    attempt = outcome.attempt()
    plain = Schedule(records=outcome.schedule.records)
    actors = list(dict.fromkeys(event.actor for event in attempt.trace.events if event.site))
    failed = outcome.cause.actor if outcome.cause else None
    actors.sort(key=lambda actor: (actor != failed, "/" in actor))
    for actor in actors[:_MOST_STARVED] if len(actors) > 1 else ():
        yield replace(plain, scatter=Scatter(1.0, actor=orders.literal(actor)))
    for flip in flips(likeliest_conflicts(attempt), attempt.trace):
        if flip.pause.ms is None and not flip.pause.is_order:
            yield replace(plain, pauses=(flip.pause,), patience=0.025)
