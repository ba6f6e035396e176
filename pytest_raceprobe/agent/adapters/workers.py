"""Names a Thread or a Process after what it runs, or after its rank."""

from __future__ import annotations

from types import FunctionType, MethodType

from pytest_raceprobe.agent.adapters.torch import naming
from pytest_raceprobe.agent.session import environ
from pytest_raceprobe.agent.session.actors import function_name, rank_name
from pytest_raceprobe.system.attributes import names_of, own_attributes, stored

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pytest_raceprobe.model.address import Address

_POOL_TARGETS = {("concurrent.futures.thread", "_worker"), ("multiprocessing.pool", "worker")}
_RANK_PARAMETERS = ("rank", "global_rank", "world_rank", "local_rank")


def target_name(worker: object) -> tuple[str, bool]:
    """Return what a Thread or Process runs, and whether that makes it one of a pool."""
    target = stored(worker, "_target")
    if target is None:
        target = own_attributes(worker).get("function", worker)  # a Timer's
    if names_of(target) in _POOL_TARGETS:
        return "pool", True
    spawned = naming.spawned(target, stored(worker, "_args"))
    return function_name(target if spawned is None else spawned[0]), False


def rank_of_process(process: Any) -> str | None:
    """Name the rank of a Process that a launcher starts, or whose target is given a `rank`."""
    target, args, kwargs = (stored(process, name) for name in ("_target", "_args", "_kwargs"))
    if (spawned := naming.spawned(target, args)) is not None:
        return rank_name(spawned[1])
    try:
        return _from_arguments(target, args, kwargs)
    except TypeError:
        return None  # a subclass with other attributes


def rank_of_thread(thread: Any) -> str | None:
    return rank_of_process(thread) if naming.runs_a_rank(stored(thread, "_target")) else None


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


def with_own_rank(address: Address) -> Address:
    """Rename a pool's worker, which learns its rank from a task, so that only it can tell."""
    name = rank_name(naming.rank_in_group())
    return address._replace(parents_rank=environ.rank(), name=name) if name else address


def passes_over_other_signals(module: str) -> bool:
    """Whether a caller of signal.set_wakeup_fd looks at which signal has woken it."""
    return module.partition(".")[0] in ("asyncio", "trio", "uvloop")
