"""Names for threads and processes that hold from trial to trial."""

from __future__ import annotations

from binascii import crc32
from itertools import count

from pytest_raceprobe.system.attributes import names_of, stored

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

# Past this many copies of one target, more of them show the survey nothing new.
_SURVEYED_COPIES = 4


def checksum(text: str) -> int:
    return crc32(text.encode("utf-8", "replace"))


class Actor:
    """One thread, or all the threads of a pool."""

    def __init__(self, name: str, *, surveyed: bool = True) -> None:
        self.name = name
        self.key = checksum(name) + 2  # jitter="random" draws its sleeps from this
        self.surveyed = surveyed
        self.visits: dict[int, int] = {}
        self.events = 0


def function_name(function: object) -> str:
    inner = stored(function, "func")  # functools.partial
    return names_of(inner if callable(inner) else function)[1].strip("<>")


def rank_name(rank: object) -> str | None:
    return f"rank{rank}" if type(rank) is int and rank >= 0 else None


def is_rank(actor: str) -> bool:
    """Whether an actor is a rank, or was started by one."""
    return actor.startswith("rank") and actor[4:5].isdecimal()


class Namer:
    """Gives out the names of one process's actors."""

    def __init__(self) -> None:
        self._counters: dict[str, Iterator[int]] = {}
        self._shared: dict[str, Actor] = {}

    def numbered(self, name: str) -> Actor:
        # A count's next() is atomic, where += is not, nor a range's on a build without the GIL.
        ordinal = next(self._counters.setdefault(name, count(1)))
        full_name = name if ordinal == 1 else f"{name}#{ordinal}"
        return Actor(full_name, surveyed=ordinal <= _SURVEYED_COPIES)

    def shared(self, name: str) -> Actor:
        return self._shared.setdefault(name, Actor(name))


def matches(pattern: str, name: str) -> bool:
    """Match fnmatch's `*`, `?` and `[...]`, without importing `re` into the process under test."""
    ends = {0}  # the lengths of the name's beginnings that the pattern so far matches
    while pattern and ends:
        close = pattern.find("]", 2) if pattern[0] == "[" else -1
        rest = [end for end in ends if end < len(name)]
        if pattern[0] == "*":
            ends = set(range(min(ends), len(name) + 1))
        elif close < 0:
            ends = {end + 1 for end in rest if pattern[0] in ("?", name[end])}
        else:
            ends = {end + 1 for end in rest if _in_set(pattern[1:close], name[end])}
        pattern = pattern[max(close, 0) + 1 :]
    return len(name) in ends


def _in_set(members: str, character: str) -> bool:
    if members.startswith("!"):
        return not _in_set(members[1:], character)
    if len(members) >= 3 and members[1] == "-":
        return members[0] <= character <= members[2] or _in_set(members[3:], character)
    return bool(members) and (members[0] == character or _in_set(members[1:], character))
