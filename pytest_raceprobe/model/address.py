"""How a process is told which trial to join, and as whom."""

from __future__ import annotations

from pytest_raceprobe.model.record import Record

NO_TRIAL = 0  # as an epoch
# A process's role: a plain child, a rank whose ending `ranks` judges, or a child that was given an
# exact environment and so mustn't see our variables.
CHILD, RANK, HIDDEN = "child", "rank", "hidden"


class Address(Record):
    """All that a process needs to join a trial. It travels as text."""

    epoch: int
    role: str  # with NO_TRIAL, the name of the fixture that owns the process
    parents_rank: str
    name: str
    root: str  # the run's folder

    def __str__(self) -> str:
        fields = (str(self.epoch), self.role, self.parents_rank, self.name)
        return "|".join([*(field.replace("|", "_") for field in fields), self.root])


def parse(text: str) -> Address | None:
    """Read an address. Returns None for a text that is none, or is cut short before its folder."""
    epoch, *rest = text.split("|", 4)
    return Address(int(epoch), *rest) if epoch.isdecimal() and len(rest) == 4 else None
