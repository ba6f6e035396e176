"""The kinds of cause that a finding can have. `report/text/causes.py` puts them into words.

Places are already spelled as a user would write them, such as "test_store.py:21".
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from pytest_raceprobe.model.trace import Mode, Verb
from pytest_raceprobe.report.model import ConditionKind, Counts, Margin, OutlastedTimer


@dataclass(frozen=True)
class Use:
    """What one actor does to a resource."""

    actor: str
    mode: Mode
    verb: Verb = Verb.PLAIN
    method: str = ""


@dataclass(frozen=True)
class RankAhead:
    """One rank got ahead of another, or of a call that it serves."""

    ahead: str
    behind: str
    how: Literal["plainly", "left the call", "left its callers", "called early"] = "plainly"
    call: str = ""


@dataclass(frozen=True)
class Order:
    """Two uses of one resource, in an order that no passing run had."""

    first: Use
    second: Use
    resource: str
    is_variable: bool = False  # and not a file, a queue or the like
    is_half_done: bool = False  # the second had begun
    # The second's actor had used the resource just before, and the first came in between.
    interrupted: Use | None = None
    is_only_between: bool = False  # passing runs have the two in this order, but not all three
    ranks: RankAhead | None = None


@dataclass(frozen=True)
class Late:
    """An actor that came late to a line, where no order of two uses can be shown."""

    actor: str
    place: str
    to: Literal["reach", "resume", "retake a lock", "reply", "run on the GPU"] = "reach"
    call: str = ""  # to which it has yet to reply
    other: str = ""  # who went on without it, and where
    other_place: str = ""
    ranks: RankAhead | None = None


@dataclass(frozen=True)
class LateNative:
    """A thread of native code is still at a line's work when another actor goes on, or exits."""

    thread: str
    state: Literal["starting", "woken", "at work"]
    work: str  # the place that set it off, if that is known
    other: str
    other_place: str = ""
    exits: bool = False


@dataclass(frozen=True)
class EarlyExit:
    """A process is gone before another actor has done with it."""

    process: str
    actor: str
    place: str


@dataclass(frozen=True)
class EarlyUse:
    """An actor goes on before its asynchronous collective has finished."""

    actor: str
    resource: str | None


@dataclass(frozen=True)
class LockWait:
    """An actor that is stuck at a lock. `holder` is None if it holds that itself."""

    actor: str
    place: str
    lock: str
    holder: str | None
    taken_at: str


@dataclass(frozen=True)
class Deadlock:
    """Who waits for whose lock."""

    waits: tuple[LockWait, ...]
    is_cycle: bool


@dataclass(frozen=True)
class Outlasted:
    """A sleep, a limit or a reading of the clock that an actor was too late for."""

    timer: OutlastedTimer
    late: Margin
    is_timing: bool
    shared: str | None = None  # a resource that the two go on to use with no lock
    is_native: bool = False  # the late one is a native thread, and its place set off its work


@dataclass(frozen=True)
class TooLate:
    """So much lateness fails the test, by a timer that couldn't be seen."""

    late: Margin


@dataclass(frozen=True)
class UnderCondition:
    """A seed or a fault decides it."""

    kind: ConditionKind
    actor: str = ""
    resource: str = ""


@dataclass(frozen=True)
class PortInUse:
    """The failure says that a port was taken, and no fault of ours had done that."""

    was_fault_tried: bool


@dataclass(frozen=True)
class EarlierRuns:
    """It fails once the test has run so many times in its process."""

    runs: int


@dataclass(frozen=True)
class Always:
    """It failed in every run, whatever the order."""

    runs: int


class Doubt(Enum):
    """Why no cause is known."""

    NO_TIME = auto()
    ALONE = auto()  # there was no second actor
    NOT_REPRODUCED = auto()
    NO_DIFFERENCE = auto()  # pauses were shown to make none
    UNDECIDED = auto()


@dataclass(frozen=True)
class Unknown:
    """No cause was confirmed. The counts are those of the best schedule that was tried."""

    doubt: Doubt
    limit: str = ""  # the setting whose time ran out, if one did
    replay: Counts = field(default_factory=Counts)
    control: Counts = field(default_factory=Counts)


Told = (
    Order | Late | LateNative | EarlyExit | EarlyUse | Deadlock
)  # what one failing trace can show
Cause = Told | Outlasted | TooLate | UnderCondition | PortInUse | EarlierRuns | Always | Unknown
