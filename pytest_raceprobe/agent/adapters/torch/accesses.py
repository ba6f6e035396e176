"""Says what tensors, stores, messages and collectives mean for a trace."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from pytest_raceprobe.agent.accesses.calls import Call
from pytest_raceprobe.agent.accesses.resources import Use
from pytest_raceprobe.agent.adapters import arrays, files
from pytest_raceprobe.agent.adapters.torch import cuda, late_collectives
from pytest_raceprobe.agent.adapters.torch.naming import C10D
from pytest_raceprobe.agent.host import Host
from pytest_raceprobe.model.records import UsedGpu
from pytest_raceprobe.model.trace import Access, Mode, Verb
from pytest_raceprobe.system.unpatched import os

_COLLECTIVES = (
    *("all_gather", "all_gather_into_tensor", "all_reduce", "all_to_all", "all_to_all_single"),
    *("barrier", "broadcast", "gather", "reduce", "reduce_scatter", "reduce_scatter_tensor"),
    *("scatter", "monitored_barrier", "init_process_group", "new_group"),
)
# Each is missing from some versions.
_NEWER_COLLECTIVES = (
    *("all_gather_single", "reduce_scatter_single", "gather_single"),
    *("all_reduce_coalesced", "all_gather_coalesced"),
)
_STORE_WRITERS = frozenset(("set", "add", "append", "compare_set", "delete_key", "multi_set"))


def install(host: Host) -> None:
    groups = _Groups()
    host.on("join", groups.begin)
    for name in (*_COLLECTIVES, *_NEWER_COLLECTIVES):
        host.primitive(C10D, name, groups.collective, optional=name in _NEWER_COLLECTIVES)
    for name in ("send", "recv", "isend", "irecv"):
        host.primitive(C10D, name, groups.message)
    # It opens its file in C++, so there's no audit event.
    host.primitive("torch.serialization", "save", lambda call: files.writing(call.argument("f")))
    host.objects("", "Tensor", groups.tensor, whole=True)
    host.objects("torch", "Store", _store)
    host.plumbing("torch.distributed.c10d_logger", "torch.distributed.rpc.internal")
    # Ranks meet in the first, and the second is part of the tests that use it.
    host.searched_last("torch", but=("torch.distributed", "torch.testing"))
    host.native_entry("torch.distributed.rpc.internal", "_run_function", "rpc")
    host.native_entry("torch.autograd.function", "BackwardCFunction.apply", "autograd")
    host.when_imported("torch.autograd.function", lambda module: _enter_compiled(host, module))
    host.when_imported("torch", lambda torch: _hide_from_compiler(host, torch))


def install_delays(host: Host) -> None:
    host.own_clock(lambda: "it uses a GPU" if cuda.may_be_waited_for() else None)

    def note_use() -> None:
        if cuda.is_in_use():
            host.probe.log.write(UsedGpu(host.probe.process))

    host.delay("cuda", cuda.stall_stream)
    host.delay("collective", lambda seconds: late_collectives.delay_next(host, seconds))
    host.on("finish", note_use)


def _enter_compiled(host: Host, module: Any) -> None:
    """A compiled backward comes in by another method, in the versions that have it."""
    if hasattr(module.BackwardCFunction, "apply_boxed"):
        host.native_entry(module.__name__, "BackwardCFunction.apply_boxed", "autograd")


def _hide_from_compiler(host: Host, torch: Any) -> None:
    """Keep torch.compile from compiling the agent's callbacks, or anything that they call.

    It takes each frame that starts while it's on, and a tracer's starts before the test's own.
    """
    frames: Any = getattr(getattr(getattr(torch, "_C", None), "_dynamo", None), "eval_frame", None)
    codes = [callback.__code__ for callback in host.probe.callbacks()]

    def unless_under_a_callback(convert: Any, /, *args: Any, **kwargs: Any) -> Any:
        caller: Any = sys._getframe()
        while caller is not None and caller.f_code not in codes:
            caller = caller.f_back
        return convert(*args, **kwargs) if caller is None else None

    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        for code in codes:
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
    elif hasattr(frames, "skip_code"):  # before torch 2.7, when that left out no callee
        for code in codes:
            frames.skip_code(code)
        converter = ("torch._dynamo.convert_frame", "CatchErrorsWrapper.__call__")
        host.wrap(*converter, unless_under_a_callback)


def _store(use: Use) -> Iterator[Access]:
    if use.method:
        has_key = type(use.key) is str
        label = f"store key {use.key!r}" if has_key else "the store"
        mode: Mode = "write" if use.method in _STORE_WRITERS else "read"
        yield Access(("store key", use.key) if has_key else label, mode, label, is_external=True)


def _tensors(values: Any) -> Iterator[Any]:
    for value in values:
        if type(value) in (list, tuple):
            yield from _tensors(value)
        elif issubclass(type(value), sys.modules["torch"].Tensor):
            yield value


def _is_only_queued(call: Call) -> bool:
    """NCCL's calls return once they are on a stream, so they order nothing that the host does."""
    if not (cuda.has_started() and any(tensor.is_cuda for tensor in _tensors(call.args))):
        return False
    c10d, group = sys.modules[C10D], call.argument("group")
    backend, _ = c10d._world.pg_map.get(c10d.GroupMember.WORLD if group is None else group, ("", 0))
    return "nccl" in backend


def _destination(call: Call) -> int | None:
    """Return a message's receiver by its rank in the world, which it may be given in the group."""
    peer, in_group, group = map(call.argument, ("dst", "group_dst", "group"))
    if type(in_group) is int and group is not None:
        ranks = sys.modules[C10D]._world.pg_group_ranks.get(group, {})
        return next((rank for rank, place in ranks.items() if place == in_group), None)
    return next((rank for rank in (peer, in_group) if type(rank) is int), None)


class _Groups:
    """Counts one process's collectives, to match them with the other ranks'."""

    def begin(self) -> None:
        self._counts: Counter[str] = Counter()
        # By a tensor's id: the operation that was given it. To use one is to use the other.
        self._lent: dict[int, Access] = {}

    def tensor(self, use: Use) -> Iterator[Access]:
        yield (own := arrays.access(use))
        if (lent := self._lent.get(id(use.thing))) is not None:
            yield lent._replace(mode=own.mode, label=use.label, verb=Verb.PLAIN)

    @staticmethod
    def _own_turn(call: Call) -> Access:
        """Two threads of one rank must keep to one order too."""
        group = call.argument("group")
        name = "default" if group is None else getattr(group, "group_name", "")
        label = f"group {'default' if name == '0' else name}"
        return Access((os.getpid(), label), "write", label, Verb.CALLS_COLLECTIVE, is_external=True)

    def collective(self, call: Call) -> Iterator[Access]:
        yield (turn := self._own_turn(call))
        label = turn.label
        if call.argument("async_op") is True:
            use = Access(label, "write", label, Verb.ISSUES, is_external=True)
            self._lent |= dict.fromkeys(map(id, _tensors(call.args)), use)
            yield use
            return
        if _is_only_queued(call):
            return
        self._counts[label] += 1
        meeting = (label, self._counts[label])
        call.on_return(Access(meeting, "receive"))
        yield Access(meeting, "send")

    def message(self, call: Call) -> Iterator[Access]:
        """Messages conflict over a tensor that is lent to one, or over who is first."""
        yield (turn := self._own_turn(call))
        label = turn.label
        yield (use := Access(label, "read", label, Verb.USES, is_external=True))
        if call.name in ("isend", "irecv"):
            self._lent[id(call.argument("tensor"))] = use
        if call.name == "recv" and not _is_only_queued(call):
            call.on_return(Access(label, "receive"))
        if (peer := _destination(call)) is not None:
            yield Access((label, "to", peer), "write", f"rank {peer}", Verb.SENDS_TO, False, True)
            yield Access(label, "send")
