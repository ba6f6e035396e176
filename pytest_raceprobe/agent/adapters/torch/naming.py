"""Tells which of torch's ranks a process or a thread is."""

from __future__ import annotations

import sys

from pytest_raceprobe.system.attributes import names_of
from pytest_raceprobe.system.unpatched import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

C10D = "torch.distributed.distributed_c10d"


def spawned(target: object, args: Any) -> tuple[Any, Any] | None:
    """Return the user's function and the rank, for a Process of torch.multiprocessing.spawn."""
    is_spawn = names_of(target)[0] == "torch.multiprocessing.spawn"
    return (args[0], args[1]) if is_spawn and type(args) is tuple and len(args) > 1 else None


def runs_a_rank(target: object) -> bool:
    """Only torch's own harnesses run ranks as threads. Other threads merely know of a rank."""
    return names_of(target)[0].startswith("torch.testing.")


def has_group() -> bool:
    is_initialized = getattr(sys.modules.get(C10D), "is_initialized", None)
    return is_initialized is not None and bool(is_initialized())


def _default_group() -> Any:
    return sys.modules[C10D].GroupMember.WORLD if has_group() else None


def _note_inherited_group() -> None:
    global _inherited
    _inherited = _default_group()


_inherited: object = None  # a forked child has a stale copy of its parent's group
os.register_at_fork(after_in_child=_note_inherited_group)


def rank_in_group() -> int | None:
    group = _default_group()
    rank = None if group is None or group is _inherited else group.rank()
    return rank if type(rank) is int else None
