"""What one trial is made to do: its pauses, what it records, and its conditions."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from typing import Any, Literal, NamedTuple

from pytest_raceprobe.model import sites
from pytest_raceprobe.model.pause import Pause

# "own" is the test's own code. "all" adds the libraries to that, and "native" the native threads.
Recording = Literal["nothing", "own", "all", "native"]
ConditionValue = int | dict[str, int] | list[Any]
# The conditions that every run has, whether or not its schedule says which.
SEED_KINDS = ("hash_seed", "random_seed")
_OF_ONE_RUN = (
    "provoked",
    "cold",
    "disarmed",
    "is_narrow",
    "is_shallow",
    "earlier_runs",
    "spinning",
    "real_time",
    "needs_clock",
    "outwaits",
    "most_work",
    "real_budget",
    "eased",
)


class Tracing(IntEnum):
    """How much of the code a run traces."""

    NONE = 0
    NAMED = 1  # the functions that its pauses name
    OWN = 2
    ALL = 3
    NATIVE = 4  # another process follows the native threads, as a debugger would


def _names_a_line(pause: Pause) -> bool:
    return any(sites.split(site)[2] for site in (pause.at, pause.until) if site)


class Scatter(NamedTuple):
    """Pauses all over the test's own code, drawn from the seed: sleeps, or if 0 ms, giving way."""

    chance: float
    shortest_ms: float = 0.0
    longest_ms: float = 0.0
    actor: str = "*"
    seed: int = 0


@dataclass(frozen=True)
class Schedule:
    """The rules of one trial, and its conditions."""

    pauses: tuple[Pause, ...] = ()
    scatter: Scatter | None = None
    records: Recording = "own"
    switch_interval: float | None = None
    one_cpu: bool = False
    # An actor in a timed wait can still go on if it wakes within this many seconds of a pause's
    # start. None suits a pinned pause, which knows nothing of the test.
    patience: float | None = None
    conditions: Mapping[str, ConditionValue] = field(default_factory=dict)  # by kind, as reported
    budget: float | None = None  # seconds for all its pauses; None for as much as is allowed
    provoked: bool = True
    cold: bool = False  # its children start as they would without us
    disarmed: bool = False  # it's traced as for its pauses, but nobody is held
    is_narrow: bool = False  # "own" is the test's file alone, since the project's code is much
    spinning: tuple[str, ...] = ()  # functions that are traced, so that their loops let time pass
    is_shallow: bool = False  # "all" leaves out the packages that are searched last
    earlier_runs: int = 0  # so many natural runs come first, in the same copy of pytest's process
    real_time: bool = False  # it doesn't use the trial clock
    needs_clock: bool = False  # it does, though the test's other runs no longer may
    outwaits: float = 0.0  # a pinned pause waits out a sleep of up to this, beyond its budget
    # Seconds of CPU. A thread of another process that uses more in one pause is only spinning.
    most_work: float | None = None
    real_budget: float | None = None  # a sleep ends after this much time that wasn't skipped
    # The time that we take isn't charged to these threads' clocks, nor to timers with these keys.
    eased: tuple[str, ...] = ()

    def portable(self) -> "Schedule":
        """Return it without what concerns one run alone, as a token holds it."""
        plain = Schedule()
        return replace(self, **{name: getattr(plain, name) for name in _OF_ONE_RUN})

    @property
    def takes_turns(self) -> bool:
        """Whether each process runs one thread at a time. Sleeps leave the others as they are."""
        if self.disarmed:
            return False
        if self.scatter is not None:
            return not self.scatter.shortest_ms
        if self.pauses:
            return any(pause.ms is None for pause in self.pauses)
        return self.records == "all"

    @property
    def tracing(self) -> Tracing:
        if not self.provoked:
            return Tracing.NONE
        if self.records == "native" or any(pause.is_native for pause in self.pauses):
            return Tracing.NATIVE
        if self.records != "nothing" or self.scatter is not None:
            return Tracing.ALL if self.records == "all" else Tracing.OWN
        return Tracing.NAMED if any(map(_names_a_line, self.pauses)) else Tracing.NONE

    def tracing_at_most(self, most: Tracing) -> "Schedule":
        if self.tracing <= most:
            return self
        if self.tracing is Tracing.NATIVE:
            pauses = tuple(pause for pause in self.pauses if not pause.is_native)
            records = "own" if self.records == "native" else self.records
            return replace(self, pauses=pauses, records=records).tracing_at_most(most)
        if most is Tracing.OWN:
            return replace(self, records="own")
        pauses = tuple(one for one in self.pauses if most or not _names_a_line(one))
        return replace(self, pauses=pauses, scatter=None, records="nothing")

    def control(self) -> "Schedule":
        """Return the schedule that traces as this one does, and provokes nothing."""
        if not self.tracing:
            return NATURAL
        return Schedule(self.pauses, self.scatter, self.records, disarmed=True)

    def plain(self) -> dict[str, Any]:
        """In builtin types, to cross into another process or a token. Defaults are left out."""
        default = Schedule()
        data = {
            one.name: value
            for one in fields(self)
            if (value := getattr(self, one.name)) != getattr(default, one.name)
        }
        data["pauses"] = [pause.given() for pause in self.pauses]
        if self.scatter:
            data["scatter"] = list(self.scatter)
        return data

    @classmethod
    def from_plain(cls, data: Mapping[str, Any]) -> "Schedule":
        pauses = tuple(Pause(**one) for one in data["pauses"])
        scatter = Scatter(*data["scatter"]) if "scatter" in data else None
        return cls(**{**data, "pauses": pauses, "scatter": scatter})


NATURAL = Schedule(records="nothing", provoked=False, cold=True, real_time=True)
WARM_NATURAL = replace(NATURAL, cold=False)
