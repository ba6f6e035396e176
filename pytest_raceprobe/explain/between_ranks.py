"""Tells a race between two ranks, whose cure is nearly always for one to wait for the other."""

from pytest_raceprobe.explain import places
from pytest_raceprobe.model.trace import Event, Trace
from pytest_raceprobe.report.causes import RankAhead
from pytest_raceprobe.search.orders import family, rank_of


def ranks(early: Event, late: Event) -> tuple[str, str] | None:
    """Name the ranks of two events, if they are two."""
    first, second = rank_of(early.actor), rank_of(late.actor)
    return (first, second) if first and second and first != second else None


def in_project(event: Event, trace: Trace) -> Event:
    """Move a use of a file from the library that makes it to the line that asked for it."""
    call = places.call_from_test(event, trace)
    own = event.place if places.is_by_user(event, trace) else places.users_line(event, trace)
    if call is None or own is None or trace.point(own.site).file in trace.test_files:
        return event
    return event._replace(site=own.site, visit=own.visit, via=call[0].place)


def call_served(event: Event, trace: Trace) -> str | None:
    """Name the function that a peer has called by RPC, if this event is part of that."""
    if not (rank_of(event.actor) and family(event.actor).endswith("/rpc")):
        return None
    outermost = [event, *places.open_statements(event, trace)][-1]
    return trace.point(outermost.site).function


def as_caller(event: Event, trace: Trace) -> Event:
    """A library's own RPC says only how far the peer that sent it has got in the user's code."""
    if trace.point(event.site).is_own or event.via or not call_served(event, trace):
        return event
    peers = (one for one in reversed(trace.events) if one.time < event.time and ranks(one, event))
    own = (one for one in peers if one.site and trace.point(one.site).is_own)
    return next((one for one in own if one.actor == rank_of(one.actor)), event)


def _call_under_way(rank: str, event: Event, trace: Trace) -> tuple[Event, str] | None:
    """Find the call that a rank's main thread was in, at the time of an event of any thread."""
    own = (one for one in reversed(trace.events) if one.actor == rank and one.site)
    latest = next((one for one in own if one.time <= event.time), None)
    return latest and places.call_from_test(latest, trace)


def who_is_ahead(early: tuple[Event, Trace], late: tuple[Event, Trace]) -> RankAhead | None:
    """Say who has to wait for whom, and in which call, if both make the same."""
    first, second = early[0].actor, late[0].actor
    if (names := ranks(early[0], late[0])) is None:
        if first == rank_of(second) and (call := call_served(*late)):
            return RankAhead(first, second, "left its callers", call)
        if second == rank_of(first) and (call := call_served(*early)):
            return RankAhead(first, second, "called early", call)
        return None
    ahead, behind = names
    gone_on, still_in = places.call_from_test(*early), _call_under_way(behind, *late)
    if gone_on and still_in and still_in[1] and gone_on[0].site != still_in[0].site:
        before = (one for one in early[1].events if one.time < early[0].time)
        if any((one.actor, one.site) == (ahead, still_in[0].site) for one in before):
            return RankAhead(ahead, behind, "left the call", still_in[1])
    return RankAhead(ahead, behind)
