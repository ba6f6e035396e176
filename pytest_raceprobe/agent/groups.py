"""Records a process's latest collectives, so that the ranks' can be lined up after a failure."""

from __future__ import annotations

import atexit
import os
import sys
from _thread import get_ident, start_new_thread
from time import sleep

from pytest_raceprobe.agent import naming, state, torch_hooks
from pytest_raceprobe.agent.shared_state import DUMP_REQUESTS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pytest_raceprobe.agent.participant import Participant
    from pytest_raceprobe.agent.patches import Patches

_POLL_SECONDS = 0.05

# In the others, ranks may rightly pass different shapes, or none.
SAME_SHAPE_OPS = ("all_reduce", "allreduce", "broadcast", "reduce", "all_gather")
_MOST_SHAPES = 5000

_group_rank = 0
_shapes_noted: tuple[object, int] = (None, 0)  # in which log, and how many


def record_collectives(probe: Participant) -> bool:
    # A forked child, such as a DataLoader's worker, has only a stale copy of its parent's.
    is_own = probe.supervises or _listener_pid == os.getpid()
    record = torch_hooks.flight_record() if is_own else None
    if record is not None:
        probe.log.write(("collectives", *record, probe.shared.counters[DUMP_REQUESTS]))
    return record is not None


def _answer_dump_requests(probe: Participant) -> None:
    probe.outsiders.add(get_ident())
    answered = 0
    while probe.is_current() and _newest_probe is probe:
        requested = probe.shared.counters[DUMP_REQUESTS]
        if requested != answered:
            answered = requested
            if not record_collectives(probe):
                probe.log.write(("group", requested))  # destroyed, so there's nothing to wait for
        sleep(_POLL_SECONDS)


_listener_pid = 0
# Not state.probe: a kept rank that has returned has left the trial, but must still answer.
_newest_probe: Participant | None = None


def _listen() -> None:
    """One thread for the life of the process, since a kept rank sees a thousand trials a second."""
    global _listener_pid
    if _listener_pid != os.getpid():
        _listener_pid = os.getpid()
        start_new_thread(_listener, ())
        atexit.register(record_last_collectives)


def record_last_collectives() -> None:
    """A rank that has left can't be asked, and a peer may yet fail for want of it."""
    probe = state.probe
    if probe is not None and _listener_pid == os.getpid() and probe.is_current():
        with probe.unobserved():
            record_collectives(probe)


def _listener() -> None:
    while True:
        if (probe := _newest_probe) is not None:
            _answer_dump_requests(probe)
        sleep(_POLL_SECONDS)


def _around_new_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    probe = state.probe
    if probe is not None and not probe.supervises:
        probe.log.write(("group", 0))
        _listen()
    torch_hooks.enable_flight_recorder()
    return original(*args, **kwargs)


def _around_default_group(original: Callable[[Any], None], group: Any) -> None:
    global _group_rank
    if group is None:
        record_last_collectives()
    elif hasattr(group, "rank"):
        _group_rank = group.rank()
    original(group)


def _around_tensor_check(original: Callable[..., None], tensor: Any, *args: Any) -> None:
    """gloo aborts a rank that's sent more than it expects, and its Flight Recorder is lost."""
    global _shapes_noted
    original(tensor, *args)
    probe, caller = state.probe, sys._getframe(2)
    if probe is not None and not probe.supervises and caller.f_code.co_name in SAME_SHAPE_OPS:
        if (group := torch_hooks.gloo_group_of_call(caller, tensor)) is None:
            return
        call = f"{group}:{caller.f_code.co_name}"
        count = _shapes_noted[1] + 1 if _shapes_noted[0] is probe.log else 1
        _shapes_noted = (probe.log, count)
        if count <= _MOST_SHAPES and type(tensor).__module__.startswith("torch"):
            sizes = [size for size in tensor.shape if type(size) is int]
            is_last = count == _MOST_SHAPES
            probe.log.write(("shape", _group_rank, call, str(tensor.dtype), sizes, is_last))


def watch_groups(patches: Patches) -> None:
    def patch(c10d: Any) -> None:
        patches.wrap(c10d, "_new_process_group_helper", _around_new_group)
        patches.wrap(c10d, "_update_default_pg", _around_default_group)
        patches.wrap(c10d, "_check_single_tensor", _around_tensor_check)

    patches.when_imported(torch_hooks.C10D, patch)


def answer_for(probe: Participant) -> None:
    global _newest_probe, _group_rank
    _newest_probe = probe
    if _listener_pid != probe.pid and (rank := naming.rank_in_group()) is not None:
        _group_rank = rank  # its group is older than its first trial
        _listen()
    if _listener_pid == probe.pid:
        probe.log.write(("group", 0))
