"""Decides whether a run counts. No other module runs one again in its place, or drops it.

A run doesn't count if its result may be our doing, or an earlier failure's:

    the run                                          what is done
    ----------------------------------------------   ---------------------------------------------
    fails in processes that a failure left broken    it's run again, on new ones
    fails in place, straight after a failure of ours it's run again: see `aftermath`
    is skipped, but only under a pause               a natural trial takes its place
    fails no worse than a killed child must          it passes: see `deaths`
    has an exception in a thread, as most runs do    it passes
    fails whenever it's traced                       it's dropped, and so are those: see `presence`
    fails only warm, or on the trial clock           it's dropped, and the rest do without
    passes a replay only on the trial clock          it's run again, and the rest, in real time
    fails on a wall clock that is merely ahead       it passes: see `turns`
    fails by a fault that only a target asked for    it passes, unless that's the target: see `Aim`
    fails only by a limit that our pause outlasted   it's a timing finding: see `timing`
    fails, as all do after one hang                  it's dropped, and the trials stop
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from pytest_raceprobe.config.settings import Settings
from pytest_raceprobe.diagnose.outcome import Outcome, RunInterrupted
from pytest_raceprobe.engine.checks import turns
from pytest_raceprobe.engine.checks.aftermath import Aftermath
from pytest_raceprobe.engine.checks.deaths import Deaths
from pytest_raceprobe.engine.checks.presence import Presence
from pytest_raceprobe.engine.checks.target import Aim
from pytest_raceprobe.engine.checks.timing import Timing
from pytest_raceprobe.engine.executor import TrialsMustStop
from pytest_raceprobe.engine.runner import Runner
from pytest_raceprobe.engine.tally import Group, Tally
from pytest_raceprobe.explain.experiments import OutOfTime
from pytest_raceprobe.model.attempt import Errand, Purpose
from pytest_raceprobe.model.schedule import NATURAL, Schedule, Tracing
from pytest_raceprobe.model.token import Token

# Six miss a failure that comes every other time once in 64. A quick test can afford more.
_FEWEST_COLD_RUNS, _MOST_COLD_RUNS, _COLD_SECONDS = 6, 30, 10.0
# Lateness fails a test far more steadily than an order does, so a slow test is let off with fewer.
_FEWEST_SLOW_RUNS, _SLOW_SECONDS = 3, 30.0
# A failure that has been in this many warm trials, and missed none, is tried cold at once.
_UNBROKEN = 3
# Natural runs that tell whether an exception in a thread is usual. One trial alone can't.
_USUAL_ERROR_RUNS = 4
# Failures in a row are a hang's echoes once luck would give as many less often than this.
_FLUKE = 1e-3
_STREAKS = range(3, 11)


class Counting:
    """Stands between the runner and the tally, for all the runs of one test."""

    def __init__(
        self,
        runner: Runner,
        tally: Tally,
        settings: Settings,
        after_each: Callable[[Outcome, Errand], None],
        *,
        has_wide_fixtures: bool,
    ) -> None:
        self.runner, self._executor, self._tally = runner, runner.executor, tally
        self._settings, self._after_each = settings, after_each
        self._has_wide_fixtures = has_wide_fixtures
        self._deaths, self._presence = Deaths(self.run), Presence(runner, self.run)
        self._timing, self.aim = Timing(self.run), Aim(settings)
        self.aftermath = Aftermath(self._executor, self._run_after_failure)
        self._seen_plainly: set[str] = set()  # ids of findings that have come with no shortcut
        self._seen: set[str] = set()  # ids of all findings
        self.passed_since: set[str] = set()  # those after which some run has passed
        self._replays: dict[str, bool] = {}  # whether each has failed in real time
        self._warm_only: dict[str, str] = {}  # their summaries
        self._shortcut_trials = self._natural_passes = 0
        self._thread_errors: Counter[str] = Counter()  # in natural runs that passed
        self._checked_errors: set[str] = set()
        self.held_back: list[Outcome] = []  # a hang, and the failures since

    def run(self, schedule: Schedule, errand: Errand) -> Outcome:
        """Run the test until a result comes that can be believed, as far as one run tells."""
        is_control = errand.purpose is Purpose.CONTROL
        is_pinned = errand.purpose is Purpose.TRIAL and self._settings.jitter == "pinned"
        if is_pinned or errand.purpose is Purpose.RECHECK:
            outcome = self._replay(schedule, errand)
        else:
            # A control stands beside warm runs and enters no rate, so it may be warm too.
            outcome = self._run(replace(schedule, cold=False) if is_control else schedule, errand)
        if _has_shortcut(outcome) and (finding := outcome.finding) is not None:
            is_unproven = finding.id not in self._seen_plainly
            is_told = is_control or errand.purpose is Purpose.RECHECK
            if (is_control and outcome.warm) or (is_told and is_unproven):
                outcome = self._run(_plainly(schedule), errand)
        if errand.purpose in (Purpose.TRIAL, Purpose.RECHECK):
            outcome = self.judged(outcome)
        if errand.purpose is Purpose.TRIAL and self._is_provoked_skip(outcome):
            return self.run(NATURAL, errand._replace(by="natural"))
        self._after_each(outcome, errand)
        return outcome

    def judged(self, outcome: Outcome) -> Outcome:
        """Make the runs that tell what kind of failure this is, if it's one."""
        try:
            return self._timing.judged(turns.judged(outcome, self.run))
        except OutOfTime:
            return self._timing.guessed(outcome)
        except KeyboardInterrupt:
            self._tally.add(outcome)  # the run ends before it could be told
            raise

    def _replay(self, schedule: Schedule, errand: Errand) -> Outcome:
        """Run pinned pauses: first in real time, then on the trial clock while that agrees."""
        if (key := repr(schedule)) in self._replays:
            outcome = self._run(schedule, errand)
            if outcome.finding is not None or not (outcome.on_clock and self._replays[key]):
                return outcome
        outcome = self._run(replace(schedule, real_time=True), errand)
        if self._replays.get(key) and outcome.finding is not None:
            self.runner.real_time_reason = "its replay failed in real time only"
        self._replays[key] = outcome.finding is not None
        return outcome

    def _past_echoes(self, schedule: Schedule, errand: Errand) -> Outcome:
        while self._executor.may_be_echo(outcome := self.runner.run(schedule, errand)):
            pass
        return outcome

    def _run_after_failure(self) -> Outcome:
        """This can't wait for more time, since the next test would pay."""
        with self.runner.whatever_the_time():
            outcome = self._past_echoes(NATURAL, Errand(Purpose.CHECK, "aftermath"))
        if outcome.result.interrupt is not None:
            raise RunInterrupted(outcome.result.interrupt)
        return outcome

    def _run(self, schedule: Schedule, errand: Errand) -> Outcome:
        def untainted() -> Outcome:
            while self.aftermath.is_tainted(outcome := self._past_echoes(schedule, errand)):
                pass
            return outcome

        outcome = self.aim.marked(self._deaths.judged(schedule, untainted), errand)
        self._presence.note(outcome)
        if outcome.finding is not None:
            self._seen.add(outcome.finding.id)
        elif outcome.ran:
            self.passed_since |= self._seen
        if outcome.finding is not None and not _has_shortcut(outcome):
            self._seen_plainly.add(outcome.finding.id)
        elif outcome.finding is None and outcome.ran and not schedule.provoked:
            self._note_thread_errors(outcome)
        return outcome

    def _is_provoked_skip(self, outcome: Outcome) -> bool:
        """A skip that only a pause brings on, as for a machine that's "too slow", ends nothing."""
        result = outcome.result
        is_skip = (result.skipped, result.gave_up) != (None, None) and outcome.finding is None
        return is_skip and outcome.schedule.provoked and self._tally.natural > 0

    def _note_thread_errors(self, passed: Outcome) -> None:
        self._natural_passes += 1
        self._thread_errors.update(passed.in_threads)
        for identity in self._thread_errors:
            self._executor.excuse(identity, identity in self._usual_errors)

    @property
    def _usual_errors(self) -> set[str]:
        """The exceptions in threads that at least half of the passing natural runs have had."""
        errors = self._thread_errors.items()
        return {identity for identity, count in errors if 2 * count >= self._natural_passes}

    def is_our_doing(self, outcome: Outcome) -> bool:
        """Whether merely being there brings this failure on. If so, we're there no longer."""
        with contextlib.suppress(OutOfTime):
            return outcome.finding is not None and self._presence.is_the_cause(outcome)
        return False

    def count(self, outcome: Outcome) -> None:
        """Add a trial to the tally, unless it has to be held back. Raises TrialsMustStop."""
        self._shortcut_trials += outcome.schedule.provoked and _has_shortcut(outcome)
        if self.held_back and outcome.finding is not None:
            self._extend_streak(outcome)
            return
        self.release_held_back()
        executor, settings = self._executor, self._settings
        shares_state = executor.has_older_actors or executor.left_stuck_threads
        may_wedge = self._has_wide_fixtures and shares_state and settings.jitter != "pinned"
        if outcome.hung and may_wedge and not settings.stop_after:
            self.held_back.append(outcome)
        else:
            self._tally.add(outcome)

    def review(self, trial: Outcome) -> None:
        """Make the further runs that the latest trial calls for, and correct the tally by them."""
        new = set(trial.in_threads) - self._checked_errors
        if new and self._settings.jitter != "off":
            self._checked_errors |= new
            with contextlib.suppress(OutOfTime):
                for _ in range(_USUAL_ERROR_RUNS):
                    self.run(NATURAL, Errand(Purpose.CHECK, "usual exceptions"))
        self._tally.tolerate(self._usual_errors)
        if _has_shortcut(trial) and trial.finding is not None:
            self.drop_shortcut_failures(only_unbroken=True)

    def release_held_back(self) -> None:
        streak, self.held_back = self.held_back, []
        for outcome in streak:
            self._tally.add(outcome)

    def _extend_streak(self, outcome: Outcome) -> None:
        tally, streak = self._tally, self.held_back
        streak.append(outcome)
        rate = (tally.failures + 1) / (tally.trials + 2)
        if len(streak) < next((n for n in _STREAKS if rate ** (n - 1) < _FLUKE), _STREAKS[-1]):
            return
        symptoms = {one.finding and one.finding.id for one in streak}
        has_changed = len(symptoms) > 1 or tally.trials > tally.failures
        if not (has_changed or self._executor.has_older_actors):
            self.release_held_back()  # a test that simply hangs every time
            return
        later = len(streak) - 1
        del streak[1:]
        raise TrialsMustStop(
            f"trials stopped: after the hang in trial {tally.trials + 1}, the next {later} "
            "all failed, so it has wedged a wider fixture or its threads or processes. Those "
            f"{later} aren't counted. Give that fixture function scope to go on past a hang"
        )

    def _unconfirmed(self) -> list[Group]:
        """List the failures that came only with a shortcut, each before its cause's others."""
        groups = [one for key, one in self._tally.groups.items() if key not in self._seen_plainly]
        return sorted(
            (one for one in groups if one.came_on_clock or self._tally.fails(one)),
            key=lambda one: one.same_as is not None,
        )

    @property
    def runs_to_confirm(self) -> int:
        """How many plain runs' time should be kept for `drop_shortcut_failures`."""
        return (_FEWEST_SLOW_RUNS + 1) * bool(self._unconfirmed())

    def drop_shortcut_failures(self, *, only_unbroken: bool = False) -> bool:
        """Take out of the tally what shows only with a shortcut. Returns whether there was any."""
        dropped = False
        for group in self._unconfirmed():
            key = group.finding.id
            is_due = not only_unbroken or group.count == self._shortcut_trials == _UNBROKEN
            if not is_due or key in self._seen_plainly:
                continue
            fails = group.same_as in self._seen_plainly or self._fails_plainly(group)
            if fails:
                self._seen_plainly.add(key)
            elif fails is not None:
                self._tally.void(key)
                self._do_without_shortcuts(group)
                dropped = True
        return dropped

    def _do_without_shortcuts(self, group: Group) -> None:
        summary = group.finding.summary
        if group.came_on_clock:
            self.runner.real_time_reason = f"{summary} came on the trial clock only"
        if group.came_warm:
            self._warm_only[group.finding.id] = summary
            self._executor.end_templates()

    def _fails_plainly(self, group: Group) -> bool | None:
        """Whether it comes with no shortcut. None if no run could have shown it.

        One bug may fail in another way when cold, so there any failure that is new will do.
        """
        known, began, was_tried = set(self._seen_plainly), self._executor.now(), False
        for runs, schedule in enumerate(_best_chances(group), 1):
            try:
                outcome = self.run(_plainly(schedule), Errand(Purpose.CONFIRM, "confirm"))
            except OutOfTime:
                return False if was_tried and runs > _FEWEST_SLOW_RUNS else None
            found = outcome.finding and outcome.finding.id
            if found == group.finding.id:
                return True
            is_new = group.came_warm and found is not None and found not in known
            if is_new and (group.is_timing or not self.judged(outcome).is_timing):
                return True
            # A pause that ran out of time hasn't brought about its order, and so refutes nothing.
            waits = (wait for wait in outcome.evidence.trace.waits if wait.rule is not None)
            was_tried |= all(wait.ending != "budget" for wait in waits)
            is_enough = runs >= _FEWEST_COLD_RUNS and self._executor.now() > began + _COLD_SECONDS
            is_slow = not group.came_warm and self._executor.now() > began + _SLOW_SECONDS
            if is_enough or runs == _MOST_COLD_RUNS or (is_slow and runs >= _FEWEST_SLOW_RUNS):
                break
        return False if was_tried else None

    @property
    def is_thinly_traced(self) -> bool:
        """Whether the test bears too little tracing for its pauses to reach their lines."""
        needed = Tracing.NAMED if self._settings.jitter == "pinned" else Tracing.OWN
        return self.runner.most_tracing < needed

    def notes(self) -> list[str]:
        notes = [
            f"{summary} showed only when children were started warm, so it's raceprobe's doing. "
            "Those trials aren't counted, and the rest were started cold"
            for key, summary in self._warm_only.items()
            if key not in self._seen_plainly
        ]
        notes += [
            f"{group.finding.summary} came with children started warm, and couldn't be tried cold "
            "in time: see whether it stays under --race-no-warm"
            if group.came_warm
            else f"{group.finding.summary} came on the trial clock, and couldn't be tried without "
            "it: see whether it stays under --race-real-time"
            for group in self._unconfirmed()
        ]
        return notes + self._presence.notes


def _has_shortcut(outcome: Outcome) -> bool:
    return outcome.warm > 0 or outcome.on_clock


def _plainly(schedule: Schedule) -> Schedule:
    return replace(schedule, cold=True, real_time=True)


def _best_chances(group: Group) -> Iterator[Schedule]:
    schedules = [sample.seeded_schedule for sample in group.samples]
    # In real time, to record libraries may itself use up the test's timers.
    costly = [one for one in schedules if one.records == "all" and one.pauses]
    schedules[:0] = [replace(one, records="own") for one in costly if group.came_on_clock]
    if (replay := group.finding.replay) is not None:
        schedules[:0] = [Token.decode(replay.token).schedule] * 2
    return itertools.cycle(schedules)
