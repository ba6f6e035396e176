"""Keeps a hang that has wedged what the trials share from being counted again in each of them."""

from pytest_raceprobe.config.settings import Settings
from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.engine.executor import Executor, TrialsMustStop
from pytest_raceprobe.engine.tally import Tally
from pytest_raceprobe.experiment.compare import runs_to_rule_out

# Failures in a row are a hang's echoes once luck would give as many less often than this.
_FLUKE = 1e-3
_FEWEST_ECHOES, _MOST_ECHOES = 2, 9


class HeldBack:
    """Adds trials to the tally, but holds a hang and the failures after it until one passes."""

    def __init__(
        self, tally: Tally, executor: Executor, settings: Settings, *, has_wide_fixtures: bool
    ) -> None:
        self._tally, self._executor = tally, executor
        self._may_wedge = (
            has_wide_fixtures and settings.jitter != "pinned" and not settings.stop_after
        )
        self.trials: list[Outcome] = []

    def add(self, outcome: Outcome) -> None:
        """Raises TrialsMustStop."""
        if self.trials and outcome.finding is not None:
            self._extend(outcome)
            return
        self.release()
        shares_state = self._executor.has_older_actors or self._executor.left_stuck_threads
        if outcome.hung and self._may_wedge and shares_state:
            self.trials.append(outcome)
        else:
            self._tally.add(outcome)

    def release(self) -> None:
        streak, self.trials = self.trials, []
        for outcome in streak:
            self._tally.add(outcome)

    def _extend(self, outcome: Outcome) -> None:
        tally, streak = self._tally, self.trials
        streak.append(outcome)
        passing_rate = 1 - (tally.failures + 1) / (tally.trials + 2)
        later = len(streak) - 1
        if later < min(_MOST_ECHOES, max(_FEWEST_ECHOES, runs_to_rule_out(passing_rate, _FLUKE))):
            return
        has_changed = len({one.failure for one in streak}) > 1 or tally.trials > tally.failures
        if not (has_changed or self._executor.has_older_actors):
            self.release()  # a test that simply hangs every time
            return
        del streak[1:]
        raise TrialsMustStop(
            f"trials stopped: after the hang in trial {tally.trials + 1}, the next {later} "
            "all failed, so it has wedged a wider fixture or its threads or processes. Those "
            f"{later} aren't counted. Give that fixture function scope to go on past a hang"
        )
