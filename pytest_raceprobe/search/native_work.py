"""Relates what a native thread does to the statements of its process."""

from collections.abc import Sequence

from pytest_raceprobe.model import sites
from pytest_raceprobe.model.trace import STRAND_BITS, Event, Trace


def _statements(trace: Trace) -> dict[int, list[Event]]:
    by_process: dict[int, list[Event]] = {}
    for event in trace.events:
        is_line = (
            event.site and event.phase == "start" and not event.site.endswith(sites.RETURN_TEXT)
        )
        if is_line and trace.point(event.site).is_own:
            by_process.setdefault(event.process, []).append(event)
    return by_process


def statements_before(time: float, strand: int, trace: Trace) -> list[Event]:
    """List the user's statements that a strand's process had begun by then, the latest first."""
    statements = trace.derived(_statements).get(strand >> STRAND_BITS, [])
    return [event for event in reversed(statements) if event.time <= time]


def work_began(time: float, strand: int, trace: Trace) -> float:
    """Return when a native thread took up the work that it had in hand at this time."""
    own = (one for one in reversed(trace.native) if one.strand == strand and one.time <= time)
    return next((one.time for one in own if one.is_new_work), time)


def later_name(actor: str, strand: int, trace: Trace, others: Sequence[Trace]) -> str:
    """Return the name that a thread without one goes on to give itself, in this run or in another.

    There it's known by how many threads without a name its process had started before.
    """

    def unnamed(within: Trace) -> list[int]:
        return list(dict.fromkeys(one.strand for one in within.native if one.actor == actor))

    if not actor.endswith(f"/{sites.UNNAMED}") or strand not in unnamed(trace):
        return actor
    index = unnamed(trace).index(strand)
    names = (
        event.actor
        for run in (trace, *others)
        for same in unnamed(run)[index : index + 1]
        for event in run.native
        if event.strand == same and event.actor != actor
    )
    return next(names, actor)
