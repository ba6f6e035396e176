"""How a task is named, and how a trace tells what woke it."""

from typing import NamedTuple

_MARK = "task:"
_MODULES = "base_events events futures mixins runners selector_events taskgroups tasks unix_events"
# Every task goes through these, and one loop keeps them in order. Only threads race in them.
MACHINERY = frozenset(f"asyncio.{name}" for name in _MODULES.split())


class Wake(NamedTuple):
    """The arrival that led to a task's step, and the `await` at which it can be held back."""

    actor: str  # the task that awaited it, which may have woken this one in turn
    site: str
    visit: int
    time: float
    is_timer: bool
    deadlines: tuple[float, ...]  # seconds from then until the loop's next timers


def name(thread: str, coroutine: str) -> str:
    return f"{thread}/{_MARK}{coroutine}"


def is_task(actor: str) -> bool:
    """Also for a glob, which must say that it means tasks."""
    return _MARK in actor


def thread_of(actor: str) -> str:
    return actor.partition(f"/{_MARK}")[0]


def is_of_a_loop(module: str) -> bool:
    return module.startswith(("asyncio.", "trio."))
