"""Makes one asynchronous gloo collective finish late, so that later ones overtake it.

gloo runs collectives on two threads, so it promises no order among them, but its threads can't be
held. The collective therefore runs on time into a copy of its output. The output itself gets the
result at the last moment that gloo allows: when its handle, or a later barrier's, shows it done.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

from pytest_raceprobe.agent.adapters.torch.naming import C10D
from pytest_raceprobe.agent.host import Host
from pytest_raceprobe.agent.session import state
from pytest_raceprobe.agent.session.participant import Participant
from pytest_raceprobe.system.clock import now
from pytest_raceprobe.system.unpatched import thread, time

# Methods of ProcessGroup, old and new, whose first argument is their output.
_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "gather", "scatter", "alltoall"),
    *("allgather", "_allgather_base", "all_gather_single", "alltoall_base", "all_to_all_single"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
    *("gather_single", "allgather_coalesced"),
)
_POLL_SECONDS = 0.005

_asked: dict[int, float] = {}  # by thread: how late its next collective is to be
_late: _Late | None = None  # only one, since the others need gloo's second thread
_originals: list[tuple[Any, Any]] = []  # the latest one's copies, each with its output


class _Late:
    """A collective whose result is being kept back."""

    def __init__(self, group: Any, outputs: list[Any]) -> None:
        self.group, self.works = group, list[Any]()  # its own handle, then those of later barriers
        self.copies = {id(output): output.detach().clone() for output in outputs}
        self._pending = [(one, self.copies[id(one)], one.detach().clone()) for one in outputs]
        self._lock = thread.allocate_lock()
        _originals[:] = [(self.copies[id(one)], one) for one in outputs]

    def deliver(self) -> None:
        global _late
        with self._lock:
            for output, copy, before in self._pending:
                if not copy.equal(before):  # as a broadcast's source, it may be in use again
                    output.data.copy_(copy)
            self._pending, self.works, self.group = [], [], None
            if _late is self:
                _late = None


def _map(change: Callable[[Any], Any], tensors: Any) -> Any:
    if isinstance(tensors, list | tuple):
        return [_map(change, one) for one in tensors]
    return tensors if tensors is None else change(tensors)


def _flat(tensors: Any) -> Iterator[Any]:
    if isinstance(tensors, list | tuple):
        for one in tensors:
            yield from _flat(one)
    else:
        yield tensors


def delay_next(host: Host, seconds: float) -> bool:
    """Delay this thread's next asynchronous collective by `seconds`, unless it's waited for."""
    if C10D not in sys.modules:
        return False
    _asked[thread.get_ident()] = seconds
    for name in _COLLECTIVES:
        host.wrap(C10D, f"ProcessGroup.{name}", _around_collective, optional=name != "allreduce")
    host.wrap(C10D, "ProcessGroup.barrier", _around_barrier)
    host.wrap(C10D, "ProcessGroup.shutdown", _around_shutdown, optional=True)
    for name in ("wait", "is_completed", "synchronize"):
        host.wrap(C10D, f"Work.{name}", _around_look)
    host.wrap(C10D, "Work.result", _around_result)
    host.wrap(C10D, "Work.get_future", _around_future)
    return True


def _may_be_late(group: Any, outputs: list[Any]) -> bool:
    torch = sys.modules["torch"]
    is_plain = all(
        type(one) in (torch.Tensor, torch.nn.Parameter)
        and (one.device.type, one.layout) == ("cpu", torch.strided)
        and one.is_contiguous()
        and not one.is_inference()
        for one in outputs
    )
    try:
        backend = group._get_backend(torch.device("cpu"))
        return is_plain and backend.name() == "gloo" and bool(backend.options._threads > 1)
    except (RuntimeError, AttributeError):
        return False  # it has no backend for the CPU, or one that isn't gloo's own


def _around_collective(issue: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    global _late
    probe, is_async = state.probe, bool(args) and getattr(args[-1], "asyncOp", True)
    seconds = _asked.pop(thread.get_ident(), None) if is_async else None
    if probe is None or seconds is None or _late is not None:
        return issue(group, *args, **kwargs)
    with probe.unobserved():
        outputs = list(_flat(args[0]))
        late = _Late(group, outputs) if _may_be_late(group, outputs) else None
    if late is None:
        return issue(group, *args, **kwargs)
    work = issue(group, _map(lambda one: late.copies[id(one)], args[0]), *args[1:], **kwargs)
    late.works.append(work)
    _late = late
    state.start_in_python(thread.start_new_thread, _deliver_in_time, (probe, late, now() + seconds))
    return work


def _deliver_in_time(probe: Participant, late: _Late, deadline: float) -> None:
    probe.outsiders.add(thread.get_ident())
    while _late is late:
        if now() > deadline or not probe.is_current():
            _deliver_if_done(late, late.works[:1])
        time.sleep(_POLL_SECONDS)


def _deliver_if_done(late: _Late, works: list[Any]) -> None:
    for work in works:
        is_completed = type(work).is_completed
        if getattr(is_completed, "__wrapped__", is_completed)(work):
            late.deliver()


def _late_behind(work: Any) -> _Late | None:
    late = _late
    return late if late is not None and any(one is work for one in late.works) else None


def _around_barrier(issue: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    """gloo's barrier waits for all that was issued before it."""
    __tracebackhide__ = True
    work, late = issue(group, *args, **kwargs), _late
    if late is not None and late.group is group and work is not None:
        late.works.append(work)
    return work


def _around_shutdown(shutdown: Callable[[Any], None], group: Any) -> None:
    if (late := _late) is not None and late.group is group:
        _deliver_if_done(late, late.works[:1])
    shutdown(group)


def _around_look(look: Callable[..., Any], work: Any, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    answer = look(work, *args, **kwargs)
    if (late := _late_behind(work)) is not None:
        _deliver_if_done(late, [work])
    return answer


def _restored(value: Any) -> Any:
    """A result as the caller expects it: with its own tensors in place of the copies."""
    return _map(lambda one: next((own for copy, own in _originals if copy is one), one), value)


def _around_result(result: Callable[[Any], Any], work: Any) -> Any:
    __tracebackhide__ = True
    return _restored(_around_look(result, work))


def _around_future(get_future: Callable[[Any], Any], work: Any) -> Any:
    future, late = get_future(work), _late_behind(work)

    def deliver(done: Any) -> Any:
        value = done.wait()
        if late is not None:
            late.deliver()
        return _restored(value)

    return future if late is None else future.then(deliver)
