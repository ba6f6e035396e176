"""What happened in one trial: who was where, what they touched, and why each wait ended."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any, Literal, NamedTuple, TypeVar

from pytest_raceprobe.model import sites

STRAND_BITS = 24  # a strand's number is its process's id, and below that a count
STEADY_VISITS = 10  # up to this many of an actor's visits to a line are all recorded

_T = TypeVar("_T")
Mode = Literal[
    "read",
    "write",
    "lock",
    "send",  # what follows a "receive" on the same resource comes after this, in this trial
    "receive",
    "follow",  # comes after all that the strand in `resource` has done, in every trial
    "wake",  # a task is resumed; `resource` is a tasks.Wake as a tuple, or None
    "overdue",  # a timer came before what a task awaited, or with it; `resource` is a Wake too
]
Ending = Literal[
    "passed",  # another actor passed the site in `until`
    "idle",  # nobody else could go on
    "unseen",  # the same, but some actor was spinning, or the system hid its wait
    "time",  # its `ms` were up
    "budget",  # the trial had used its time for pauses
    "over",  # the trial, or the process, ended first
]


class Verb(IntEnum):
    """What an access does, where that says more than its mode."""

    PLAIN = 0
    # To an object:
    ITERATES = auto()  # one round of a loop
    ADDS_TO = auto()
    TAKES_FROM = auto()
    LOOKS_AT = auto()
    CALLS = auto()  # the access's `method`
    USES = auto()
    # To a lock:
    ENTERS = auto()
    ACQUIRES = auto()
    RELEASES = auto()
    RETAKES = auto()  # a condition's, once it has been woken
    # To a file or a folder:
    WRITES_FILE = auto()
    LOOKS_FOR = auto()
    LISTS = auto()
    CHANGES = auto()
    CREATES = auto()
    RENAMES = auto()
    REPLACES = auto()
    REMOVES = auto()
    LOCKS = auto()
    UNLOCKS = auto()
    # To a process or a port:
    SIGNALS = auto()
    KILLS = auto()
    WAITS_FOR = auto()
    SETS_HANDLER = auto()
    BINDS = auto()
    CONNECTS = auto()
    LETS_GO = auto()  # of a port that it has only picked
    ENDS = auto()  # with its last statement
    # To a process group:
    SENDS_TO = auto()
    CALLS_COLLECTIVE = auto()
    ISSUES = auto()  # a collective, without waiting for it
    # To a task or its future:
    CANCELS = auto()
    COMPLETES = auto()
    RESUMES = auto()
    # To a mock, or a name that one stands in for:
    CALLS_MOCK = auto()
    PATCHES = auto()
    RESTORES = auto()


_VERBS = tuple(Verb)


class Point(NamedTuple):
    """Where a site is in the source."""

    file: str
    line: int
    function: str
    text: str
    is_own: bool
    inside: tuple[str, ...] = ()  # the sites within its statement: one after each call
    awaits: bool = False

    @property
    def checks(self) -> bool:
        """Whether it looks like an assert. That only orders the search."""
        return self.text.startswith("assert") or ".assert" in self.text


class Access(NamedTuple):
    """One use of a resource. Two conflict if their resources are equal and one is a write."""

    resource: Hashable
    mode: Mode
    label: str = ""  # the resource, as this line names it
    verb: Verb = Verb.PLAIN
    is_weak: bool = False  # it seldom races, or the resource may be mistaken for another
    is_external: bool = False  # the resource is outside any one process, as a path is
    method: str = ""

    def plain(self) -> tuple[Any, ...]:
        resource, mode, label, verb, is_weak, is_external, method = self
        return resource, mode, label, +verb, is_weak, is_external, method

    @classmethod
    def from_plain(cls, fields: tuple[Any, ...]) -> "Access":
        resource, mode, label, verb, is_weak, is_external, method = fields
        return cls(resource, mode, label, _VERBS[verb], is_weak, is_external, method)


def life_of(pid: int, mode: Mode, verb: Verb) -> Access:
    """Return an access to whether a process is still running."""
    return Access(("life", pid), mode, "the child process", verb, is_external=True)


class Place(NamedTuple):
    """One actor's nth arrival at a site."""

    site: str
    visit: int


class Event(NamedTuple):
    """An actor at a site, with what it touches there."""

    time: float
    actor: str
    strand: int  # a thread, or one job of a pool's thread: what runs in sequence
    frame: int  # one call of a function, within its strand
    site: str  # empty where no traced code led to it
    visit: int
    accesses: tuple[Access, ...] = ()
    locks: tuple[tuple[Hashable, Place], ...] = ()  # each with where it was taken, outermost first
    via: Place | None = None  # for a line of a library, the user's own that led there
    # "start" of the statement, "within" one of its calls, or its "end", where it stores a result.
    phase: Literal["start", "within", "end"] = "start"

    @property
    def place(self) -> Place:
        return Place(self.site, self.visit)

    @property
    def process(self) -> int:
        return self.strand >> STRAND_BITS


class NativeEvent(NamedTuple):
    """A thread that native code has started, at one of `sites.NATIVE_MOMENTS` or at its "end"."""

    time: float
    actor: str
    strand: int
    moment: str
    is_new_work: bool  # it has started, or a thread of Python has woken it

    @property
    def process(self) -> int:
        return self.strand >> STRAND_BITS


class Wait(NamedTuple):
    """One pause, as it turned out."""

    began: float
    actor: str
    strand: int
    site: str
    visit: int
    rule: int | None  # its place among the schedule's pauses; None if scattered
    kind: Literal["sleep", "order", "give way", "hand over", "cuda", "collective"]
    seconds: float
    ending: Ending
    intends: tuple[Access, ...] = ()  # those of the statement that it holds back


Line = tuple[str, int]  # a file, and a line in it
TimerKind = Literal[
    "sleep",  # nothing can end it early
    "limit",  # on a wait for something
    "clock",  # a reading of the time, which the code may compare with another
    "date",  # the same, of the wall clock
]


class Timer(NamedTuple):
    """One sleep, timed wait or reading of a clock."""

    began: float
    actor: str
    strand: int
    kind: TimerKind
    seconds: float
    where: Line  # the innermost line outside the standard library and event loops
    via: Line | None  # if that is a library's, the user's own that led there
    key: str  # those lines and the user's others that led there, by which it's known in every run
    ended: float = float("inf")
    has_expired: bool = False
    is_native: bool = False  # native code keeps it, so it can't be given more time

    @property
    def due(self) -> float:
        return min(self.ended, self.began + self.seconds)

    @property
    def is_reading(self) -> bool:
        return self.kind in ("clock", "date")


class Fault(NamedTuple):
    """A port that we took, a child that we killed, a clock that we turned, or what it led to."""

    time: float
    kind: str
    actor: str
    resource: str
    frames: Sequence[tuple[str, int, str]]  # file, line and function, outermost first


@dataclass
class Trace:
    """The events and waits of all of a trial's processes, in order of time."""

    events: list[Event] = field(default_factory=list)
    waits: list[Wait] = field(default_factory=list)
    timers: list[Timer] = field(default_factory=list)
    native: list[NativeEvent] = field(default_factory=list)  # only if they were followed
    has_native_threads: bool = False
    endings: list[Event] = field(default_factory=list)  # of processes, at `sites.ENDINGS`
    points: dict[str, Point] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    spinning: set[str] = field(default_factory=set)  # functions with a loop that only waits
    test_files: Sequence[str] = ()
    on_cuda: set[str] = field(default_factory=set)  # processes
    is_shallow: bool = False  # it lacks some lines of the packages that are searched last
    failing: Event | None = None  # the statement that raised the trial's failure
    failed_at: float = float("inf")
    leads: Collection[Line] = ()  # at which the search was asked to look first

    def derived(self, work_out: "Callable[[Trace], _T]") -> _T:
        """Return what a function makes of this trace, which is worked out only once."""
        known: dict[object, _T] = vars(self).setdefault("_derived", {})
        if work_out not in known:
            known[work_out] = work_out(self)
        return known[work_out]

    def point(self, site: str) -> Point:
        site = sites.split_native(site)[1] or site
        return (
            self.points.get(site)
            or self.points.get(sites.without_moment(site)[0])
            or Point("", 0, site, "", True)
        )

    def reached(self) -> set[int]:
        """The rules whose actors came to their sites."""
        return {one.rule for one in self.waits if one.rule is not None and one.kind != "hand over"}

    def paused_seconds(self, since: float = 0.0, until: float = float("inf")) -> float:
        """For how long, within these times, at least one actor was held."""
        total = 0.0
        for wait in self.waits:
            end = min(until, wait.began + wait.seconds)
            total += max(0.0, end - max(since, wait.began))
            since = max(since, end)
        return total
