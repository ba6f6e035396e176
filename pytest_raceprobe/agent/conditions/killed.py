"""Has one of the test's own children die of SIGKILL, at one site."""

from __future__ import annotations

from _signal import SIGKILL  # type: ignore[import-not-found]

from pytest_raceprobe.agent.conditions.condition import Condition
from pytest_raceprobe.system.unpatched import os


class Killed(Condition):
    """The child sends the signal itself, so no other process can be struck."""

    kind = "killed"

    def strike(self, holding: str) -> None:
        """Kill this process, if the trial started it."""
        if self.probe.is_new and self.probe.process != "main":
            self.record("killed", holding)
            os.kill(os.getpid(), SIGKILL)
