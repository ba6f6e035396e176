"""Joins the parts of one run: the shares of xdist workers, and the shards of CI jobs."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.report.fixes import WORST_FIRST
from pytest_raceprobe.report.model import (
    STRIP_LIMIT,
    Counts,
    Entry,
    Finding,
    Margin,
    Pairs,
    Recheck,
    Report,
    Sites,
    StoppedBy,
    Target,
)
from pytest_raceprobe.report.pairing import is_same_hang
from pytest_raceprobe.report.verdict import judge, only_warns

T = TypeVar("T")

# The earliest of these among the parts describes the whole.
_STOPS: tuple[StoppedBy, ...] = ("interrupt", "failures", "time", "trials")
_SAME_IN_EVERY_SHARD = ("jitter", "max_rate", "timing", "warm")


def merge_entries(parts: Sequence[Entry]) -> Entry:
    """One judged entry from one test's parts, given in trial order."""
    tolerated = _distinct(id_ for part in parts for id_ in part.tolerated)
    parts = [_without_tolerated(part, tolerated) for part in parts]
    ran = [part for part in parts if part.trials]
    requested = [part.requested for part in parts if part.requested is not None]
    seen = max(part.sites.seen for part in parts)
    times: Counter[int] = Counter()
    for part in parts:
        times.update(part.times)
    findings = _join_findings(_in_order(parts))
    found = {finding.summary for finding in findings}
    merged = Entry(
        nodeid=parts[0].nodeid,
        settings=next((part.settings for part in (*ran, *parts) if part.settings), {}),
        requested=sum(requested) if len(requested) == len(parts) else None,
        planned=_first(part.planned for part in parts),
        missing=sum(part.missing for part in parts),
        lost=any(part.lost for part in parts),
        stopped_by=min((part.stopped_by for part in parts), key=_STOPS.index),
        first_failure=_first_failure(parts),
        seconds=sum(part.seconds for part in parts),
        natural=add([part.natural for part in parts]),
        provoked=add([part.provoked for part in parts]),
        unpaused=sum(part.unpaused for part in parts),
        findings=findings,
        xfail=_first(part.xfail for part in parts),
        skipped=_first(part.skipped for part in parts),
        gave_up=_first(part.gave_up for part in parts),
        error=_first(part.error for part in parts),
        unreached=_in_all([part.unreached for part in ran]),
        ruled_out=_in_all([part.ruled_out for part in ran]),
        unprobed=_distinct(actor for part in parts for actor in part.unprobed),
        gone=_distinct(summary for part in parts for summary in part.gone if summary not in found),
        pairs=_join_pairs([part.pairs for part in parts]),
        tolerated=tolerated,
        sites=Sites(seen, min(seen, sum(part.sites.tried for part in parts))),
        notes=_distinct(note for part in parts for note in part.notes),
        rechecks=_join_rechecks(recheck for part in parts for recheck in part.rechecks),
        strip="".join(part.strip for part in parts)[:STRIP_LIMIT],
        times=dict(sorted(times.items())),
        margin=min(filter(None, (part.margin for part in parts)), key=_lateness, default=None),
        in_place=_first(part.in_place for part in parts),
        warm_natural=(warm := sum(part.warm_natural for part in parts)),
        why_cold=None if warm else _first(part.why_cold for part in parts),
        real_time=_first(part.real_time for part in parts),
        first_trial_seconds=_first(part.first_trial_seconds for part in parts),
        ran={
            module: _distinct(name for part in parts for name in part.ran.get(module, ()))
            for module in _distinct(module for part in parts for module in part.ran)
        },
        plain_run=_first(part.plain_run for part in parts),
        target=_join_targets([part.target for part in parts if part.target]),
    )
    merged = judge(merged)
    unfixed = {one.summary for one in merged.rechecks if one.verdict == "still_fails"}
    return replace(merged, gone=tuple(one for one in merged.gone if one not in unfixed))


def merge_reports(reports: Sequence[Report], names: Sequence[str] = ()) -> Report:
    """One judged report from the shards of a run. `names` are their files, for messages."""
    if not reports:
        raise UsageError("there are no reports to merge")
    if len(reports) == 1 and reports[0].shard is None:
        return replace(reports[0], tests=tuple(map(judge, reports[0].tests)))
    names = names or [f"report {number}" for number in range(1, len(reports) + 1)]
    shards, count = _shards_by_index(reports, names)
    by_test: dict[str, dict[int, list[Entry]]] = {}
    for index, report in shards.items():
        for entry in report.tests:
            by_test.setdefault(entry.nodeid, {}).setdefault(index, []).append(entry)
    return Report(
        seed=reports[0].seed,
        started=min(report.started for report in reports),
        environment=_join_environments(list(shards.values())),
        unfinished=any(report.unfinished for report in reports),
        not_started=_distinct(test for report in reports for test in report.not_started),
        tests=tuple(_merge_shards(parts, count) for parts in by_test.values()),
    )


def _shards_by_index(
    reports: Sequence[Report], names: Sequence[str]
) -> tuple[dict[int, Report], int]:
    """The reports in shard order and the run's number of shards, if they are of one run."""
    shards: dict[int, Report] = {}
    name_of: dict[int, str] = {}
    count = 0
    for report, name in zip(reports, names, strict=True):
        shard = report.shard
        if shard is None:
            raise UsageError(
                f"{name} is a whole run, not a shard. Shards come from --race-shard=I/N; "
                "to see whole runs together, use `raceprobe report`."
            )
        count = count or shard.count
        if report.seed != reports[0].seed:
            raise UsageError(
                f"{names[0]} has seed {reports[0].seed} and {name} has seed {report.seed}, so they "
                "aren't shards of one run. Give every shard the same --race-seed."
            )
        if shard.count != count:
            raise UsageError(
                f"{names[0]} is one of {count} shards and {name} is one of {shard.count}, so they "
                "aren't shards of one run. Give every shard the same N in --race-shard=I/N."
            )
        if shard.index in shards:
            raise UsageError(
                f"shard {shard.index}/{count} is given twice, as {name_of[shard.index]} and as "
                f"{name}, which would count its trials twice. Give each shard once."
            )
        shards[shard.index], name_of[shard.index] = report, name
    return dict(sorted(shards.items())), count


def _merge_shards(by_shard: dict[int, list[Entry]], count: int) -> Entry:
    parts = [part for entries in by_shard.values() for part in entries]
    for key in _SAME_IN_EVERY_SHARD:
        values = _distinct(str(part.settings.get(key)) for part in parts if part.trials)
        if len(values) > 1:
            raise UsageError(
                f"the shards ran {parts[0].nodeid} with different settings: {key} is "
                f"{' and '.join(values)}. Run every shard with the same options."
            )
    merged = merge_entries(parts)
    if len(by_shard) == count:
        return merged
    if merged.planned is not None and merged.requested is not None:
        unreported = merged.planned - merged.requested
        if unreported <= 0:  # there were more shards than trials
            return merged
        merged = replace(merged, requested=merged.planned, missing=merged.missing + unreported)
    present = ", ".join(map(str, by_shard))
    note = f"of {count} shards, only these reported this test: {present}"
    return judge(replace(merged, lost=True, notes=(*merged.notes, note)))


def _join_environments(shards: Sequence[Report]) -> dict[str, Any]:
    """The first shard's environment, and under `shards` where the others' differ from it."""
    first = dict(shards[0].environment)
    differences = {
        str(report.shard.index): changed
        for report in shards
        if report.shard
        and (changed := {k: v for k, v in report.environment.items() if first.get(k) != v})
    }
    return {**first, "shards": differences} if differences else first


def _without_tolerated(part: Entry, tolerated: Sequence[str]) -> Entry:
    """Takes back provoked failures for a thread exception that natural trials had elsewhere."""
    kept, excused = [], 0
    for finding in part.findings:
        if finding.id not in tolerated:
            kept.append(finding)
            continue
        if not only_warns(part, finding):
            excused += finding.count - finding.natural
        if finding.natural:  # a natural trial that failed stays failed
            kept.append(replace(finding, count=finding.natural))
    provoked = replace(part.provoked, failures=max(0, part.provoked.failures - excused))
    part = replace(part, findings=tuple(kept), provoked=provoked)
    if excused and not provoked.failures:
        strip = part.strip.replace("f", ",")
        first_failure = (strip.find("F") + 1 or part.first_failure) if part.failures else None
        part = replace(part, strip=strip, first_failure=first_failure)
    return part


def _lateness(margin: Margin) -> float:
    return margin.ms


def _first_failure(parts: Sequence[Entry]) -> int | None:
    earlier = 0
    for part in parts:
        if part.first_failure is not None:
            return earlier + part.first_failure
        earlier += part.trials
    return None


def _in_order(parts: Sequence[Entry]) -> Iterable[Finding]:
    """Yield the findings as if each part's trials had come after those of the part before it."""
    earlier = 0
    for part in parts:
        for one in part.findings:
            yield replace(one, first_trial=one.first_trial and earlier + one.first_trial)
        earlier += part.trials


def _join_findings(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    groups: dict[tuple[str, bool], list[Finding]] = {}
    for finding in findings:
        # Each part names a hang after the places that it saw first.
        hangs = (key for key, (first, *_) in groups.items() if is_same_hang(first, finding))
        groups.setdefault(next(hangs, (finding.id, finding.kind == "timing")), []).append(finding)
    joined = map(_join_alike, groups.values())
    return tuple(
        sorted(joined, key=lambda f: (not f.is_target, f.kind == "timing", -f.count, f.id))
    )


def _join_alike(group: Sequence[Finding]) -> Finding:
    best = max(group, key=_how_well_explained)
    kept = next((finding for finding in (best, *group) if finding.schedule), best)
    is_known = any(finding.history == "known" for finding in group)
    return replace(
        best,
        count=sum(finding.count for finding in group),
        natural=sum(finding.natural for finding in group),
        uncounted=0 if any(one.count for one in group) else sum(one.uncounted for one in group),
        expected=all(finding.expected for finding in group),
        is_target=any(finding.is_target for finding in group),
        first_trial=min(finding.first_trial for finding in group),
        schedule=kept.schedule,
        schedule_command=kept.schedule_command,
        history="known" if is_known else _first(finding.history for finding in group),
    )


def _join_targets(parts: Sequence[Target]) -> Target | None:
    """One part that reproduced it is enough. Else the one that tried the most speaks for all."""
    return max(parts, key=lambda target: (target.reproduced, len(target.tried)), default=None)


def _join_pairs(parts: Sequence[Pairs]) -> Pairs:
    """The parts mostly try the same pairs, so a sum would claim more than was done."""
    furthest = max(parts, key=lambda pairs: pairs.both_ways + pairs.ordered)
    return replace(furthest, seen=max(pairs.seen for pairs in parts))


def _how_well_explained(finding: Finding) -> tuple[float, ...]:
    replay = finding.confirmed
    lift = 0.0
    if replay:
        # The extra trial ranks 20/20 above 2/2.
        lift = replay.failures / (replay.trials + 1)
        lift -= replay.control.failures / (replay.control.trials + 1)
    diagnosis = len(finding.notes) + bool(finding.stacks) + bool(finding.collectives)
    return (
        bool(finding.order or finding.conditions),
        bool(finding.pauses),
        lift,
        replay is not None,
        -len(finding.pauses),
        bool(finding.explanation),
        diagnosis,
    )


def _join_rechecks(rechecks: Iterable[Recheck]) -> tuple[Recheck, ...]:
    by_token: dict[str, Recheck] = {}
    for recheck in rechecks:
        if earlier := by_token.get(recheck.token):
            recheck = replace(
                min(earlier, recheck, key=lambda one: WORST_FIRST.index(one.verdict)),
                trials=earlier.trials + recheck.trials,
                failures=earlier.failures + recheck.failures,
                reached=earlier.reached or recheck.reached,
                expected=earlier.expected and recheck.expected,
            )
        by_token[recheck.token] = recheck
    return tuple(by_token.values())


def add(counts: Sequence[Counts]) -> Counts:
    return Counts(sum(c.trials for c in counts), sum(c.failures for c in counts))


def _in_all(lists: Sequence[Sequence[str]]) -> tuple[str, ...]:
    return _distinct(
        item for items in lists for item in items if all(item in other for other in lists)
    )


def _first(values: Iterable[T | None]) -> T | None:
    return next((value for value in values if value is not None), None)


def _distinct(values: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(values))
