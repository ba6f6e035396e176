"""What a kind of condition is, inside a process."""

from __future__ import annotations

import sys

from pytest_raceprobe.agent.postmortem import stack_frames
from pytest_raceprobe.agent.shared_state import now

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pytest_raceprobe.agent.participant import Participant


class Condition:
    """One kind, in one process of one trial."""

    kind: str  # its key in the schedule's conditions

    def __init__(self, probe: Participant) -> None:
        self.probe = probe
        self.value: Any = probe.conditions.get(self.kind)

    def begin(self, *, is_fork: bool) -> None:
        """As the process takes up its part, and again in a forked child."""

    def attach(self) -> None:
        """Install hooks, in `probe.patches`."""

    def finish(self) -> None:
        """As the process leaves the trial."""

    def record(self, kind: str, resource: str) -> None:
        """A fault that strikes this thread, here."""
        with self.probe.unobserved() as actor:
            frames = stack_frames(sys._getframe())
            self.probe.log.write(("fault", now(), kind, actor, resource, frames))
