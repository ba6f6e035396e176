"""Finds, in a trace, the statement that raised the failure."""

from dataclasses import replace

from pytest_raceprobe.diagnose.evidence import Incident
from pytest_raceprobe.model import sites
from pytest_raceprobe.model.trace import STEADY_VISITS, Event, Point, Trace


def up_to_failure(trace: Trace, failure: Incident) -> Trace:
    """Without what the failing strand did afterwards, which is clean-up and can be no cause."""
    failing = _failing(trace, failure)
    if failing is None:
        return trace
    events, is_over = [], False
    for event in trace.events:
        if event.strand == failing.strand and event.time > failing.time and event.site:
            # Frames are numbered as they begin, so these are its own and its callers'.
            is_over |= event.frame <= failing.frame and event.place != failing.place
        if not (is_over and event.strand == failing.strand and event.site):
            events.append(event)
    return replace(trace, events=events, failing=failing)


def _failing(trace: Trace, failure: Incident) -> Event | None:
    """The innermost line of the user's own in its traceback, in a call that never returned."""
    own = {(one.file, one.line): site for site, one in trace.points.items() if _is_line(site, one)}
    lines = (frame[:2] for frame in reversed(failure.frames))
    site = next((own[line] for line in lines if line in own), None)
    returned = {
        (event.strand, event.frame)
        for event in trace.events
        if event.site.endswith(sites.RETURN_TEXT)
    }
    events = [
        event
        for event in trace.events
        if event.site == site and event.phase == "start"
        if (event.strand, event.frame) not in returned
    ]
    # A pool raises its worker's exception again in another actor.
    event = max(events, key=lambda one: (one.actor == failure.actor, one.time), default=None)
    return event if event is not None and event.visit < STEADY_VISITS else None


def _is_line(site: str, point: Point) -> bool:
    return point.is_own and not site.endswith(sites.RETURN_TEXT)
