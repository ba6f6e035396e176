"""Records a process's latest collectives, so that the ranks' can be lined up after a failure."""

from __future__ import annotations

import atexit
import sys
from _thread import get_ident, start_new_thread
from time import sleep

from pytest_raceprobe.agent.accesses import peek
from pytest_raceprobe.agent.adapters.torch import flight_recorder, naming
from pytest_raceprobe.agent.adapters.torch.naming import C10D
from pytest_raceprobe.agent.host import Host, caller
from pytest_raceprobe.agent.session import postmortem, state
from pytest_raceprobe.agent.session.actors import is_rank, rank_name
from pytest_raceprobe.agent.session.shared_state import DUMP_REQUESTS
from pytest_raceprobe.model.records import CollectivesDumped, HasGroup, ShapePassed
from pytest_raceprobe.system import kernel
from pytest_raceprobe.system.unpatched import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    from pytest_raceprobe.agent.session.participant import Participant

_THREADED_GROUP = "torch.testing._internal.distributed.multi_threaded_pg"
_POLL_SECONDS = 0.05

# In the others, ranks may rightly pass different shapes, or none.
SAME_SHAPE_OPS = ("all_reduce", "allreduce", "broadcast", "reduce", "all_gather")
_MOST_SHAPES = 5000

_group_rank = 0
_shapes_noted: tuple[object, int] = (None, 0)  # in which log, and how many


def install(host: Host) -> None:
    host.wrap(C10D, "_new_process_group_helper", _around_new_group)
    host.wrap(C10D, "_update_default_pg", _around_default_group)
    host.wrap(C10D, "_check_single_tensor", _around_tensor_check)
    host.wrap(_THREADED_GROUP, "ProcessLocalGroup.exception_handle", _around_thread_failure)
    host.on("join", lambda: _answer_for(host.probe))
    host.on("dump", lambda: record_collectives(host.probe))
    host.on("exit", record_last_collectives)


def record_collectives(probe: Participant) -> bool:
    # A forked child, such as a DataLoader's worker, has only a stale copy of its parent's.
    is_own = probe.supervises or _listener_pid == os.getpid()
    record = flight_recorder.dump() if is_own else None
    if record is not None:
        probe.log.write(CollectivesDumped(*record, probe.shared.counters[DUMP_REQUESTS]))
    return record is not None


def _answer_dump_requests(probe: Participant) -> None:
    probe.outsiders.add(get_ident())
    answered = 0
    while probe.is_current() and _newest_probe is probe:
        requested = probe.shared.counters[DUMP_REQUESTS]
        if requested != answered:
            answered = requested
            if not record_collectives(probe):
                probe.log.write(HasGroup(requested))  # destroyed, so there's nothing to wait for
        sleep(_POLL_SECONDS)


_listener_pid = 0
# Not state.probe: a kept rank that has returned has left the trial, but must still answer.
_newest_probe: Participant | None = None


def _listen() -> None:
    """One thread for the life of the process, since a kept rank sees a thousand trials a second."""
    global _listener_pid
    if _listener_pid != os.getpid():
        _listener_pid = os.getpid()
        state.start_in_python(start_new_thread, _listener, ())
        atexit.register(record_last_collectives)


def record_last_collectives() -> None:
    """A rank that has left can't be asked, and a peer may yet fail for want of it."""
    probe = state.probe
    if probe is not None and _listener_pid == os.getpid() and probe.is_current():
        with probe.unobserved():
            record_collectives(probe)


def _listener() -> None:
    kernel.name_this_thread()
    while True:
        if (probe := _newest_probe) is not None:
            _answer_dump_requests(probe)
        sleep(_POLL_SECONDS)


def _around_new_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    probe = state.probe
    if probe is not None and not probe.supervises:
        probe.log.write(HasGroup(0))
        _listen()
    flight_recorder.enable()
    return original(*args, **kwargs)


def _around_default_group(original: Callable[[Any], None], group: Any) -> None:
    global _group_rank
    if group is None:
        record_last_collectives()
    elif hasattr(group, "rank"):
        _group_rank = group.rank()
    original(group)
    _take_the_name_of_the_rank()


def _around_tensor_check(original: Callable[..., None], tensor: Any, *args: Any) -> None:
    """gloo aborts a rank that's sent more than it expects, and its Flight Recorder is lost."""
    global _shapes_noted
    original(tensor, *args)
    probe, frame = state.probe, caller()
    if probe is not None and not probe.supervises and frame.f_code.co_name in SAME_SHAPE_OPS:
        if (group := _gloo_group_of_call(frame, tensor)) is None:
            return
        call = f"{group}:{frame.f_code.co_name}"
        count = _shapes_noted[1] + 1 if _shapes_noted[0] is probe.log else 1
        _shapes_noted = (probe.log, count)
        if count <= _MOST_SHAPES and type(tensor).__module__.startswith("torch"):
            sizes = [size for size in tensor.shape if type(size) is int]
            is_last = count == _MOST_SHAPES
            probe.log.write(ShapePassed(_group_rank, call, str(tensor.dtype), sizes, is_last))


def _gloo_group_of_call(frame: FrameType, tensor: Any) -> str | None:
    """Name the group of a collective in c10d, if this rank is a member and gloo carries it."""
    c10d = sys.modules[C10D]
    world, group = c10d.GroupMember.WORLD, peek.argument(frame, "group")
    group = world if group is None else group
    try:
        is_gloo = group._get_backend(tensor.device).name() == "gloo"
    except (AttributeError, RuntimeError):
        return None  # no member, or no backend for that device
    return None if not is_gloo else "default" if group is world else str(group.group_name)


def _take_the_name_of_the_rank() -> None:
    """Rename a process whose rank only its new group tells."""
    probe, rank = state.probe, rank_name(naming.rank_in_group())
    if probe is None or rank is None or not probe.is_current():
        return
    if probe.supervises or probe.process == "main" or is_rank(probe.process):
        return
    # To join again under another name would lose its other threads and its children.
    if list(probe.actors) == [get_ident()] and not probe.handles:
        actor = probe.actors[get_ident()]
        if actor.name == probe.process and probe.as_rank(actor, rank) is not actor:
            probe.rejoin(rank)


def _around_thread_failure(handle: Callable[[BaseException], None], error: BaseException) -> None:
    if isinstance(error, Exception):  # its peers leave by SystemExit
        postmortem.record_error(error, "process")
    handle(error)


def _answer_for(probe: Participant) -> None:
    global _newest_probe, _group_rank
    if probe.supervises:
        return
    _newest_probe = probe
    if _listener_pid != probe.pid and (rank := naming.rank_in_group()) is not None:
        _group_rank = rank  # its group is older than its first trial
        _listen()
    if _listener_pid == probe.pid:
        probe.log.write(HasGroup(0))
