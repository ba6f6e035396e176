"""When each actor of a failing trial ran, was paused, and was stuck."""

from collections.abc import Sequence

from pytest_raceprobe.diagnose.evidence import Evidence
from pytest_raceprobe.diagnose.stacks import Locator, ThreadStack
from pytest_raceprobe.model.trace import Trace
from pytest_raceprobe.report.model import Span

_MOST_ACTORS, _MOST_PAUSES = 24, 60


def timeline(
    evidence: Evidence, locator: Locator, began: float, stuck: Sequence[ThreadStack], seen_at: float
) -> tuple[Span, ...]:
    """`stuck` says who was getting nowhere at the time `seen_at`, and where each stood."""

    def ms(time: float) -> float:
        return round(max(0.0, time - began) * 1000, 2)

    trace = evidence.trace
    end = max((life[-1] for life in evidence.lives.values()), default=began)
    places = {one.actor: locator.where(one.frames).removeprefix(" at ") for one in stuck}
    progress = _last_progress(trace, seen_at) if places else {}
    spans = []
    for actor in sorted(evidence.lives, key=lambda actor: actor not in places)[:_MOST_ACTORS]:
        start, stop = [*evidence.lives[actor], end][:2]
        since = max(start, progress.get(actor, start))
        if actor in places and since < min(seen_at, stop):
            spans.append(Span(actor, "run", ms(since), ms(stop), places[actor], is_stuck=True))
            stop = since
        spans.append(Span(actor, "run", ms(start), ms(stop)))
    for wait in sorted(trace.waits, key=lambda wait: -wait.seconds)[:_MOST_PAUSES]:
        point = trace.point(wait.site)
        label = f"{locator.short(point.file)}:{point.line}" if point.file else wait.site
        ended = min(end, wait.began + wait.seconds)
        spans.append(Span(wait.actor, "pause", ms(wait.began), ms(ended), label))
    return tuple(spans)


def _last_progress(trace: Trace, until: float) -> dict[str, float]:
    """Find when each actor last left a pause or came to a new line. A loop may be the hang."""
    arrivals = {(one.actor, one.site): one.time for one in reversed(trace.events)}
    moments = [(time, actor) for (actor, _), time in arrivals.items() if time < until]
    moments += [(one.began + one.seconds, one.actor) for one in trace.waits if one.began < until]
    return {actor: time for time, actor in sorted(moments)}
