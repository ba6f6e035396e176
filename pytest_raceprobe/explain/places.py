"""Moves a step from a library's plumbing to the line that its user wrote."""

from collections.abc import Hashable, Iterator
from math import inf

from pytest_raceprobe.model import sites
from pytest_raceprobe.model.trace import Event, Place, Trace
from pytest_raceprobe.system import source

_MOST_STARTERS = 6


def is_plumbing(event: Event, trace: Trace) -> bool:
    """Whether its line is the standard library's, a pytest plugin's or a mock's."""
    point, module = trace.point(event.site), sites.split(event.site)[0]
    if not point.file or point.file in trace.test_files:
        return False
    return source.is_standard(point.file) or source.is_plugin(module) or module == "mock.mock"


def is_by_user(event: Event, trace: Trace) -> bool:
    point = trace.point(event.site)
    return point.is_own and not (point.file and source.is_vendored(point.file))


def starter(event: Event, trace: Trace) -> Event | None:
    """Find the statement that started the thread, job, task or process of an event.

    If none of the starter's statements was recorded, it's the one that started the starter.
    """
    link = _start(event.strand, trace)
    for _ in range(_MOST_STARTERS):
        if link is None:
            break
        leader, time = link
        own = (one for one in reversed(trace.events) if one.strand == leader)
        if found := next((one for one in own if one.site and one.time <= time), None):
            return found
        link = _start(leader, trace)
    return None


def _start(strand: Hashable, trace: Trace) -> tuple[Hashable, float] | None:
    """Return the strand that started this one, and when."""
    for link in trace.events:
        if link.strand == strand and link.site:
            break  # what it follows later, it has joined
        for access in link.accesses if link.strand == strand else ():
            if access.mode == "follow":
                return access.resource, link.time
    return None


def users_line(event: Event, trace: Trace) -> Place | None:
    """Find the user's own line that led to a library's: in its strand, or in its starter's."""
    origin: Event | None = event
    for _ in range(0 if is_by_user(event, trace) else _MOST_STARTERS):
        if origin is None or origin.via is not None:
            return origin and origin.via
        if (origin := starter(origin, trace)) is not None and is_by_user(origin, trace):
            return origin.place
    return None


def out_of_plumbing(event: Event, trace: Trace) -> Event:
    """Return the event as it's to be shown: at the nearest line that led there from outside."""
    origin: Event | None = event
    for _ in range(_MOST_STARTERS):
        if origin is None:
            break
        if is_plumbing(origin, trace):
            origin = _caller(origin, trace) or starter(origin, trace)
        else:
            return event._replace(site=origin.site, visit=origin.visit, via=origin.via)
    return event


def call_from_test(event: Event, trace: Trace) -> tuple[Event, str] | None:
    """Find the test's statement that led to an event, through any threads and tasks.

    Returns it with the name of the function that it was calling, if that was recorded.
    """
    origin: Event | None = event
    callee = ""
    for _ in range(_MOST_STARTERS):
        for one in open_statements(origin, trace) if origin else ():
            point = trace.point(one.site)
            if point.file in trace.test_files:
                return one, callee
            callee = callee if "<" in point.function else point.function
        origin = origin and starter(origin, trace)
    return None


def open_statements(event: Event, trace: Trace) -> Iterator[Event]:
    """Yield the statement that each call under way in an event's strand was at, innermost first."""
    innermost = inf  # frames are numbered as they begin, so a caller's number is lower
    for one in reversed(trace.events):
        is_earlier = one.strand == event.strand and one.site and one.time <= event.time
        if is_earlier and one.frame < innermost:
            innermost = one.frame or innermost  # a held statement that never ran has none
            if not one.site.endswith(sites.RETURN_TEXT):
                yield one


def _caller(event: Event, trace: Trace) -> Event | None:
    """Find the latest statement outside plumbing whose call hadn't returned."""
    for one in open_statements(event, trace):
        if not is_plumbing(one, trace):
            return one
    return (
        event._replace(site=event.via.site, visit=event.via.visit, via=None) if event.via else None
    )
