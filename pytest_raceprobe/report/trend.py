"""Each test's failure rate over many runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pytest_raceprobe.report.merge import merge_reports
from pytest_raceprobe.report.model import Counts, Entry, Report
from pytest_raceprobe.report.rates import Basis, changed_setting, steady_rates
from pytest_raceprobe.report.stats import rate


@dataclass(frozen=True)
class Point:
    """One run's rate, or why it has none that compares with the latest."""

    started: str
    counts: Counts | None
    left_out: str = ""


@dataclass(frozen=True)
class History:
    entry: Entry  # from the last run that has this test
    current: bool  # that is the latest run
    new_flake: bool  # it failed in the latest run, and in no earlier one
    first_failed: str | None
    rates: dict[Basis, tuple[Point, ...]]  # a point per run; empty for a single run


def whole_runs(named_reports: Sequence[tuple[str, Report]]) -> list[Report]:
    """The runs among some report files, oldest first: shards merged, and no run twice."""
    distinct: list[tuple[str, Report]] = []
    for name, report in sorted(named_reports, key=lambda pair: pair[1].started):
        if all(report != other for _, other in distinct):
            distinct.append((name, report))
    runs = [report for _, report in distinct if report.shard is None]
    # Nightly jobs may share a fixed seed, so a shard that comes up again starts the next run.
    sharded: dict[tuple[object, ...], list[dict[int, tuple[str, Report]]]] = {}
    for name, report in distinct:
        if shard := report.shard:
            key = (report.seed, shard.count, str(report.environment.get("commit")))
            groups = sharded.setdefault(key, [{}])
            if shard.index in groups[-1]:
                groups.append({})
            groups[-1][shard.index] = (name, report)
    for group in (group for groups in sharded.values() for group in groups):
        names, shards = zip(*group.values(), strict=True)
        merged = merge_reports(shards, names)
        if not any(_same_run(merged, run) for run in runs):  # a folder may hold both
            runs.append(merged)
    return sorted(runs, key=lambda run: run.started)


def histories(runs: Sequence[Report]) -> list[History]:
    """Every test of any run, ranked: those of the latest run first, and then by failure rate."""
    runs = sorted(runs, key=lambda run: run.started)
    by_test: dict[str, dict[int, Entry]] = {}
    for index, run in enumerate(runs):
        for entry in run.tests:
            by_test.setdefault(entry.nodeid, {})[index] = entry
    return sorted((_history(entries, runs) for entries in by_test.values()), key=_rank)


def latest_run(runs: Sequence[Report]) -> Report:
    """Of runs that started together, the last one given."""
    return max(reversed(runs), key=lambda run: run.started)


def _same_run(one: Report, other: Report) -> bool:
    def identity(run: Report) -> tuple[object, ...]:
        return run.seed, run.started, [entry.nodeid for entry in run.tests]

    return identity(one) == identity(other)


def _rank(history: History) -> tuple[object, ...]:
    entry = history.entry
    return (
        not history.current,
        -rate(entry.natural),
        -rate(entry.provoked),
        entry.outcome != "failed",
        not entry.findings,
        not entry.trials,
    )


def _history(entries: dict[int, Entry], runs: Sequence[Report]) -> History:
    last = max(entries)
    first_failed = next((index for index, entry in entries.items() if entry.failures), None)
    history = History(
        entry=entries[last],
        current=last == len(runs) - 1,
        new_flake=len(runs) > 1 and first_failed == len(runs) - 1,
        first_failed=None if first_failed is None else runs[first_failed].started,
        rates={},
    )
    if len(runs) == 1:
        return history
    # The newest run that has a rate of each basis sets the settings that the others must match.
    references = {
        basis: entry
        for entry in entries.values()
        if entry.stopped_by != "failures"
        for basis in steady_rates(entry)
    }
    rates = {
        basis: tuple(
            _point(run.started, entries.get(index), reference, basis)
            for index, run in enumerate(runs)
        )
        for basis, reference in sorted(references.items())
    }
    return replace(history, rates=rates)


def _point(started: str, entry: Entry | None, reference: Entry, basis: Basis) -> Point:
    if entry is None:
        return Point(started, None, "not run")
    if entry.stopped_by == "failures":
        return Point(started, None, "stopped at failures, which inflates a rate")
    counts = steady_rates(entry).get(basis)
    if counts is None:
        return Point(started, None, f"no {basis} trials")
    if changed := changed_setting(entry, reference, basis):
        return Point(started, None, changed)
    return Point(started, counts)
