"""Says which trial this process, and this thread, is in."""

from __future__ import annotations

import os as shared_os
from _thread import get_ident, get_native_id

from pytest_raceprobe.agent.session import environ

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pytest_raceprobe.agent.session.participant import Participant

probe: Participant | None = None


def probe_of_this_thread() -> Participant | None:
    """Return the probe, if this thread is an actor in a trial that isn't over."""
    current = probe
    if current is not None and get_ident() in current.actors and current.is_current():
        return current
    return None


def start_in_python(start: Callable[..., Any], *args: Any) -> Any:
    """Call a function that starts a thread, which from outside would look like a native one."""
    __tracebackhide__ = True
    if (current := probe) is None or not current.plan["follows_native"]:
        return start(*args)
    current.shared.set_starter(get_native_id(), True)
    try:
        return start(*args)
    finally:
        current.shared.set_starter(get_native_id(), False)


def was_started_by_a_trial() -> bool:
    """Whether this process is part of another's trial, even if it couldn't join that."""
    return probe is not None or environ.VARIABLE in shared_os.environ


def jitter(label: str) -> None:
    """Mark a place to pause. Outside a provoked trial it does nothing."""
    current = probe
    if current is not None:
        current.at_label(str(label))
