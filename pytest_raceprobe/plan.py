"""Sites, and the plan that says where one trial pauses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pytest_raceprobe.agent.source import LABEL, RETURN
from pytest_raceprobe.model.pause import Pause

_SEPARATOR = "::"


class Place(NamedTuple):
    """The moment before a line, a function's RETURN, or a LABEL (named in `function`)."""

    module: str
    function: str
    line: int


class Site(NamedTuple):
    actor: str
    place: Place
    visit: int


@dataclass(frozen=True)
class Hold:
    """A pause by line number, which holds only while the source stays as it is."""

    actor: str
    place: Place
    visit: int | None
    ms: float
    until: Place | None = None
    on: str = "host"
    quiet_ms: float = 0.0  # if set, it ends once the others have been idle for this long


class Dense(NamedTuple):
    """Sleeps all over the test's own code: the chance at each site, and a log-uniform length."""

    chance: float
    shortest_ms: float
    longest_ms: float
    patience_ms: float = 0.0  # each may last this much longer while the others are busy


@dataclass(frozen=True)
class Plan:
    provoked: bool = True
    holds: tuple[Hold, ...] = ()
    pinned: tuple[Pause, ...] = ()
    dense: Dense | None = None
    seed: int = 0
    survey: bool = False  # record the sites
    watch: bool = False  # record, too, where the actors waited or worked
    switch_interval: float | None = None
    one_cpu: bool = False

    def orders(self, own: Sequence[str], focus: Sequence[str], budget: float) -> dict[str, Any]:
        """The plan as the agent reads it: builtin types only."""
        rules: list[tuple[Any, ...]] = [
            (
                p.actor.removesuffix("#1"),
                _parse(p.at),
                p.visit,
                p.ms,
                p.until and _parse(p.until),
                p.on,
                0,
            )
            for p in self.pinned
        ]
        rules += [
            (h.actor, tuple(h.place), h.visit, h.ms, h.until and tuple(h.until), h.on, h.quiet_ms)
            for h in self.holds
        ]
        names_lines = any(where and where[2] != LABEL for rule in rules for where in rule[1:5:3])
        return {
            "provoked": self.provoked,
            "traced": bool(names_lines or self.dense or self.survey),
            "rules": rules,
            "dense": self.dense and tuple(self.dense),
            "seed": self.seed,
            "survey": self.survey,
            "watch": self.watch,
            "switch_interval": self.switch_interval,
            "one_cpu": self.one_cpu,
            "own": list(own),
            "focus": list(focus),
            "budget": budget,
        }


NATURAL = Plan(provoked=False)


def _parse(at: str) -> tuple[str, str, int | str]:
    parts = at.split(_SEPARATOR, 2)
    if len(parts) < 3:
        return "", at, LABEL
    text = parts[2].strip()
    return parts[0], parts[1], RETURN if text == "<return>" else text


def spell(place: Place, line_spelling: str) -> str:
    if place.line == LABEL:
        return place.function
    return _SEPARATOR.join((place.module, place.function, line_spelling))
