"""The rules that keep warm starts from changing what a test means."""

import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from pytest_raceprobe.agent.shared_state import now
from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.engine.tally import Group, Tally
from pytest_raceprobe.execution.workspace import Workspace
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.seeds import NATURAL_EVERY
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.settings import Settings
from pytest_raceprobe.warm.starts import WarmStarts

# To drop a real finding is worse than to be late, so these go on past the test's time if need be.
# Six miss a failure that comes every other time once in 64. A quick test can afford more.
_FEWEST_COLD_RUNS, _MOST_COLD_RUNS, _COLD_SECONDS = 6, 30, 10.0
# One that has been in this many warm trials, and missed none, is tried cold at once.
_UNBROKEN = 3
_MOST_REASONS = 3


class Warming:
    """Decides which of a test's runs are warm, and believes no finding until it has come cold."""

    def __init__(
        self, workspace: Workspace, own_files: Collection[str], settings: Settings
    ) -> None:
        self._starts = WarmStarts(workspace, own_files) if settings.warm else None
        self._timing_fails = settings.timing == "fail"
        self._seen_cold: set[str] = set()  # ids of findings
        self._reasons: set[str] = set()
        self._dropped: dict[str, str] = {}  # their summaries
        self._is_paying = False  # the latest provoked trial was warm
        self._warm_trials = 0
        self._natural_seconds = self._all_seconds = self._latest_natural_seconds = 0.0

    def close(self) -> None:
        if self._starts is not None:
            self._starts.close()
        self._starts, self._is_paying = None, False

    def is_natural(self, by_count: bool) -> bool:
        """Of the next trial. Beside warm ones, natural trials get their share of the time."""
        if not self._is_paying:
            return by_count
        ahead = self._latest_natural_seconds / 2
        return NATURAL_EVERY * (self._natural_seconds + ahead) <= self._all_seconds + ahead

    def run(
        self, execute: Callable[[], Outcome], schedule: Schedule, origin: str, *, is_counted: bool
    ) -> Outcome:
        began = now()
        # A control stands beside warm runs, and enters no rate.
        outcome = self._run(execute, warm=origin == "control" or not schedule.cold)
        if outcome.warm and (finding := outcome.finding) is not None:
            is_unproven = origin == "recheck" and finding.id not in self._seen_cold
            if origin == "control" or is_unproven:
                outcome = self._run(execute, warm=False)
        if is_counted:
            self._count(outcome, now() - began - outcome.suspended)
        return outcome

    def _run(self, execute: Callable[[], Outcome], *, warm: bool) -> Outcome:
        if self._starts is None:
            outcome = execute()
        else:
            if warm:
                self._starts.prepare()
            with self._starts.trial(warm=warm) as seen:
                outcome = execute()
            self._reasons |= seen.reasons
            if outcome.finding is None:
                self._starts.forget_hash_seeds()
            outcome = replace(outcome, warm=seen.warm) if seen.warm else outcome
        if outcome.finding is not None and not outcome.warm:
            self._seen_cold.add(outcome.finding.id)
        return outcome

    def _count(self, outcome: Outcome, seconds: float) -> None:
        self._all_seconds += seconds
        if outcome.schedule.provoked:
            self._is_paying = outcome.warm > 0
            self._warm_trials += self._is_paying
        else:
            self._natural_seconds += seconds
            self._latest_natural_seconds = seconds

    def unconfirmed(self, tally: Tally) -> list[Group]:
        """Of those that fail the test, each before the others that have its cause."""
        groups = [group for key, group in tally.groups.items() if key not in self._seen_cold]
        groups = [group for group in groups if self._timing_fails or not group.is_timing]
        return sorted(groups, key=lambda group: group.same_as is not None)

    def confirm(
        self, tally: Tally, run: Callable[[Schedule, str], Outcome], *, only_unbroken: bool = False
    ) -> bool:
        """Takes out of the tally what shows only warm, and returns whether there was any."""
        dropped = len(self._dropped)
        for group in self.unconfirmed(tally):
            key = group.finding.id
            is_due = not only_unbroken or group.count == self._warm_trials == _UNBROKEN
            if not is_due or key in self._seen_cold:
                continue
            if group.same_as in self._seen_cold or self._fails_cold(group, run):
                self._seen_cold.add(key)
                continue
            tally.void(key)
            self._dropped[key] = group.finding.summary
            self.close()
        return len(self._dropped) > dropped

    def _fails_cold(self, group: Group, run: Callable[[Schedule, str], Outcome]) -> bool:
        """One bug may fail in another way when cold, so any failure that's new will do."""
        known, began = set(self._seen_cold), now()
        for runs, schedule in enumerate(_best_chances(group), 1):
            outcome = run(replace(schedule, cold=True), "confirm")
            is_new = outcome.finding is not None and outcome.finding.id not in known
            if is_new and (group.is_timing or not outcome.timer):
                return True
            is_enough = runs >= _FEWEST_COLD_RUNS and now() > began + _COLD_SECONDS
            if is_enough or runs == _MOST_COLD_RUNS:
                break
        return False

    def notes(self, tally: Tally) -> list[str]:
        notes = [
            f"{summary} showed only when children were started warm, so it's raceprobe's doing. "
            "Those trials aren't counted, and the rest were started cold"
            for key, summary in self._dropped.items()
            if key not in self._seen_cold
        ]
        notes += [
            f"{group.finding.summary} came with children started warm, and the run ended before "
            "it was tried cold: see whether it stays under --race-no-warm"
            for group in self.unconfirmed(tally)
        ]
        reasons = sorted(self._reasons)[:_MOST_REASONS]
        return notes + [f"a child was started cold: {reason}" for reason in reasons]


def _best_chances(group: Group) -> Iterator[Schedule]:
    schedules = [sample.seeded_schedule for sample in group.samples]
    if (replay := group.finding.replay) is not None:
        schedules[:0] = [Token.decode(replay.token).schedule] * 2
    return itertools.cycle(schedules)
