"""What became of pinned pauses: in a pinned test, and in the replays of an earlier report."""

from collections.abc import Sequence

from pytest_raceprobe.agent.shared_state import now
from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.engine.runner import Runner
from pytest_raceprobe.explain.confirmation import MOST_RUNS
from pytest_raceprobe.model import sites
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.report.model import Finding, Recheck

# A slow replay that has failed this often, and never passed, needs no more runs.
_DECISIVE, _PATIENT_SECONDS = 5, 10.0


class PinRecord:
    """Which pauses were reached, and which orders came about."""

    def __init__(self, pauses: Sequence[Pause]) -> None:
        self._pauses = pauses
        self._endings: dict[int, set[str]] = {}

    def add(self, outcome: Outcome) -> None:
        for wait in outcome.evidence.trace.waits:
            if wait.rule is not None and wait.kind != "hand over":
                self._endings.setdefault(wait.rule, set()).add(wait.ending)

    def unreached(self) -> tuple[str, ...]:
        return tuple(
            repr(one) for rule, one in enumerate(self._pauses) if rule not in self._endings
        )

    def ruled_out(self) -> tuple[str, ...]:
        """Those whose actor was held every time until nobody else could go on."""
        return tuple(
            f"`{_text(pause.until or '')}` before {pause.actor} runs `{_text(pause.at)}`"
            for rule, pause in enumerate(self._pauses)
            if pause.is_order and self._endings.get(rule) == {"idle"}
        )


def _text(site: str) -> str:
    return sites.split(site)[2] or site


def recheck(finding: Finding, runner: Runner) -> Recheck | None:
    """None if the test didn't run."""
    assert finding.replay is not None
    token = Token.decode(finding.replay.token)
    record, limit = PinRecord(token.pauses), runner.executor.limit
    fixed, limit.fixed = limit.fixed, limit.fixed or token.timeout
    runs, began = 0, now()
    failures: list[Finding] = []
    try:
        while runs < MOST_RUNS:
            if runs == len(failures) >= _DECISIVE and now() > began + _PATIENT_SECONDS:
                break
            outcome = runner.run(token.schedule, "recheck")
            if not outcome.ran and not runs:
                return None
            runs += 1
            record.add(outcome)
            failures += [outcome.finding] if outcome.finding and not outcome.timer else []
    finally:
        limit.fixed = fixed
    is_expected = all(failure.expected for failure in failures)
    is_reached = not record.unreached()
    return Recheck(
        finding.summary, finding.replay.token, runs, len(failures), is_reached, is_expected
    )
