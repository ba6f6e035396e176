"""Aims an earlier finding's pauses at today's code, where an edit may have reworded their lines."""

from collections.abc import Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from fnmatch import fnmatchcase
from typing import NamedTuple

from pytest_raceprobe.model import sites
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.trace import Event, Trace
from pytest_raceprobe.search import orders

# A line's likeness is that of its text, from 0 to 1, plus these for its function and its actor.
_SAME_FUNCTION, _SAME_ACTOR = 0.4, 0.2
# From here on it's taken for the old line: the same text, or a like one in the same function.
_CLOSE = 1.0
_OTHER_LINES = 2  # an edit may have moved the window to a neighbour


class Retraced(NamedTuple):
    """A schedule for today's code."""

    schedule: Schedule
    is_close: bool  # each pause is at the line that it was at, as that now reads


class _Match(NamedTuple):
    likeness: float
    event: Event  # an actor's last arrival at a line


def retrace(schedule: Schedule, survey: Trace) -> list[Retraced]:
    """List the schedules that come nearest to an earlier one, the nearest first."""
    lines = {(one.actor, one.site): one for one in survey.events if one.site}
    matches = [_matches(pause.actor, pause.at, lines, survey) for pause in schedule.pauses]
    if not matches or not all(matches):
        return []

    def moved(number: int, match: _Match) -> Pause:
        return _moved(schedule.pauses[number], match.event, lines, survey)

    nearest = tuple(moved(number, found[0]) for number, found in enumerate(matches))
    is_close = all(found[0].likeness >= _CLOSE for found in matches)
    ways = {nearest: is_close}
    ways.setdefault(tuple(map(_outwaiting, nearest)), False)
    for match in _neighbours(matches[0]):
        ways.setdefault((_outwaiting(moved(0, match)), *nearest[1:]), False)
    return [Retraced(replace(schedule, pauses=pauses), close) for pauses, close in ways.items()]


def _matches(
    actor: str, site: str, lines: dict[tuple[str, str], Event], survey: Trace
) -> list[_Match]:
    """Rank the lines that could be this one: those of its function, or of the user's own code."""
    if not (site := sites.split_native(site)[1]):
        return []
    _, function, text = sites.split(sites.without_moment(site)[0])
    found = []
    for event in lines.values():
        _, its_function, its_text = sites.split(event.site)
        if its_function == function or its_text == text or survey.point(event.site).is_own:
            likeness = SequenceMatcher(None, text or function, its_text or its_function).ratio()
            likeness += _SAME_FUNCTION * (its_function == function)
            found.append(_Match(likeness + _SAME_ACTOR * fnmatchcase(event.actor, actor), event))
    return sorted(found, key=lambda match: -match.likeness)


def _neighbours(matches: list[_Match]) -> Iterator[_Match]:
    """Yield the next likeliest lines of the same actor."""
    others = [one for one in matches[1:] if one.event.actor == matches[0].event.actor]
    yield from others[:_OTHER_LINES]


def _moved(pause: Pause, event: Event, lines: dict[tuple[str, str], Event], survey: Trace) -> Pause:
    inside = sites.moment(event.site, moment := sites.without_moment(pause.at)[1])
    has_moment = moment == sites.STORE or inside in survey.point(event.site).inside
    if pause.is_native:
        pause = replace(pause, at=sites.native(sites.split_native(pause.at)[0], event.site))
    else:
        at = inside if has_moment else event.site
        pause = replace(pause, actor=_actor(pause.actor, event), at=at)
    pause = replace(pause, visit=pause.visit and min(pause.visit, event.visit))
    if pause.until is None or not pause.is_order or pause.until in sites.ENDINGS:
        return pause
    awaited = _matches(pause.by or "*", pause.until, lines, survey)
    if not awaited or awaited[0].likeness < _CLOSE:
        return replace(pause, until=sites.IDLE, by=None, until_visit=None)
    other = awaited[0].event
    is_as_it_was = sites.without_moment(pause.until)[0] == other.site
    return replace(
        pause,
        until=pause.until if is_as_it_was else other.site,
        by=pause.by and _actor(pause.by, other),
    )


def _actor(glob: str, event: Event) -> str:
    return glob if fnmatchcase(event.actor, glob) else orders.literal(event.actor)


def _outwaiting(pause: Pause) -> Pause:
    """Turn a pause of some length into one that lasts for as long as the others go on or sleep."""
    return replace(pause, ms=None, until=pause.until or sites.IDLE) if pause.on == "host" else pause
