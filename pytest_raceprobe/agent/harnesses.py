"""Records a rank's exception where a pool or one of torch's test classes catches it.

They raise it again in the parent, once all ranks are back. If the others wait for this one, never.
Also gives a process the name of its rank, where only its process group tells that.
"""

from __future__ import annotations

import sys
from _thread import get_ident

from pytest_raceprobe.agent import naming, postmortem, state, torch_hooks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pytest_raceprobe.agent.participant import Participant

_THREADED_GROUP = "torch.testing._internal.distributed.multi_threaded_pg"
# Each is called with the object, and then with the exception that it's to send.
_SENDERS = (
    ("multiprocessing.queues", "Queue", "put"),
    ("multiprocessing.pool", "ExceptionWithTraceback", "__init__"),
    ("concurrent.futures.process", "_ExceptionWithTraceback", "__init__"),
)


def watch(probe: Participant) -> None:
    if (threaded := sys.modules.get(_THREADED_GROUP)) is not None:
        probe.patches.wrap(threaded.ProcessLocalGroup, "exception_handle", _around_thread_failure)
    if probe.supervises:
        return
    if not naming.is_rank(probe.process):
        probe.patches.when_imported(
            torch_hooks.C10D,
            lambda c10d: probe.patches.wrap(c10d, "_update_default_pg", _around_default_group),
        )
    for module, owner, method in _SENDERS:
        if (found := getattr(sys.modules.get(module), owner, None)) is not None:
            probe.patches.wrap(found, method, _around_sending)


def _around_default_group(update: Callable[[Any], None], group: Any) -> None:
    __tracebackhide__ = True
    update(group)
    probe, rank = state.probe, naming.rank_name(naming.rank_in_group())
    if probe is None or rank is None or probe.process == "main" or not probe.is_current():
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


def _around_sending(send: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    __tracebackhide__ = True
    probe, error = state.probe, args[1] if len(args) > 1 else None
    if isinstance(error, Exception) and probe is not None and naming.is_rank(probe.process):
        raised = error if error.__traceback__ else error.__cause__
        if raised is not None:
            postmortem.record_error(raised, "process")
    send(*args, **kwargs)
