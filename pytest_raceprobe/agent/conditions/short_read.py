"""Has a stream socket or a pipe give fewer bytes than it could, as the kernel may."""

from __future__ import annotations

from pytest_raceprobe.agent.conditions.condition import Condition


class ShortRead(Condition):
    """Only a trial that has this condition imports what it takes."""

    kind = "short_read"

    def attach(self) -> None:
        if self.value is not None:
            from pytest_raceprobe.agent.conditions.stream_reads import StreamReads

            StreamReads(self).attach()
