"""What every renderer says about a test or a finding beyond its counts, as labelled lines."""

import shlex
from collections.abc import Sequence

from pytest_raceprobe.report import fixes, pairing, verdict, words
from pytest_raceprobe.report.model import (
    FEWEST_TRIALS,
    FEWEST_TRIALS_TO_SEARCH,
    Entry,
    Finding,
    Margin,
    Replay,
    Report,
)
from pytest_raceprobe.report.runs.trend import Trend, TrendPoint, latest_run

Remark = tuple[str, str]

# The labels of a shell command and of an order's steps, which go on from the remark before them.
COMMAND, ORDER = "command", "order"

_PLAIN_RUNS = {"failed": "it failed", "passed on a rerun": "it failed, and then a rerun passed"}
_RECENT_RUNS = 10
_TIGHTEST = 5


def target_remarks(entry: Entry) -> list[Remark]:
    """Name the failure that was asked for. If it didn't come: what was tried, and what to try."""
    if (target := entry.target) is None:
        return []
    remarks = [("this run", _PLAIN_RUNS[entry.plain_run])] if entry.plain_run else []
    remarks += [("target", line) for line in words.gist(target.text)]
    if not target.reproduced:
        remarks += [("tried", text) for text in target.tried]
        remarks += [("next", text) for text in target.next_steps]
    return remarks


def earlier_remarks(entry: Entry) -> list[Remark]:
    """Give the verdict on each earlier finding that was looked for."""
    remarks = [("gone", summary) for summary in entry.gone]
    shown = [finding for finding in entry.findings if finding.confirmed]
    for recheck in entry.rechecks:
        remarks.append(("baseline", words.recheck_text(recheck)))
        if recheck.fails and not any(pairing.is_same(recheck, finding) for finding in shown):
            token = recheck.found or recheck.token
            remarks.append(("baseline", f"to see it, add --race-replay={token}"))
    return remarks


def entry_remarks(entry: Entry) -> list[Remark]:
    remarks = [("problem", defect) for defect in verdict.defects(entry)]
    remarks += target_remarks(entry) + earlier_remarks(entry)
    if stopped := _stopped(entry):
        remarks.append(("stopped", stopped))
    if needed := seconds_needed(entry):
        fewest, time = fewest_trials(entry), words.option_time(needed)
        remarks.append(("short", f"it got too little time: {fewest} trials take about {time}"))
    if entry.trials and (allowance := verdict.allowance(entry)):
        remarks.append(("limit", allowance))
    if entry.skipped is not None:
        remarks.append(("skipped", entry.skipped or "no reason given"))
    if entry.gave_up is not None:
        remarks.append(("xfail", entry.gave_up or "no reason given"))
    elif entry.xfail:
        strict = " (strict)" if entry.xfail.strict else ""
        remarks.append(("xfail", (entry.xfail.reason or "expected to fail") + strict))
    if entry.margin and not entry.findings:
        remarks.append(("margin", words.margin_text(entry.margin)))
    if reach := words.reach_text(entry):
        remarks.append(("reach", reach))
    if entry.unprobed:
        remarks.append(("unprobed", f"couldn't be paused: {', '.join(entry.unprobed)}"))
    remarks += [("pinned", f"this order can no longer happen: {pin}") for pin in entry.ruled_out]
    return remarks + note_remarks(entry.notes)


def fewest_trials(entry: Entry) -> int:
    searches = entry.settings.get("jitter") in ("auto", "random")
    return FEWEST_TRIALS_TO_SEARCH if searches else FEWEST_TRIALS


def seconds_needed(entry: Entry) -> float:
    """Return the time for the fewest trials that are of use, or 0 if it wasn't short of that."""
    is_short = entry.trials < FEWEST_TRIALS or entry.not_probed
    if entry.stopped_by != "time" or not entry.trials or entry.findings or not is_short:
        return 0.0
    return entry.seconds / entry.trials * trials_worth(entry)


def trials_worth(entry: Entry) -> int:
    """Count those fewest trials as natural ones, of which a provoked one takes about three."""
    fewest = fewest_trials(entry)
    return fewest if fewest == FEWEST_TRIALS else 1 + 3 * (fewest - 1)


def verbose_remarks(entry: Entry) -> list[Remark]:
    """Say where and on which clock the provoked trials ran, if that isn't as usual."""
    remarks = [("in place", f"it ran in pytest's own process: {entry.in_place}")] * bool(
        entry.in_place
    )
    return remarks + [("clock", f"it ran on real time: {entry.real_time}")] * bool(entry.real_time)


def tightest(entries: Sequence[Entry], most: int | None = _TIGHTEST) -> list[tuple[Entry, Margin]]:
    """List the passing tests that a slow machine will break first."""
    margins = [(one, one.margin) for one in entries if one.margin and one.outcome == "passed"]
    return sorted(margins, key=lambda pair: pair[1].ms)[:most]


def cause_remarks(entry: Entry, finding: Finding) -> list[Remark]:
    remarks = [("cause", finding.cause)] if finding.cause else []
    if finding.order:
        remarks = remarks or [("cause", "it fails in this order")]
        remarks.append((ORDER, "\n".join(words.order_lines(finding.order, finding.timer))))
    causes = [] if remarks else list(map(words.cause, finding.pauses))
    if finding.resource and finding.resource.partition(" and ")[0] not in finding.cause:
        causes.append(f"they share {finding.resource}")
    causes += [
        words.condition_text(one)
        for one in finding.conditions
        if one.kind not in words.TOLD_BY_CAUSE
    ]
    is_said = finding.kind == "timing" and finding.timer
    is_answer = finding.confirmed or finding.kind == "timing" or finding.fails_always
    if finding.explanation and is_answer and not is_said:
        causes.append(finding.explanation)
    is_told = finding.timer or any(pause.ms == finding.shortest_ms for pause in finding.pauses)
    if finding.shortest_ms is not None and not is_told:
        causes.append(f"the shortest pause that fails is {words.milliseconds(finding.shortest_ms)}")
    remarks += [("cause", cause) for cause in causes]
    remarks += [("fix", finding.fix)] if finding.fix else []
    if verdict.only_warns(entry, finding):
        why = "a pause only outlasted a limit of the test's own, so it's counted as no failure"
        remarks.append(("timing", why))
    return remarks


def replay_remarks(entry: Entry, finding: Finding, report_file: str = "") -> list[Remark]:
    """How to see it again. Without a confirmed replay: why there's none, and what to run next."""
    if replay := finding.confirmed:
        remarks = [("replay", words.replay_counts(finding, replay))]
        remarks.append((COMMAND, replay_command(entry, finding)))
        return remarks + ([("pin", pin(replay))] if replay.pinned else [])
    is_replayed = entry.settings.get("jitter") == "pinned" and not finding.explanation
    if finding.kind == "timing" or is_replayed or finding.fails_always:
        return []
    why = finding.explanation or "its cause wasn't searched for"
    remarks = [("replay", f"none was confirmed: {why}")]
    cannot_run_twice = any(one.kind == "earlier_trial" for one in finding.conditions)
    if (finding.fix or cannot_run_twice) and not finding.schedule:
        return remarks
    if finding.natural and verdict.standing(entry) == "fails always":
        remarks += [] if finding.explanation else [("next", "run it again: it needs no pauses")]
    elif finding.schedule:
        remarks.append(("replay", "this schedule failed once, and may again:"))
        remarks.append((COMMAND, replay_command(entry, finding)))
        source = "" if report_file else ", from the report that --race-json writes"
        remarks.append(("next", f"search on for its cause{source}:"))
        remarks.append(
            (COMMAND, shlex.join(["raceprobe", "explain", report_file or "REPORT.json"]))
        )
    elif finding.natural < finding.count:
        option = "--race-duration" if entry.stopped_by == "time" else "--race-explain"
        remarks.append(("next", f"run the test again with more time, such as {option}=5m"))
    else:
        more = (
            "more --race-trials" if entry.settings.get("jitter") == "auto" else "--race-jitter=auto"
        )
        remarks.append(("next", f"run the test again with {more}, to provoke it"))
    return remarks


def pin(replay: Replay) -> str:
    """Write the decorator that keeps a fix in place, with its imports."""
    marker = f"@pytest.mark.raceprobe(trials={fixes.trials_to_pin(replay)}, {replay.pinned})"
    return f"import pytest\nfrom pytest_raceprobe import Pause\n{marker}"


def finding_remarks(entry: Entry, finding: Finding, report_file: str = "") -> list[Remark]:
    return cause_remarks(entry, finding) + replay_remarks(entry, finding, report_file)


def note_remarks(notes: Sequence[str]) -> list[Remark]:
    return [("note", note) for note in notes]


def trend_remarks(history: Trend) -> list[Remark]:
    remarks = [("trend", "new flake: it failed in no earlier run")] if history.new_flake else []
    if not history.current:
        remarks.append(("trend", "not in the latest run; this is its last result"))
    if history.spell:
        remarks.append(("trend", str(history.spell)))
    for basis, points in history.rates.items():
        remarks.append(("trend", f"{basis}, oldest first: {trend_text(points)}"))
    return remarks


def _commit(run: Report) -> str:
    commit = run.environment.get("commit")
    edits = " with uncommitted edits" if run.environment.get("uncommitted") else ""
    return f"commit {words.one_line(str(commit))[:12]}{edits}" if commit else ""


def trend_text(points: Sequence[TrendPoint]) -> str:
    """The most recent runs' counts, with a dash for a run that is left out."""
    recent = [words.ratio(p.counts) if p.counts else "-" for p in points[-_RECENT_RUNS:]]
    return ("... " if len(points) > _RECENT_RUNS else "") + " ".join(recent)


def run_description(runs: Sequence[Report]) -> str:
    latest = latest_run(runs)
    parts = [f"seed {latest.seed}", f"started {latest.started}"]
    if latest.shard:
        parts.append(f"shard {latest.shard.index}/{latest.shard.count}")
    if commit := _commit(latest):
        parts.append(commit)
    if len(runs) > 1:
        parts.append(f"latest of {len(runs)} runs")
    return ", ".join(parts)


def replay_command(entry: Entry, finding: Finding) -> str:
    """Runs the confirmed replay, or else the kept schedule."""
    replay = finding.confirmed
    command = replay.command if replay else finding.schedule_command
    token = replay.token if replay else finding.schedule
    return command or shlex.join(["pytest", entry.nodeid, f"--race-replay={token}"])


def _stopped(entry: Entry) -> str | None:
    done = words.count(entry.trials, "trial")
    if entry.requested is not None:
        done = f"{entry.trials} of {words.count(entry.requested, 'trial')}"
    if entry.stopped_by == "interrupt":
        return f"interrupted after {done}"
    if entry.stopped_by == "failures" and not entry.plain_run:
        return f"at {words.count(entry.failures, 'failure')}, after {done}, which inflates the rate"
    if entry.stopped_by == "time":
        return f"time ran out after {done}"
    return None
