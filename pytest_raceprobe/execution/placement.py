"""Decides where each run of a test happens: in pytest's own process, or in a copy of it.

With `isolate="auto"`, a test of 300 trials goes like this:

1. Its wider fixtures are set up, and a snapshot of the process is taken.
2. Its first trial runs in pytest, as it would without us. That shows whether a thread or process
   that a copy lacks takes part. If one does, all its runs stay in place.
3. Provoked trials and all experiments run in copies. Until one has passed, a failure may come of
   being in a copy, so it's tried without pauses. If it always comes, all runs stay in place.
4. Its second natural trial runs in a copy of pytest as it is by then. So a test that can't run
   twice shows that where it does no harm.
5. Later natural trials run in pytest, until one has failed. Then they move to copies too.
"""

import sys
from dataclasses import replace
from typing import Literal, Protocol

from pytest_raceprobe.agent.adapters.torch import cuda
from pytest_raceprobe.diagnose.outcome import Outcome, RunInterrupted
from pytest_raceprobe.execution.copies.older_threads import OlderThreads
from pytest_raceprobe.execution.copies.running import Copies
from pytest_raceprobe.execution.subject import Copyable
from pytest_raceprobe.experiment.compare import runs_to_rule_out
from pytest_raceprobe.model.schedule import NATURAL, Schedule
from pytest_raceprobe.processes.warm.fork_safety import fork_breaks_cuda
from pytest_raceprobe.system import kernel
from pytest_raceprobe.system.clock import now

# Which trials are to run in copies. With "replays", natural trials are plain repetition.
Wish = Literal["all", "provoked", "replays"]

# A slow test is let off with fewer runs, since a mistake only keeps it in place.
_MOST_CONTROLS, _FEWEST_CONTROLS, _CONTROL_SECONDS = runs_to_rule_out(0.5) - 1, 2, 3.0
_CUDA = "CUDA is in use, and doesn't work in a fork"


class Runs(Protocol):
    """The executor's ways to run the test."""

    def set_up(self) -> Outcome | None:
        """Bring the wider fixtures up in this process. Return the outcome if they won't come."""

    def may_be_echo(self, outcome: Outcome) -> bool:
        """Every outcome in this process must come here, as older processes are learned from it."""

    def run_here(self, schedule: Schedule, is_counted: bool) -> Outcome: ...

    def run_in_copy(self, schedule: Schedule, is_counted: bool) -> Outcome: ...


class Placement:
    """For one test."""

    def __init__(self, test: Copyable, copies: Copies, wish: Wish, runs: Runs) -> None:
        self._test, self._copies, self._wish = test, copies, wish
        self._set_up, self._run_here = runs.set_up, runs.run_here
        self._run_in_copy, self._may_be_echo = runs.run_in_copy, runs.may_be_echo
        self.why_in_place: str | None = None
        if wish != "all" and not kernel.IS_AVAILABLE:
            self.why_in_place = "only on Linux is it safe to copy a process"
        self._older_threads: OlderThreads | None = None
        self._seen_here: set[str | None] = set()  # how runs have ended in pytest's own process
        self._has_passed = {"cold": False, "warm": False}  # in each kind of copy
        self._has_run_twice = self._has_moved = self._has_left_actors = False

    def run(self, schedule: Schedule, is_counted: bool) -> Outcome:
        is_natural_trial = is_counted and not schedule.provoked
        if self.why_in_place or (is_natural_trial and self._wish == "replays"):
            return self._run_here(schedule, is_counted)
        if not self._copies.has_snapshot or self._test.has_changed():
            trouble = self._take_snapshot()
            return trouble or self.run(schedule, is_counted)
        if self._wish == "all":
            return self._run_in_faithful_copy(schedule, is_counted)
        if not self._seen_here and is_natural_trial:
            return self._run_first(schedule, is_counted)
        if not self._seen_here and self._may_share_with_others():
            # A replay has no natural trial to show what takes part, or for later tests to build on.
            first = self._run_first_uncounted()
            return first if first.result.is_cut_short else self.run(schedule, is_counted)
        if not is_natural_trial or self._has_moved:
            return self._run_in_faithful_copy(schedule, is_counted)
        run = self._run_here if self._has_run_twice else self._run_second
        self._has_run_twice = True
        outcome = run(schedule, is_counted)
        self._has_moved = outcome.finding is not None
        return outcome

    def _may_share_with_others(self) -> bool:
        return bool(self._older_threads) or self._test.has_company()

    def _run_second(self, schedule: Schedule, is_counted: bool) -> Outcome:
        """Where the first has left what a copy would lack, one copy runs the test twice instead."""
        twice = replace(schedule, earlier_runs=1)
        if self._has_left_actors:
            return self._run_in_faithful_copy(twice, is_counted)
        second = self._run_in_copy_of_now(schedule, is_counted)
        if _ending(second) is None or second.result.interrupt:
            return second
        again = self._run_in_faithful_copy(twice, is_counted)
        if _ending(again) is not None:
            return again
        is_of_the_copy = _ending(self._run_in_copy_of_now(schedule, False)) == _ending(second)
        return again if is_of_the_copy else second

    def _run_in_copy_of_now(self, schedule: Schedule, is_counted: bool) -> Outcome:
        with self._copies.of_the_present():
            return replace(self._run_in_copy(schedule, is_counted), earlier_runs=1)

    def _take_snapshot(self) -> Outcome | None:
        self._copies.close()
        if self._wish != "all" and (obstacle := self._test.obstacle()):
            self._stay_in_place(obstacle)
        elif (trouble := self._set_up()) is not None:
            return trouble
        elif self._wish == "all":
            self._copies.take_snapshot(shares_connections=True)
        elif obstacle := _CUDA if fork_breaks_cuda() else self._test.obstacle():
            self._stay_in_place(obstacle)
        else:
            try:
                self._copies.take_snapshot(shares_connections=False)
            except OSError as error:
                self._stay_in_place(f"the process couldn't be copied ({error})")
            self._older_threads = OlderThreads(self._test.owns)
        return None

    def _run_first(self, schedule: Schedule, is_counted: bool) -> Outcome:
        assert self._older_threads is not None
        imported = set(sys.modules)
        outcome = self._run_here(schedule, is_counted)
        self._seen_here.add(_ending(outcome))
        self._has_moved = outcome.finding is not None
        self._has_left_actors = outcome.has_left_actors
        self._copies.share_imports(name for name in list(sys.modules) if name not in imported)
        # A copy is from before CUDA started, so the test's own forks work there as they did here.
        self._has_moved |= cuda.has_started()
        if name := self._older_threads.one_at_work():
            self._stay_in_place(f"the thread {name} takes part, and a copy wouldn't have it")
        elif obstacle := _CUDA if cuda.may_be_waited_for() else self._test.obstacle():
            self._stay_in_place(obstacle)
        return outcome

    def _run_first_uncounted(self) -> Outcome:
        outcome = self._run_first(NATURAL, is_counted=False)
        self._may_be_echo(outcome)
        return outcome

    def _stay_in_place(self, reason: str) -> None:
        self.why_in_place = self.why_in_place or reason
        self._copies.close()

    def _run_in_faithful_copy(self, schedule: Schedule, is_counted: bool) -> Outcome:
        try:
            outcome = self._run_in_copy(schedule, is_counted)
            if self._test.has_changed():
                return self.run(schedule, is_counted)
            is_warm = self._copies.has_warm_branch and not schedule.cold
            is_ended_by_us = outcome.result.interrupt or outcome.result.is_abandoned
            if is_ended_by_us or self._is_faithful(outcome, is_warm=is_warm):
                return outcome
        except ConnectionError:
            if self._wish == "all":
                raise
            self._stay_in_place("the process from which its copies were made has been killed")
        else:
            if is_warm and not self.why_in_place:
                self._copies.may_warm = False
                self._copies.end_warm_branch()
            else:
                self._stay_in_place(f"it never passes in a copy ({_describe(outcome)})")
        return self.run(replace(schedule, earlier_runs=0), is_counted)

    def _is_faithful(self, outcome: Outcome, *, is_warm: bool) -> bool:
        """Whether the test can end in such a copy as it does in pytest's own process."""
        kind, began = "warm" if is_warm else "cold", now()
        if self._wish == "all" and not is_warm:
            return True  # there's nowhere else to run it
        for controls in range(_MOST_CONTROLS + 1):
            if _ending(outcome) is None or outcome.earlier_runs:
                self._has_passed["cold"] = self._has_passed[kind] = True
            if self._has_passed[kind] or _ending(outcome) in self._seen_here:
                return True
            if controls == 1 and not self._seen_here and self._wish != "all":
                self._run_first_uncounted()
                if self.why_in_place or _ending(outcome) in self._seen_here:
                    return not self.why_in_place
            is_slow = controls >= _FEWEST_CONTROLS and now() > began + _CONTROL_SECONDS
            if is_slow or controls == _MOST_CONTROLS:
                break
            outcome = self._run_in_copy(replace(NATURAL, cold=not is_warm), False)
            if outcome.result.interrupt is not None:
                raise RunInterrupted(outcome.result.interrupt)
        return False


def _ending(outcome: Outcome) -> str | None:
    """Tell one way of not passing from another. None for a pass."""
    if outcome.finding is not None:
        return outcome.finding.id
    return None if outcome.ran else "cut short"


def _describe(outcome: Outcome) -> str:
    result = outcome.result
    reason = result.skipped or result.gave_up or (result.error or "").partition("\n")[0]
    return outcome.finding.summary if outcome.finding else reason
