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
    return replace(trace, events=events, failing=failing, failed_at=failure.time)


def _failing(trace: Trace, failure: Incident) -> Event | None:
    """The innermost line of the user's own in its traceback, in a call that never returned."""
    own = {(one.file, one.line): site for site, one in trace.points.items() if _is_line(site, one)}
    returned = {
        (event.strand, event.frame)
        for event in trace.events
        if event.site.endswith(sites.RETURN_TEXT)
    }
    starts = [
        event
        for event in trace.events
        if event.phase == "start" and (event.strand, event.frame) not in returned
    ]
    found: Event | None = None
    for site in (own[frame[:2]] for frame in failure.frames if frame[:2] in own):
        # An earlier call may have raised there too, and been caught.
        events = [
            one
            for one in starts
            if one.site == site
            if found is None or one.strand != found.strand or one.time >= found.time
        ]
        # A pool raises its worker's exception again in another actor.
        found = max(events, key=lambda one: (one.actor == failure.actor, one.time), default=found)
    return found if found is not None and found.visit < STEADY_VISITS else None


def _is_line(site: str, point: Point) -> bool:
    return point.is_own and not site.endswith(sites.RETURN_TEXT)
