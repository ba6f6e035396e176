"""What became of pinned pauses, and which replays of an earlier report may be run at all."""

from collections.abc import Sequence

from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.model import sites
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.token import Token
from pytest_raceprobe.report.model import Finding
from pytest_raceprobe.search.timers import is_proof

# By which a replay may overrun its test's time, so that a tight budget still runs the usual ones.
_SLACK_SECONDS = 5.0
_LONGEST_UNASKED_SECONDS = 60.0


class PinRecord:
    """Which pauses were reached, and which orders came about."""

    def __init__(self, pauses: Sequence[Pause]) -> None:
        self._pauses = pauses
        self._are_proofs: dict[int, set[bool]] = {}  # of each rule's waits

    def add(self, outcome: Outcome) -> None:
        trace = outcome.evidence.trace
        for wait in trace.waits:
            if wait.rule is not None and wait.kind != "hand over":
                until = self._pauses[wait.rule].until if wait.rule < len(self._pauses) else None
                self._are_proofs.setdefault(wait.rule, set()).add(is_proof(wait, until, trace))

    def unreached(self) -> tuple[str, ...]:
        return tuple(
            repr(one) for rule, one in enumerate(self._pauses) if rule not in self._are_proofs
        )

    def ruled_out(self) -> tuple[str, ...]:
        """List those whose actor was held every time until nobody else could ever go on."""
        return tuple(
            f"{_awaited(pause)} before {pause.actor} {_held(pause)}"
            for rule, pause in enumerate(self._pauses)
            if pause.is_order and self._are_proofs.get(rule) == {True}
        )


def _awaited(pause: Pause) -> str:
    is_exit = pause.until in sites.ENDINGS
    return f"the exit of {pause.by}" if is_exit else f"`{_text(pause.until or '')}`"


def _held(pause: Pause) -> str:
    moment, line = sites.split_native(pause.at)
    if not moment:
        return f"runs `{_text(line)}`"
    return f"has done the work of `{_text(line)}`" if line else "goes on"


def _text(site: str) -> str:
    return sites.split(site)[2] or site


def refuse_if_unwelcome(
    token: Token, finding: Finding, seconds_left: float, faults: Sequence[str]
) -> None:
    """Raise UsageError for a replay that doesn't fit, or that a history may not run unasked."""
    seconds = sum(pause.ms or 0 for pause in token.pauses if not pause.is_order) / 1000
    if seconds > max(0.0, seconds_left) + _SLACK_SECONDS:
        raise UsageError("its pauses are longer than the time that is left for this test")
    if finding.history is None:
        return
    if "killed" in token.schedule.conditions and "kill" not in faults:
        raise UsageError("it kills a child, which a history may do only under --race-faults=kill")
    if sum(pause.ms or 0 for pause in token.pauses) / 1000 > _LONGEST_UNASKED_SECONDS:
        raise UsageError(
            f"it pauses for over {_LONGEST_UNASKED_SECONDS:g} s, which a history may not do. "
            "Run it with --race-replay"
        )
