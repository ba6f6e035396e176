"""The probe that this process is under, if any."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pytest_raceprobe.agent.participant import Participant

probe: Participant | None = None


def jitter(label: str) -> None:
    """A place to pause, chosen by hand. Outside a provoked trial it does nothing."""
    current = probe
    if current is not None:
        current.at_label(str(label))
