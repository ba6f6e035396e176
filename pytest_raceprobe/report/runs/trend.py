"""Each test's failure rate over many runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pytest_raceprobe.report import stats, verdict, words
from pytest_raceprobe.report.model import Counts, Entry, Report
from pytest_raceprobe.report.rates import Basis, changed_setting, steady_rates
from pytest_raceprobe.report.runs.merge import add, merge_reports

# An "auto" search adapts to what it finds, so its counts are shown, but never compared.
Series = Basis | Literal["provoked"]


@dataclass(frozen=True)
class TrendPoint:
    """One run's rate, or why it has none that compares with the latest."""

    run: Report
    counts: Counts | None
    left_out: str = ""


@dataclass(frozen=True)
class Spell:
    """The latest stretch of runs in which a test failed."""

    since: Report
    is_from_the_start: bool  # no earlier run has the test, so it may be older
    quiet_since: Report | None  # the first probed run after its last failure
    is_fixed: bool  # the runs from there on are more than luck

    def __str__(self) -> str:
        """Such as `flaky since 2026-01-03 (commit 0123abcd0123); fixed on 2026-01-05`."""
        text = f"flaky since {'its first run, on ' * self.is_from_the_start}{run_name(self.since)}"
        if self.quiet_since is None:
            return text
        ending = "fixed on" if self.is_fixed else "no failures, which may be luck, since"
        return f"{text}; {ending} {run_name(self.quiet_since)}"


def run_name(run: Report) -> str:
    commit = run.environment.get("commit")
    return run.started[:10] + (f" (commit {words.one_line(str(commit))[:12]})" if commit else "")


@dataclass(frozen=True)
class Trend:
    """One test over the runs."""

    entry: Entry  # from the last run that has this test
    current: bool  # that is the latest run
    new_flake: bool  # it failed in the latest run, and in no earlier one
    spell: Spell | None
    rates: dict[Series, tuple[TrendPoint, ...]]  # a point per run; empty for a single run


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


def histories(runs: Sequence[Report]) -> list[Trend]:
    """Every test of any run, ranked: those of the latest run first, and then what to fix first."""
    runs = sorted(runs, key=lambda run: run.started)
    by_test: dict[str, dict[int, Entry]] = {}
    for index, run in enumerate(runs):
        for entry in run.tests:
            by_test.setdefault(entry.nodeid, {})[index] = entry
    tests = (_history(entries, runs) for entries in by_test.values())
    return sorted(tests, key=lambda test: (not test.current, verdict.urgency(test.entry)))


def latest_run(runs: Sequence[Report]) -> Report:
    """Of runs that started together, the last one given."""
    return max(reversed(runs), key=lambda run: run.started)


def _same_run(one: Report, other: Report) -> bool:
    def identity(run: Report) -> tuple[object, ...]:
        return run.seed, run.started, [entry.nodeid for entry in run.tests]

    return identity(one) == identity(other)


def _history(entries: dict[int, Entry], runs: Sequence[Report]) -> Trend:
    last = max(entries)
    if len(runs) == 1:
        return Trend(entries[last], current=True, new_flake=False, spell=None, rates={})
    # The newest run that has a rate of each kind sets the settings that the others must match.
    references = {
        series: entry
        for entry in entries.values()
        for series in _counts(entry)
        if entry.stopped_by != "failures" or series == "provoked"
    }
    rates = {
        series: tuple(
            _point(run, entries.get(index), reference, series) for index, run in enumerate(runs)
        )
        for series, reference in sorted(references.items())
    }
    current = last == len(runs) - 1
    failed = [index for index, entry in entries.items() if entry.failures]
    is_known = any(finding.history == "known" for finding in entries[last].findings)
    is_new = current and failed == [last] and not is_known
    return Trend(entries[last], current, is_new, _spell(entries, runs), rates)


def _counts(entry: Entry) -> dict[Series, Counts]:
    counts: dict[Series, Counts] = {}
    for basis, steady in steady_rates(entry).items():
        counts[basis] = steady
    if entry.settings.get("jitter") == "auto" and entry.provoked.trials:
        counts["provoked"] = entry.provoked
    return counts


def _point(run: Report, entry: Entry | None, reference: Entry, series: Series) -> TrendPoint:
    if entry is None:
        return TrendPoint(run, None, "not run")
    counts = _counts(entry).get(series)
    if counts is None:
        return TrendPoint(run, None, f"no {series} trials")
    if series == "provoked":
        return TrendPoint(run, counts)
    if entry.stopped_by == "failures":
        return TrendPoint(run, None, "stopped at failures, which inflates a rate")
    changed = changed_setting(entry, reference, series)
    return TrendPoint(run, None, changed) if changed else TrendPoint(run, counts)


def _spell(entries: dict[int, Entry], runs: Sequence[Report]) -> Spell | None:
    """A rare flake skips runs, so only a fix ends a spell."""
    flaky: list[int] = []
    quiet: list[int] = []

    def is_fixed() -> bool:
        return _is_fixed([entries[i] for i in flaky], [entries[i] for i in quiet])

    for index, entry in entries.items():
        if entry.failures or any(recheck.failures for recheck in entry.rechecks):
            flaky = [index] if is_fixed() else [*flaky, *quiet, index]
            quiet = []
        elif flaky and (entry.gone or (entry.trials and not entry.not_probed)):
            quiet.append(index)
    if not flaky:
        return None
    quiet_since = runs[quiet[0]] if quiet else None
    return Spell(runs[flaky[0]], flaky[0] == min(entries), quiet_since, is_fixed())


def _is_fixed(flaky: Sequence[Entry], quiet: Sequence[Entry]) -> bool:
    if any(entry.gone or any(one.reached for one in entry.rechecks) for entry in quiet):
        return True
    # One search can miss what another found, so the provoked counts of one run prove nothing.
    for kind in ("natural", "provoked") if len(quiet) > 1 else ("natural",):
        before, after = (add([getattr(entry, kind) for entry in part]) for part in (flaky, quiet))
        if before.failures and after.trials and stats.fisher_p(before, after) <= stats.ALPHA:
            return True
    return False
