"""What every renderer says about a test or a finding beyond its counts, as labelled lines."""

import shlex
from collections.abc import Sequence

from pytest_raceprobe.report import verdict, words
from pytest_raceprobe.report.model import Entry, Finding, Report
from pytest_raceprobe.report.trend import History, Point, latest_run

Remark = tuple[str, str]

_RECENT_RUNS = 10


def entry_remarks(entry: Entry) -> list[Remark]:
    remarks = [("problem", defect) for defect in verdict.defects(entry)]
    if stopped := _stopped(entry):
        remarks.append(("stopped", stopped))
    if entry.trials and (allowance := verdict.allowance(entry)):
        remarks.append(("limit", allowance))
    if entry.skipped is not None:
        remarks.append(("skipped", entry.skipped or "no reason given"))
    if entry.gave_up is not None:
        remarks.append(("xfail", entry.gave_up or "no reason given"))
    elif entry.xfail:
        strict = " (strict)" if entry.xfail.strict else ""
        remarks.append(("xfail", (entry.xfail.reason or "expected to fail") + strict))
    remarks += [("baseline", words.recheck_text(recheck)) for recheck in entry.rechecks]
    return remarks + note_remarks(entry.notes)


def cause_remarks(entry: Entry, finding: Finding) -> list[Remark]:
    remarks = [("cause", words.cause(pause)) for pause in finding.pauses]
    if finding.explanation:
        remarks.append(("cause", finding.explanation))
    if finding.shortest_ms is not None and all(p.ms != finding.shortest_ms for p in finding.pauses):
        shortest = words.milliseconds(finding.shortest_ms)
        remarks.append(("cause", f"the shortest pause that fails is {shortest}"))
    if verdict.only_warns(entry, finding):
        text = "a long pause outlasted a timeout or sleep of the test's own; counted as no failure"
        remarks.append(("timing", text))
    return remarks


def finding_remarks(entry: Entry, finding: Finding) -> list[Remark]:
    remarks = cause_remarks(entry, finding)
    if finding.replay:
        remarks.append(("replay", words.replay_counts(finding)))
        remarks.append(("replay", replay_command(entry, finding)))
        if finding.replay.pinned:
            remarks.append(("pin", finding.replay.pinned))
    return remarks + note_remarks(finding.notes)


def note_remarks(notes: Sequence[str]) -> list[Remark]:
    return [("note", note) for note in notes]


def trend_remarks(history: History) -> list[Remark]:
    remarks = [("trend", "new flake: it failed in no earlier run")] if history.new_flake else []
    if not history.current:
        remarks.append(("trend", "not in the latest run; this is its last result"))
    for basis, points in history.rates.items():
        remarks.append(("trend", f"{basis}, oldest first: {trend_text(points)}"))
    return remarks


def trend_text(points: Sequence[Point]) -> str:
    """The most recent runs' counts, with a dash for a run that is left out."""
    recent = [words.ratio(p.counts) if p.counts else "-" for p in points[-_RECENT_RUNS:]]
    return ("... " if len(points) > _RECENT_RUNS else "") + " ".join(recent)


def run_description(runs: Sequence[Report]) -> str:
    latest = latest_run(runs)
    parts = [f"seed {latest.seed}", f"started {latest.started}"]
    if latest.shard:
        parts.append(f"shard {latest.shard.index}/{latest.shard.count}")
    if commit := latest.environment.get("commit"):
        parts.append(f"commit {words.one_line(str(commit))[:12]}")
    if len(runs) > 1:
        parts.append(f"latest of {len(runs)} runs")
    return ", ".join(parts)


def replay_command(entry: Entry, finding: Finding) -> str:
    replay = finding.replay
    if replay is None:
        return ""
    return replay.command or shlex.join(["pytest", entry.nodeid, f"--race-replay={replay.token}"])


def _stopped(entry: Entry) -> str | None:
    done = words.count(entry.trials, "trial")
    if entry.requested is not None:
        done = f"{entry.trials} of {words.count(entry.requested, 'trial')}"
    if entry.stopped_by == "interrupt":
        return f"interrupted after {done}"
    if entry.stopped_by == "failures":
        return f"at {words.count(entry.failures, 'failure')}, after {done}, which inflates the rate"
    if entry.stopped_by == "time":
        return f"time ran out after {done}"
    return None
