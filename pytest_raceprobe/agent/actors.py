"""Names for threads and processes that hold from trial to trial."""

from __future__ import annotations

from binascii import crc32

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_POOL_TARGETS = {
    ("concurrent.futures.thread", "_worker"),
    ("multiprocessing.pool", "worker"),
}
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


def target_name(worker: object) -> tuple[str, bool]:
    """What a Thread or Process runs, and whether that makes it one of a pool."""
    target = getattr(worker, "_target", None) or getattr(worker, "function", None)
    module, name = getattr(target, "__module__", None), getattr(target, "__name__", None)
    if (module, name) in _POOL_TARGETS:
        return "pool", True
    if module == "torch.multiprocessing.spawn":
        target = getattr(worker, "_args", (target,))[0]
    return function_name(worker if target is None else target), False


def function_name(function: object) -> str:
    function = getattr(function, "func", function)  # functools.partial
    name = getattr(function, "__name__", None)
    return (name if isinstance(name, str) else type(function).__name__).strip("<>")


class Namer:
    """Gives out the names of one process's actors."""

    def __init__(self) -> None:
        self._counters: dict[str, Iterator[int]] = {}
        self._shared: dict[str, Actor] = {}

    def numbered(self, name: str) -> Actor:
        # next() is atomic, where += is not.
        ordinal = next(self._counters.setdefault(name, iter(range(1, 1 << 62))))
        full_name = name if ordinal == 1 else f"{name}#{ordinal}"
        return Actor(full_name, surveyed=ordinal <= _SURVEYED_COPIES)

    def shared(self, name: str) -> Actor:
        return self._shared.setdefault(name, Actor(name))


def matches(pattern: str, name: str) -> bool:
    """fnmatch's `*`, `?` and `[...]`, without importing `re` into the process under test."""
    if not pattern:
        return not name
    if pattern[0] == "*":
        return any(matches(pattern[1:], name[start:]) for start in range(len(name) + 1))
    if not name:
        return False
    end = pattern.find("]", 2) if pattern[0] == "[" else -1
    if end < 0:
        return pattern[0] in ("?", name[0]) and matches(pattern[1:], name[1:])
    return _in_set(pattern[1:end], name[0]) and matches(pattern[end + 1 :], name[1:])


def _in_set(members: str, character: str) -> bool:
    if members.startswith("!"):
        return not _in_set(members[1:], character)
    if len(members) >= 3 and members[1] == "-":
        return members[0] <= character <= members[2] or _in_set(members[3:], character)
    return bool(members) and (members[0] == character or _in_set(members[1:], character))
