"""Tells which rank a process or thread is, whoever started it."""

from __future__ import annotations

import os
import sys
from types import FunctionType, MethodType

from pytest_raceprobe.agent import environ, torch_hooks
from pytest_raceprobe.agent.attributes import names_of, stored

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_RANK_PARAMETERS = ("rank", "global_rank", "world_rank", "local_rank")


def rank_name(rank: object) -> str | None:
    return f"rank{rank}" if type(rank) is int and rank >= 0 else None


def is_rank(actor: str) -> bool:
    """Whether it's a rank, or was started by one."""
    return actor.startswith("rank") and actor[4:5].isdecimal()


def _from_arguments(function: Any, args: Any, kwargs: Any) -> str | None:
    while type(keywords := stored(function, "keywords")) is dict:  # functools.partial
        args, kwargs = (*stored(function, "args"), *args), {**keywords, **kwargs}
        function = stored(function, "func")
    is_bound = type(function) is MethodType
    function = function.__func__ if is_bound else function
    if type(function) is not FunctionType:
        return None
    names = function.__code__.co_varnames[is_bound : function.__code__.co_argcount]
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    return next((rank_name(given[name]) for name in _RANK_PARAMETERS if name in given), None)


def _module_of_target(worker: Any) -> str:
    return names_of(stored(worker, "_target"))[0]


def rank_of_process(process: Any) -> str | None:
    """For a Process that torch's spawn starts, or whose target is given a `rank`."""
    try:
        if _module_of_target(process) == "torch.multiprocessing.spawn":
            return rank_name(stored(process, "_args")[1])
        return _from_arguments(*(stored(process, name) for name in ("_target", "_args", "_kwargs")))
    except (TypeError, LookupError):
        return None  # a subclass with other attributes


def rank_of_thread(thread: Any) -> str | None:
    """Only torch's own harnesses run ranks as threads. Other threads merely know of a rank."""
    return (
        rank_of_process(thread) if _module_of_target(thread).startswith("torch.testing.") else None
    )


def _default_group() -> Any:
    return sys.modules[torch_hooks.C10D].GroupMember.WORLD if torch_hooks.has_group() else None


def _note_inherited_group() -> None:
    global _inherited
    _inherited = _default_group()


_inherited: object = None  # a forked child has a stale copy of its parent's group
os.register_at_fork(after_in_child=_note_inherited_group)


def rank_in_group() -> int | None:
    group = _default_group()
    rank = None if group is None or group is _inherited else group.rank()
    return rank if type(rank) is int else None


def with_rank_of_group(address: str) -> str:
    """A pool's worker learns its rank from a task, so only it can tell."""
    if (rank := rank_in_group()) is None:
        return address
    epoch, role, _, _, root = address.split("|", 4)
    return f"{epoch}|{role}|{environ.rank()}|rank{rank}|{root}"
