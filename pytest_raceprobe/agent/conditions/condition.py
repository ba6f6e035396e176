"""What a kind of condition is, inside a process."""

from __future__ import annotations

import sys

from pytest_raceprobe.model.records import FaultStruck
from pytest_raceprobe.system.clock import trace_time
from pytest_raceprobe.system.source import stack_frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pytest_raceprobe.agent.session.participant import Participant


class Condition:
    """One kind, in one process of one trial."""

    kind: str  # its key in the schedule's conditions

    def __init__(self, probe: Participant) -> None:
        self.probe = probe

    @property
    def value(self) -> Any:
        return self.probe.conditions.get(self.kind)

    def begin(self, *, is_fork: bool) -> None:
        """Set it up as the process joins, and again in a forked child."""

    def attach(self) -> None:
        """Install hooks, in `probe.patches`."""

    def finish(self) -> None:
        """Take it down as the process leaves the trial."""

    def record(self, kind: str, resource: str) -> None:
        """Record a fault that strikes this thread, here."""
        with self.probe.unobserved() as actor:
            frames = stack_frames(sys._getframe())
            self.probe.log.write(FaultStruck(trace_time(), kind, actor, resource, frames))
