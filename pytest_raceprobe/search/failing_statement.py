"""Reads from a failing trace what the statement that failed had used."""

from collections.abc import Hashable

from pytest_raceprobe.model.trace import Event, Trace


def resources_checked(trace: Trace) -> set[Hashable]:
    """Return the resources that the failing statement used, itself or through its calls."""
    return trace.derived(_resources_checked)


def _resources_checked(trace: Trace) -> set[Hashable]:
    uses = (access for event in events_within(trace) for access in event.accesses)
    return {one.resource for one in uses if one.mode in ("read", "write") and not one.is_weak}


def events_within(trace: Trace) -> list[Event]:
    """List the events of the failing statement, and of the jobs and tasks that it started."""
    if (failing := trace.failing) is None:
        return []
    strands, found = {failing.strand}, []
    for event in trace.events:
        if event.time < failing.time:
            continue
        leaders = (one.resource for one in event.accesses if one.mode == "follow")
        if not event.site and not strands.isdisjoint(leaders):
            strands.add(event.strand)
        elif event.strand in strands and event.site:
            found.append(event)
    return found
