"""The table of failure rates with which a run ends, if it was made to measure them."""

from collections.abc import Sequence

from pytest_raceprobe.report import words
from pytest_raceprobe.report.model import Counts, Entry
from pytest_raceprobe.report.rates import steady_rates
from pytest_raceprobe.report.stats import interval, rate

_MOST_ROWS = 200  # unless verbose. Tests that failed are all shown


def is_for_its_rate(entry: Entry) -> bool:
    return entry.settings.get("jitter") in ("off", "random") and entry.trials > 0


def table(entries: Sequence[Entry], *, verbose: bool = False) -> list[str]:
    """The worst first. Of equal rates, the one that may be the highest."""
    rows = [
        (counts, entry.nodeid, _remark(entry, basis))
        for entry in filter(is_for_its_rate, entries)
        for basis, counts in steady_rates(entry).items()
    ]
    if not rows:
        return []
    rows.sort(key=lambda row: (-rate(row[0]), -_highest(row[0])))
    shown = [row for place, row in enumerate(rows) if verbose or place < _MOST_ROWS or rate(row[0])]
    cells = [
        [
            words.ratio(counts),
            words.percent(rate(counts)),
            words.interval_text(counts),
            words.one_line(f"{test}  ({remark})" if remark else test),
        ]
        for counts, test, remark in shown
    ]
    lines = words.aligned([["failed", "rate", "95% interval", "test"], *cells])
    hidden = len(rows) - len(shown)
    more = [f"  and {hidden} more with no failure (-v lists them)"] if hidden else []
    return ["Failure rates, the worst first:", *lines, *more]


def _highest(counts: Counts) -> float:
    bounds = interval(counts.failures, counts.trials)
    return bounds[1] if bounds else 1.0


def _remark(entry: Entry, basis: str) -> str:
    remarks = [words.how_children_started(entry) if basis == "natural" else "under random pauses"]
    if entry.stopped_by == "failures":
        remarks.append("stopped at a failure, which inflates the rate")
    return "; ".join(filter(None, remarks))
