"""Each test's failure rate over many runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pytest_raceprobe.report import verdict, words
from pytest_raceprobe.report.model import Counts, Entry, Report
from pytest_raceprobe.report.rates import Basis, changed_setting, steady_rates
from pytest_raceprobe.report.runs.lineage import Lineage
from pytest_raceprobe.report.runs.merge import add, merge_reports

# An "auto" search adapts to what it finds, so its counts are shown, but never compared.
Series = Basis | Literal["provoked"]

_DAY, _MINUTE, _SECOND = map(len, ("2026-01-31", "2026-01-31T02:00", "2026-01-31T02:00:00"))


@dataclass(frozen=True)
class TrendPoint:
    """One run's rate, or why it has none that compares with the latest."""

    run: str
    counts: Counts | None
    left_out: str = ""


@dataclass(frozen=True)
class Spell:
    """The latest stretch of runs in which a test failed. Runs are given by their names."""

    since: str
    is_from_the_start: bool  # no earlier run has the test, so it may be older
    natural: Counts  # its trials without pauses, since then
    quiet_since: str | None = None  # the first probed run after its last failure
    fixed_on: str | None = None  # the run by which all its findings were proved fixed

    def __str__(self) -> str:
        """Such as `flaky since 2026-01-03 (commit 0123abcd0123); fixed on 2026-01-05`."""
        text = f"flaky since {'its first run, on ' * self.is_from_the_start}{self.since}"
        if self.fixed_on:
            return f"{text}; fixed on {self.fixed_on}"
        if self.quiet_since:
            return f"{text}; no failures, which may be luck, since {self.quiet_since}"
        return text


@dataclass(frozen=True)
class Trend:
    """One test over the runs."""

    entry: Entry  # from the last run that has this test
    last_run: str  # the name of that run
    current: bool  # that is the latest run
    new_flake: bool  # it failed in the latest run, and in no earlier one
    spell: Spell | None
    rates: dict[Series, tuple[TrendPoint, ...]]  # a point per run; empty for a single run
    lineage: Lineage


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
    names = run_names(runs)
    tests = (_history(entries, names) for entries in by_test.values())
    return sorted(tests, key=lambda test: (not test.current, verdict.urgency(test.entry)))


def latest_run(runs: Sequence[Report]) -> Report:
    """Of runs that started together, the last one given."""
    return max(reversed(runs), key=lambda run: run.started)


def run_names(runs: Sequence[Report]) -> list[str]:
    """Name each run by its day and commit, and by as much of its time as tells it from the rest."""
    names = []
    for index, run in enumerate(runs):
        day = [other.started for other in runs if other.started[:_DAY] == run.started[:_DAY]]
        lengths = (n for n in (_DAY, _MINUTE) if len({start[:n] for start in day}) == len(day))
        name = run.started[: next(lengths, _SECOND)].replace("T", " ")
        if day.count(run.started) > 1:
            name += f" #{sum(other.started == run.started for other in runs[: index + 1])}"
        if commit := run.environment.get("commit"):
            edits = " with uncommitted edits" if run.environment.get("uncommitted") else ""
            name += f" (commit {words.one_line(str(commit))[:12]}{edits})"
        names.append(name)
    return names


def _same_run(one: Report, other: Report) -> bool:
    def identity(run: Report) -> tuple[object, ...]:
        return run.seed, run.started, [entry.nodeid for entry in run.tests]

    return identity(one) == identity(other)


def _history(entries: dict[int, Entry], runs: Sequence[str]) -> Trend:
    last = max(entries)
    lineage, spell = _follow(entries, runs)
    if len(runs) == 1:
        return Trend(
            entries[last], runs[0], True, new_flake=False, spell=None, rates={}, lineage=lineage
        )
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
    failed = [index for index, entry in entries.items() if _has_failed(entry)]
    is_known = any(finding.history == "known" for finding in entries[last].findings)
    is_new = current and failed == [last] and entries[last].failures > 0 and not is_known
    return Trend(entries[last], runs[last], current, is_new, spell, rates, lineage)


def _counts(entry: Entry) -> dict[Series, Counts]:
    counts: dict[Series, Counts] = {}
    for basis, steady in steady_rates(entry).items():
        counts[basis] = steady
    if (alone := entry.natural).trials:
        counts["natural"] = alone
    if entry.settings.get("jitter") == "auto" and entry.provoked.trials:
        counts["provoked"] = entry.provoked
    return counts


def _point(run: str, entry: Entry | None, reference: Entry, series: Series) -> TrendPoint:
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


def _follow(entries: dict[int, Entry], runs: Sequence[str]) -> tuple[Lineage, Spell | None]:
    """A rare flake skips runs, and an edit can hide one, so only a proved fix ends a spell."""
    lineage, spell = Lineage(), None
    for index, entry in entries.items():
        run = runs[index]
        lineage.add(run, entry)
        if _has_failed(entry):
            if spell is None or spell.fixed_on:
                spell = Spell(run, index == min(entries), Counts())
            spell = replace(spell, quiet_since=None)
        elif spell and not spell.fixed_on:
            if lineage.is_all_fixed and any(one.fixed_on == run for one in lineage.findings):
                spell = replace(spell, fixed_on=run)
            elif entry.trials and not entry.not_probed:
                spell = replace(spell, quiet_since=spell.quiet_since or run)
        if spell and not spell.fixed_on:
            spell = replace(spell, natural=add([spell.natural, entry.natural]))
    return lineage, spell


def _has_failed(entry: Entry) -> bool:
    return (
        entry.failures > 0
        or any(not verdict.only_warns(entry, finding) for finding in entry.findings)
        or any(recheck.fails for recheck in entry.rechecks)
    )
