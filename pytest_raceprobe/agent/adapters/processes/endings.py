"""Records how a process ends: by an exception, by an early exit, or by a signal."""

from __future__ import annotations

import sys
from _signal import SIG_DFL, SIGKILL, SIGTERM, getsignal  # type: ignore[import-not-found]
from _thread import get_ident

from pytest_raceprobe.agent.adapters import expired_waits
from pytest_raceprobe.agent.session import postmortem, state
from pytest_raceprobe.agent.session.actors import is_rank
from pytest_raceprobe.agent.session.postmortem import STACK_SIGNAL, record_error
from pytest_raceprobe.model.records import Exited, KilledItself, Signalled
from pytest_raceprobe.system.clock import trace_time
from pytest_raceprobe.system.source import stack_frames
from pytest_raceprobe.system.unpatched import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pytest_raceprobe.agent.host import Host

# A pool raises a worker's exception again in the parent only once all its ranks are back, and if
# the others wait for this one, never. Each of these is given the exception after its `self`.
_SENDERS = (
    ("multiprocessing.queues", "Queue.put"),
    ("multiprocessing.pool", "ExceptionWithTraceback.__init__"),
    ("concurrent.futures.process", "_ExceptionWithTraceback.__init__"),
)


def install(host: Host) -> None:
    def watch_child() -> None:
        if host.probe.supervises:
            if host.probe.plan["in_copy"]:
                host.wrap("os", "_exit", _around_exit)
            return
        postmortem.accounted[:] = 0, id(sys.exception())
        host.wrap("sys", "excepthook", _around_process_error)
        host.wrap("os", "_exit", _around_exit)
        for module, path in _SENDERS:
            if module in sys.modules:
                host.wrap(module, path, _around_sending)

    host.wrap("os", "kill", _around_kill)
    host.on("join", watch_child)


def _around_process_error(original: Callable[..., None], *details: Any) -> None:
    record_error(details[1], "process")
    original(*details)


def _around_exit(original: Callable[[int], None], status: int) -> None:
    probe = state.probe
    if probe is not None and probe.pid == os.getpid():
        error = sys.exception()
        # As in `finally: os._exit(status)`, which is how a forked child must end.
        if (
            status
            and error
            and id(error) not in postmortem.accounted
            and not isinstance(error, SystemExit)
        ):
            record_error(error, "process")
        elif probe.at_work:
            frames = stack_frames(sys._getframe())
            probe.log.write(Exited(probe.process, f"os._exit({status})", frames, trace_time()))
        probe.catalog.tell("exit")
        probe.finish()
    original(status)


def _around_kill(original: Callable[[int, int], None], pid: int, number: int) -> None:
    """faulthandler can't tell where these two struck, but a process that sends itself one can."""
    probe = state.probe
    if probe is not None and pid == probe.pid == os.getpid():
        is_fatal = number == SIGKILL or (number == SIGTERM and getsignal(SIGTERM) == SIG_DFL)
        if is_fatal:
            probe.catalog.tell("exit")
            with probe.unobserved() as actor:
                name = "SIGKILL" if number == SIGKILL else "SIGTERM"
                probe.log.write(
                    KilledItself(actor, name, stack_frames(sys._getframe()), trace_time())
                )
    elif probe is not None and number in (SIGKILL, SIGTERM) and get_ident() in probe.actors:
        expired_waits.before_kill(pid, f"{probe.shared.root}/{probe.epoch}-{pid}-", STACK_SIGNAL)
        probe.log.write(Signalled(pid, trace_time()))
    original(pid, number)


def _around_sending(send: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    __tracebackhide__ = True
    probe, error = state.probe, args[1] if len(args) > 1 else None
    if isinstance(error, Exception) and probe is not None and is_rank(probe.process):
        raised = error if error.__traceback__ else error.__cause__
        if raised is not None:
            record_error(raised, "process")
    send(*args, **kwargs)
