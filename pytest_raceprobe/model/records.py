"""The records that a process writes to its log in a trial. Their fields have builtin types."""

from __future__ import annotations

from pytest_raceprobe.model.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Frames = list[tuple[str, int, str]]  # file, line and function, outermost first
    Plain = tuple[Any, ...]  # a type of `model.trace`, as a bare tuple


class ProcessBegan(Record):
    """The first record of each log."""

    name: str
    pid: int
    ident: int  # of its main thread
    time: float
    cpu: float
    is_supervised: bool


class Exiting(Record):
    """The process is on its way out."""

    actor: str
    time: float
    shuts_down: bool  # its interpreter does, which `os._exit` skips


class ThreadBegan(Record):
    actor: str
    ident: int
    time: float


class ActorEnded(Record):
    actor: str
    time: float


class ChildStarted(Record):
    name: str
    pid: int
    is_python: bool
    frames: Frames  # that started it


class ProgramSeen(Record):
    """The process runs this text under `python -c`."""

    file: str
    text: str


class TasksRan(Record):
    """The process has had more than one task."""


class LeftOut(Record):
    """The process has run code of a package that is searched last, and hasn't recorded it."""


class Raised(Record):
    """An exception that ended a thread or a process."""

    actor: str
    origin: str  # "thread" or "process"
    name: str
    message: str
    frames: Frames
    text: str
    time: float


class Exited(Record):
    """A process left in the middle of its work."""

    actor: str
    call: str
    frames: Frames
    time: float


class KilledItself(Record):
    actor: str
    signal: str
    frames: Frames
    time: float


class Signalled(Record):
    """An actor sent another process SIGKILL or SIGTERM."""

    pid: int
    time: float


class SentForkSemaphore(Record):
    """An object of the fork context was pickled for a child that can't open it."""

    owner: str
    start_method: str


class SiteSeen(Record):
    """Where a site is in the source. It comes before any other record that names the site."""

    site: str
    file: str
    line: int
    function: str
    is_own: bool
    inside: tuple[str, ...]
    awaits: bool


class Stepped(Record):
    """An `Event`."""

    time: float
    actor: str
    strand: int
    frame: int
    site: str
    visit: int
    accesses: tuple[Plain, ...]
    locks: tuple[Plain, ...]
    via: Plain | None
    phase: Any


class WaitBegan(Record):
    """The start of a `Wait`. The process may not live to see its end."""

    began: float
    actor: str
    strand: int
    site: str
    visit: int
    rule: int | None
    kind: Any
    intends: tuple[Plain, ...]


class WaitEnded(Record):
    began: float
    seconds: float
    ending: Any


class HasNativeThread(Record):
    """The process has a thread that Python didn't start."""


class NativeStepped(Record):
    """A `NativeEvent`."""

    time: float
    actor: str
    strand: int
    moment: str
    is_new_work: bool


class NativeWaitSeen(Record):
    """During a pause, a thread of this process was in a timed wait that Python hadn't set."""

    time: float
    pid: int
    left: float
    is_actor: bool
    is_sleep: bool


class TimerSet(Record):
    """The start of a `Timer`."""

    began: float
    actor: str
    strand: int
    kind: Any
    seconds: float
    where: tuple[str, int]
    via: tuple[str, int] | None
    key: str


class TimerEnded(Record):
    began: float
    ended: float
    has_expired: bool


class Spun(Record):
    """A loop in this function has gone round and round with nothing changed."""

    function: str


class KeptRealTime(Record):
    """The trial clock may not skip time in this trial."""

    reason: str
    is_lasting: bool  # nor in the test's later ones


class FaultStruck(Record):
    """A `Fault`."""

    time: float
    kind: str
    actor: str
    resource: str
    frames: Frames


class HashSeedGiven(Record):
    process: str
    seed: int


class HasGroup(Record):
    """The process has, or has had, a process group, and has answered this request for a dump."""

    request: int


class ShapePassed(Record):
    """A tensor given to a gloo collective whose ranks must agree on its shape."""

    rank: int
    call: str  # the group and the op
    dtype: str
    sizes: list[int]
    is_last: bool  # no more will be recorded


class CollectivesDumped(Record):
    rank: int
    dumps: list[bytes]
    request: int


class UsedGpu(Record):
    process: str


class Unprobed(Record):
    """Something that did the test's work, and couldn't be paused."""

    name: str


class TargetMissing(Record):
    """A function that we patch or follow isn't in this version of its library."""

    target: str


class AdapterFailed(Record):
    adapter: str
    error: str


class Note(Record):
    text: str


KINDS: dict[str, Any] = {
    name: kind for name, kind in list(globals().items()) if hasattr(kind, "_fields")
}
