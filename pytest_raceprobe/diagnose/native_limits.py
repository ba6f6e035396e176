"""Makes a timer of a limit in native code, which no hook of ours sees being set.

A statement has given up on one if it ended while another actor was still held, at the time that the
kernel had shown a wait of its process to be due. A group's limit is kept by a thread of the group.
"""

from collections.abc import Sequence
from itertools import pairwise

from pytest_raceprobe.diagnose.evidence import Incident
from pytest_raceprobe.model.records import NativeWaitSeen
from pytest_raceprobe.model.trace import Event, Timer, Trace

# By how much a statement may outlast its limit, as it takes time to raise.
_SLACK_SHARE, _LEAST_SLACK = 0.25, 0.02


def outlasted(trace: Trace, seen: Sequence[NativeWaitSeen], failure: Incident) -> Timer | None:
    """Return the last such limit of the actor that failed."""
    own = [
        one
        for one in trace.events
        if one.actor == failure.actor and one.site and one.time < failure.time
    ]
    if not (own and seen):
        return None
    own = [event for event in own if event.strand == own[-1].strand]
    spans = list(pairwise([*own, own[-1]._replace(time=failure.time)]))
    lines = {frame[:2] for frame in failure.frames}
    for event, following in reversed(spans):
        began, ended = event.time, following.time
        is_own_doing = any(
            one.strand != event.strand and one.began < ended <= one.began + one.seconds
            for one in trace.waits
        )
        is_known = any(
            one.strand == event.strand and began <= one.began <= ended and not one.is_reading
            for one in trace.timers
        )
        if is_known or not is_own_doing:
            continue
        has_raised = trace.point(event.site)[:2] in lines
        during = [one for one in seen if one.pid == event.process and began < one.time < ended]
        if (seconds := _length(during, began, ended, has_raised=has_raised)) is not None:
            return _timer(event, seconds, ended, trace)
    return None


def _length(
    seen: list[NativeWaitSeen], began: float, ended: float, *, has_raised: bool
) -> float | None:
    """What is `left` of a wait is its whole length, if the kernel wasn't given a deadline."""
    duration = ended - began
    slack = max(_LEAST_SLACK, _SLACK_SHARE * duration)
    short_enough = [one for one in seen if one.left <= duration + slack]
    lengths = [
        one.left if one.left >= duration - slack else one.time + one.left - began
        for one in short_enough
        if one.time + one.left >= ended - slack and not one.is_sleep
    ]
    if lengths:
        return min(duration, max(lengths))
    has_polled = has_raised and any(one.is_actor for one in short_enough)
    return duration if has_polled else None


def _timer(event: Event, seconds: float, ended: float, trace: Trace) -> Timer:
    where = trace.point(event.site)[:2]
    via = trace.point(event.via.site)[:2] if event.via else None
    key = "{}:{} in native code".format(*via or where)
    return Timer(
        event.time, event.actor, event.strand, "limit", seconds, where, via, key, ended, True, True
    )
