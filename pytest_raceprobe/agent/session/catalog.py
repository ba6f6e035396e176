"""What the adapters have taught one process for one trial. `Host` writes it; the agent reads it."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, Literal

    Moment = Literal[
        "join",  # this process has become part of the trial: at first, and again in a forked child
        "dump",  # the trial has failed or hung, and what tells of that should be recorded now
        "exit",  # this process is about to end without its exit handlers
        "shutdown",  # this process has run its exit handlers, and its interpreter is about to stop
        "finish",  # this process has done its part
        "outsider sleeps",  # a thread that is no actor is about to sleep
        "foreign await",  # a traced `await` is run by a loop whose tasks are no actors
    ]

# The names that have been patched in any trial, since a use may come before the patch.
_patched: set[str] = set()


class Catalog:
    """Each callback here is guarded: it gives None if it raises, or if its adapter is off."""

    def __init__(self) -> None:
        self.primitives: dict[tuple[str, str], Callable[[Any], Any]] = {}  # by module and name
        self.plumbing: set[str] = set()
        self.searched_last: dict[str, tuple[str, ...]] = {}  # packages, but for these parts of each
        self.waypoints: set[tuple[str, str]] = set()  # by module and name
        self.patched: set[str] = _patched
        self.audited: dict[str, list[Callable[..., Any]]] = {}
        # By the name of a class: its module's beginning, its uses, and whether it's used whole.
        self.objects: dict[str, tuple[str, Callable[[Any], Any], bool]] = {}
        self.native_entries: list[tuple[str, str, str]] = []  # module, function and actor's name
        self.delays: dict[str, Callable[[float], Any]] = {}  # by a pause's `on`
        self.event_loops = set[str]()  # their packages
        self.clock_owners: list[Callable[[], str | None]] = []
        self.listeners: dict[Moment, list[Callable[[], Any]]] = {}

    def tell(self, moment: Moment) -> bool:
        """Call the listeners, and return whether any had something to say."""
        return any([listener() for listener in self.listeners.get(moment, ())])  # noqa: C419

    def is_searched_last(self, module: str) -> bool:
        name = f"{module}."
        packages = self.searched_last.items()
        return any(name.startswith(one) and not name.startswith(but) for one, but in packages)

    def clock_owner(self) -> str | None:
        """Return why the trial clock mustn't skip time now, if an adapter knows a reason."""
        return next(filter(None, (check() for check in self.clock_owners)), None)
