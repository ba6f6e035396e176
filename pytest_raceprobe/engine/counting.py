"""Decides whether a run counts. No other module runs one again in its place, or drops it.

A run doesn't count if its result may be our doing, or an earlier failure's:

    the run                                          what is done
    ----------------------------------------------   ---------------------------------------------
    fails in processes that a failure left broken    it's run again, on new ones
    is skipped, but only under a pause               a natural trial takes its place
    fails no worse than a killed child must          it passes: see `deaths`
    has an exception in a thread, as most runs do    it passes
    fails whenever it's traced, or beside templates  it's dropped, and so are those: see `presence`
    fails only with children started warm            it's dropped, and the rest start cold
    fails, as all do after one hang                  it's dropped, and the trials stop
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from pytest_raceprobe.config.settings import Settings
from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.engine.deaths import Deaths
from pytest_raceprobe.engine.presence import Presence
from pytest_raceprobe.engine.runner import Runner
from pytest_raceprobe.engine.tally import Group, Tally
from pytest_raceprobe.model.attempt import Errand, Purpose
from pytest_raceprobe.model.schedule import NATURAL, Schedule, Tracing
from pytest_raceprobe.model.token import Token

# To drop a real finding is worse than to be late, so these go on past the test's time if need be.
# Six miss a failure that comes every other time once in 64. A quick test can afford more.
_FEWEST_COLD_RUNS, _MOST_COLD_RUNS, _COLD_SECONDS = 6, 30, 10.0
# A failure that has been in this many warm trials, and missed none, is tried cold at once.
_UNBROKEN = 3
# Natural runs that tell whether an exception in a thread is usual. One trial alone can't.
_USUAL_ERROR_RUNS = 4
# Failures in a row are a hang's echoes once luck would give as many less often than this.
_FLUKE = 1e-3
_STREAKS = range(3, 11)


class FixtureWedged(Exception):
    """A hang has left a wider fixture unusable, so no later trial would count."""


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
        self._seen_cold: set[str] = set()  # ids of findings
        self._warm_only: dict[str, str] = {}  # their summaries
        self._warm_trials = self._natural_passes = 0
        self._thread_errors: Counter[str] = Counter()  # in natural runs that passed
        self._checked_errors: set[str] = set()
        self.held_back: list[Outcome] = []  # a hang, and the failures since

    def run(self, schedule: Schedule, errand: Errand) -> Outcome:
        """Run the test until a result comes that can be believed, as far as one run tells."""
        is_control = errand.purpose is Purpose.CONTROL
        # A control stands beside warm runs and enters no rate, so it may be warm too.
        outcome = self._run(replace(schedule, cold=False) if is_control else schedule, errand)
        if outcome.warm and (finding := outcome.finding) is not None:
            is_unproven = errand.purpose is Purpose.RECHECK and finding.id not in self._seen_cold
            if is_control or is_unproven:
                outcome = self._run(replace(schedule, cold=True), errand)
        if errand.purpose is Purpose.TRIAL and self._is_provoked_skip(outcome):
            return self.run(NATURAL, errand._replace(by="natural"))
        self._after_each(outcome, errand)
        return outcome

    def _run(self, schedule: Schedule, errand: Errand) -> Outcome:
        def past_echoes() -> Outcome:
            while self._executor.may_be_echo(outcome := self.runner.run(schedule, errand)):
                pass
            return outcome

        outcome = self._deaths.judged(schedule, past_echoes)
        self._presence.note(outcome)
        if outcome.finding is not None and not outcome.warm:
            self._seen_cold.add(outcome.finding.id)
        elif outcome.finding is None and outcome.ran and not schedule.provoked:
            self._note_thread_errors(outcome)
        return outcome

    def _is_provoked_skip(self, outcome: Outcome) -> bool:
        """A skip that only a pause brings on, as for a machine that's "too slow", ends nothing."""
        is_skip = outcome.result.skipped is not None and outcome.finding is None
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
        return outcome.finding is not None and self._presence.is_the_cause(outcome)

    def count(self, outcome: Outcome) -> None:
        """Add a trial to the tally, unless it has to be held back. Raises FixtureWedged."""
        self._warm_trials += outcome.schedule.provoked and outcome.warm > 0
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
            for _ in range(_USUAL_ERROR_RUNS):
                self.run(NATURAL, Errand(Purpose.CHECK, "usual exceptions"))
        self._tally.tolerate(self._usual_errors)
        if trial.warm and trial.finding is not None:
            self.drop_warm_failures(only_unbroken=True)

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
        raise FixtureWedged(
            f"trials stopped: after the hang in trial {tally.trials + 1}, the next {later} "
            "all failed, so it has wedged a wider fixture or its threads or processes. Those "
            f"{later} aren't counted. Give that fixture function scope to go on past a hang"
        )

    def _unconfirmed(self) -> list[Group]:
        """List the failures that came only warm, each before the others that have its cause."""
        groups = [one for key, one in self._tally.groups.items() if key not in self._seen_cold]
        return sorted(filter(self._tally.fails, groups), key=lambda one: one.same_as is not None)

    def drop_warm_failures(self, *, only_unbroken: bool = False) -> bool:
        """Take out of the tally what shows only warm. Returns whether there was any."""
        dropped = len(self._warm_only)
        for group in self._unconfirmed():
            key = group.finding.id
            is_due = not only_unbroken or group.count == self._warm_trials == _UNBROKEN
            if not is_due or key in self._seen_cold:
                continue
            fails = group.same_as in self._seen_cold or self._fails_cold(group)
            if fails:
                self._seen_cold.add(key)
            elif fails is not None:
                self._tally.void(key)
                self._warm_only[key] = group.finding.summary
                self._executor.end_templates(for_good=True)
        return len(self._warm_only) > dropped

    def _fails_cold(self, group: Group) -> bool | None:
        """Whether it, or any failure that is new, comes cold. None if no run could have shown it.

        One bug may fail in another way when cold.
        """
        known, began, was_tried = set(self._seen_cold), self._executor.now(), False
        for runs, schedule in enumerate(_best_chances(group), 1):
            outcome = self.run(replace(schedule, cold=True), Errand(Purpose.CONFIRM, "confirm"))
            is_new = outcome.finding is not None and outcome.finding.id not in known
            if is_new and (group.is_timing or not outcome.timer):
                return True
            # A pause that ran out of time hasn't brought about its order, and so refutes nothing.
            waits = (wait for wait in outcome.evidence.trace.waits if wait.rule is not None)
            was_tried |= all(wait.ending != "budget" for wait in waits)
            is_enough = runs >= _FEWEST_COLD_RUNS and self._executor.now() > began + _COLD_SECONDS
            if is_enough or runs == _MOST_COLD_RUNS:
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
            if key not in self._seen_cold
        ]
        notes += [
            f"{group.finding.summary} came with children started warm, and couldn't be tried cold "
            "in time: see whether it stays under --race-no-warm"
            for group in self._unconfirmed()
        ]
        return notes + self._presence.notes


def _best_chances(group: Group) -> Iterator[Schedule]:
    schedules = [sample.seeded_schedule for sample in group.samples]
    if (replay := group.finding.replay) is not None:
        schedules[:0] = [Token.decode(replay.token).schedule] * 2
    return itertools.cycle(schedules)
