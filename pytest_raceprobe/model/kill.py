"""The value of the condition `killed`."""

from typing import Any, NamedTuple

from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.trace import Place

_MOST_CONTROLS = 8


class Kill(NamedTuple):
    """Where a child dies, what it holds there, and where it could die and hold nothing."""

    actor: str  # a glob
    holding: str
    at: Place
    controls: tuple[Place, ...] = ()

    @property
    def trigger(self) -> Pause:
        return Pause(actor=self.actor, at=self.at.site, visit=self.at.visit, ms=0)

    def plain(self) -> list[Any]:
        return [self.actor, self.holding, *map(list, (self.at, *self.controls))]

    @classmethod
    def from_plain(cls, value: Any) -> "Kill":
        """Raises UsageError, ValueError or TypeError for what `plain` didn't make."""
        actor, holding, *pairs = value
        if not isinstance(holding, str) or len(pairs) > 1 + _MOST_CONTROLS:
            raise ValueError("not a kill")
        checked = [Pause(actor=actor, at=site, visit=visit, ms=0) for site, visit in pairs]
        at, *controls = (Place(one.at, one.visit or 1) for one in checked)
        return cls(actor, holding, at, tuple(controls))
