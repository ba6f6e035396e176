"""Finds what a test checks, and what the lines that the search was pointed to touch."""

from collections.abc import Hashable
from typing import NamedTuple

from pytest_raceprobe.model.trace import Event, Trace

# Factors of a conflict's promise.
_AT_LEAD, _OVER_LEAD = 24.0, 12.0
_CHECKED = 3.0
_IN_TEST = 2.5  # what the test does itself is what it's about
_IN_WRITER = 1.6  # an actor that has yet to write what is checked may be sent another way


class Interest(NamedTuple):
    """What matters most in one trace."""

    checked: set[Hashable]  # resources that the test's asserts read
    writers: dict[int, float]  # the strands that write those, each with when it last did
    lead_sites: set[str]
    led_to: set[Hashable]  # resources that the leads touch


def factor(event: Event, resource: Hashable, trace: Trace) -> float:
    """Say how much sooner a conflict is to be tried for having this access."""
    interest = trace.derived(_interest)
    if _is_at(event, interest.lead_sites):
        return _AT_LEAD if event.site in interest.lead_sites else _OVER_LEAD
    if resource in interest.led_to:
        return _OVER_LEAD
    value = _IN_TEST if trace.point(event.site).file in trace.test_files else 1.0
    if resource in interest.checked:
        return value * _CHECKED
    return value * (_IN_WRITER if has_yet_to_write(event, trace) else 1.0)


def has_yet_to_write(event: Event, trace: Trace) -> bool:
    """Whether its strand writes, there or later, what the test's asserts read."""
    return event.time <= trace.derived(_interest).writers.get(event.strand, 0.0)


def _is_at(event: Event, sites: set[str]) -> bool:
    return event.site in sites or (event.via is not None and event.via.site in sites)


def _interest(trace: Trace) -> Interest:
    points = trace.points.items()
    asserts = {site for site, one in points if one.file in trace.test_files and one.checks}
    leads = {site for site, one in points if (one.file, one.line) in trace.leads}

    def touched(sites: set[str]) -> set[Hashable]:
        events = (one for one in trace.events if _is_at(one, sites)) if sites else ()
        uses = (access for event in events for access in event.accesses if not access.is_weak)
        return {access.resource for access in uses if access.mode in ("read", "write")}

    checked = touched(asserts)
    writers = {
        event.strand: event.time
        for event in trace.events
        if event.actor != "main"
        and any(one.mode == "write" and one.resource in checked for one in event.accesses)
    }
    return Interest(checked, writers, leads, touched(leads))
