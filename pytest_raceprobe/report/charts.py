"""The geometry of the HTML page's charts. Positions and sizes are percentages."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from pytest_raceprobe.report import words
from pytest_raceprobe.report.model import Counts, Entry, Span
from pytest_raceprobe.report.runs.trend import TrendPoint
from pytest_raceprobe.report.stats import interval, rate

RATE_TICKS = (0.0, 0.01, 0.1, 0.25, 0.5, 1.0)
# The marks on a trend's axis, by the rate at its upper edge.
_TREND_TICKS = {
    0.01: (0.0, 0.001, 0.005, 0.01),
    0.1: (0.0, 0.01, 0.05, 0.1),
    0.25: (0.0, 0.01, 0.05, 0.1, 0.25),
    0.5: (0.0, 0.01, 0.1, 0.25, 0.5),
    1.0: (0.0, 0.05, 0.25, 0.5, 1.0),
}
_FEWEST_TIME_BARS = 9
_MOST_LANES = 24
_MOST_SPANS_PER_LANE = 200
# How much of a hang's timeline goes to what led up to it, however long the hang then lasted.
_BEFORE_A_HANG = 50.0


def rate_position(fraction: float, top: float = 1.0) -> float:
    """A square-root scale: it spreads out the rare rates and, unlike a log scale, has a zero."""
    return round(100 * math.sqrt(fraction / top), 1)


@dataclass(frozen=True)
class RateBar:
    """A rate and the ends of its 95% interval, as positions."""

    low: float
    estimate: float
    high: float


def rate_bar(counts: Counts, top: float = 1.0) -> RateBar | None:
    bounds = interval(counts.failures, counts.trials)
    if bounds is None:
        return None
    return RateBar(*(rate_position(value, top) for value in (bounds[0], rate(counts), bounds[1])))


@dataclass(frozen=True)
class TrendChart:
    """One kind of rate, with a column for each run."""

    ticks: list[tuple[str, float]]  # label and position
    columns: list[tuple[TrendPoint, RateBar | None]]


def trend_chart(points: Sequence[TrendPoint]) -> TrendChart:
    intervals = [interval(p.counts.failures, p.counts.trials) for p in points if p.counts]
    highest = max((bounds[1] for bounds in intervals if bounds), default=1.0)
    top = next(top for top in _TREND_TICKS if top >= highest)
    ticks = [(words.percent(tick), rate_position(tick, top)) for tick in _TREND_TICKS[top]]
    return TrendChart(ticks, [(p, rate_bar(p.counts, top) if p.counts else None) for p in points])


@dataclass(frozen=True)
class Histogram:
    """A test's trials by duration."""

    bars: list[tuple[int, str]]  # height and description
    shortest: str
    median: str
    longest: str


def histogram(times: Mapping[int, int]) -> Histogram | None:
    filled = [bucket for bucket, trials in times.items() if trials]
    if not filled:
        return None
    margin = max(0, _FEWEST_TIME_BARS - (max(filled) - min(filled))) // 2
    buckets = range(min(filled) - margin, max(filled) + margin + 1)
    trials = [times.get(bucket, 0) for bucket in buckets]
    middle = next(i for i, so_far in enumerate(accumulate(trials)) if 2 * so_far >= sum(trials))

    def edge(bucket: float) -> str:
        return words.milliseconds(float(f"{2 ** (bucket / 4):.2g}"))

    bars = [
        (
            math.ceil(100 * number / max(trials)),
            f"{edge(bucket)} to {edge(bucket + 1)}: {words.count(number, 'trial')}",
        )
        for bucket, number in zip(buckets, trials, strict=True)
    ]
    return Histogram(bars, edge(buckets.start), edge(buckets[middle] + 0.5), edge(buckets.stop))


@dataclass(frozen=True)
class Timeline:
    """When each actor of one failing trial ran, was paused, and was stuck."""

    ticks: list[tuple[str, float]]  # label and position
    squeezed_from: tuple[str, float] | None  # the tick after which the scale is smaller
    has_stuck: bool
    lanes: dict[str, list[tuple[Span, float, float]]]  # by actor: span, left edge, width
    actors_left_out: int


def timeline(spans: Sequence[Span]) -> Timeline | None:
    end_ms = max((span.end_ms for span in spans), default=0)
    if end_ms <= 0:
        return None
    by_actor: dict[str, list[Span]] = {}
    for span in sorted(spans, key=lambda span: span.start_ms - span.end_ms):  # longest first
        by_actor.setdefault(span.actor, []).append(span)
    held = {span.actor for span in spans if span.kind == "pause" or span.is_stuck}
    shown = sorted(by_actor, key=lambda actor: (actor not in held, len(actor)))[:_MOST_LANES]
    has_stuck = any(span.is_stuck for span in spans)
    last_event = max(span.end_ms if span.kind == "pause" else span.start_ms for span in spans)
    is_squeezed = has_stuck and 0 < last_event < end_ms / 4

    def position(ms: float) -> float:
        ms = min(end_ms, max(0.0, ms))
        if not is_squeezed:
            return 100 * ms / end_ms
        if ms <= last_event:
            return _BEFORE_A_HANG * ms / last_event
        return _BEFORE_A_HANG + (100 - _BEFORE_A_HANG) * (ms - last_event) / (end_ms - last_event)

    def placed(span: Span) -> tuple[Span, float, float]:
        left = position(span.start_ms)
        return span, round(left, 2), round(max(0.0, position(span.end_ms) - left), 2)

    def tick(ms: float) -> tuple[str, float]:
        return words.milliseconds(ms), round(position(ms), 2)

    lanes = {
        actor: [placed(span) for span in by_actor[actor][:_MOST_SPANS_PER_LANE]]
        for actor in sorted(shown, key=_actor_order)
    }
    times = (0, last_event, end_ms) if is_squeezed else (end_ms * part / 4 for part in range(5))
    squeezed_from = tick(last_event) if is_squeezed else None
    return Timeline(
        [*map(tick, times)], squeezed_from, has_stuck, lanes, len(by_actor) - len(lanes)
    )


def _actor_order(actor: str) -> tuple[int, str]:
    """rank2 and its threads come before rank10."""
    return len(actor.partition("/")[0]), actor


def grid_place(entry: Entry) -> tuple[str, str] | None:
    """The start method, and the backend with the world size, of a test that has ranks."""
    method, size = entry.settings.get("start_method"), entry.settings.get("world_size")
    if not method or not size:
        return None
    return str(method), f"{size} {entry.settings.get('backend') or 'plain'} rank{'s' * (size != 1)}"


def grid(entries: Sequence[Entry]) -> dict[str, dict[str, list[Entry]]]:
    """The tests that have ranks, by `grid_place`. Every row has every column."""
    places = [(place, entry) for entry in entries if (place := grid_place(entry))]
    # By backend, and then 2 ranks before 10.
    columns = sorted({place[1] for place, _ in places}, key=lambda c: (c.split()[1:2], len(c), c))
    rows: dict[str, dict[str, list[Entry]]] = {}
    for (method, column), entry in places:
        rows.setdefault(method, {column: [] for column in columns})[column].append(entry)
    return dict(sorted(rows.items()))
