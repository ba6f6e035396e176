"""After a test's trials, makes its actors later than they did: for its margin, or its target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pytest_raceprobe.config.settings import Settings
from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.engine.checks import late_target
from pytest_raceprobe.engine.counting import Counting
from pytest_raceprobe.engine.margin import Margins
from pytest_raceprobe.engine.tally import Tally
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.model.trace import Trace
from pytest_raceprobe.report.model import Counts, Finding


@dataclass(frozen=True)
class LatenessSearch:
    """A failure within `max_pause` counts as any other, since the trials could have had it."""

    settings: Settings
    counting: Counting
    tally: Tally
    explain: Callable[[], object]  # whatever is new in the tally

    def for_margin(self, margins: Margins, survey: Trace, deadline: float) -> None:
        if not self.tally.groups:
            margins.probe(survey, deadline)
            self._counts(late_target.least_late(margins.failing_runs))

    def for_target(
        self, survey: Trace, deadline: float, test: str, command: Callable[[str], Sequence[str]]
    ) -> Finding | None:
        """Return the target, if only lateness beyond `max_pause` brings it on."""
        tally, counting = self.tally, self.counting
        has_come = any(group.finding.is_target for group in tally.groups.values())
        if self.settings.target is None or has_come:
            return None
        runs = counting.aim.late = list[Outcome]()
        Margins(counting).probe(survey, deadline)
        run, counting.aim.late = late_target.least_late(runs), None
        if run is None or self._counts(run):
            return None
        token, locator = (
            Token(test, isolate=self.settings.isolate is True),
            counting.runner.executor.locator,
        )
        return late_target.as_finding(
            run, counting.run, locator, token, command, Counts(tally.natural)
        )

    def _counts(self, run: Outcome | None) -> bool:
        """Add a run's failure to the tally, unless it needs more than `max_pause`."""
        if run is None or run.finding is None or run.finding.id in self.tally.groups:
            return True
        if late_target.seconds_late(run) > self.settings.max_pause:
            return False
        if (judged := self.counting.judged(run)).finding and not self.counting.is_our_doing(judged):
            self.tally.add_uncounted(judged, judged.finding)
            self.explain()
            self.counting.drop_shortcut_failures()
        return True
