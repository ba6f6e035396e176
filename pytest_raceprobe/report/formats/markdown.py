"""The report as GitHub-flavoured Markdown. A test's own text only ever appears as code."""

import re
from collections.abc import Sequence

from pytest_raceprobe.report import words
from pytest_raceprobe.report.model import Entry, Report
from pytest_raceprobe.report.runs.compare import Comparison, Fate, compare, headline
from pytest_raceprobe.report.runs.trend import Trend, histories, latest_run
from pytest_raceprobe.report.text.remarks import (
    entry_remarks,
    run_description,
    tightest,
    trend_text,
)
from pytest_raceprobe.report.text.terminal import entry_lines, finding_details

_TREND = "Trend, oldest first"
_EVIDENCE_LIMIT = 8000  # characters per finding, so that one chatty test doesn't crowd out the rest
_LEFT_OUT = "\n_Left out to fit the size limit: {}. The JSON and HTML reports have it all._\n"
_ROOM_FOR_LEFT_OUT = len(_LEFT_OUT) + 80


def render(reports: Sequence[Report], baseline: Report | None, limit: int) -> str:
    """At most `limit` bytes of UTF-8; empty if not even the heading fits."""
    comparisons = {c.nodeid: c for c in compare(baseline, latest_run(reports))} if baseline else {}
    tests = histories(reports)
    columns = ["Test", "Outcome", "Natural", "95% interval", "Provoked"]
    columns += [_TREND] * (len(reports) > 1) + ["Baseline"] * bool(baseline)
    text = _heading(reports, tests, list(comparisons.values()))
    if baseline:
        block = _for_pull_request(baseline, latest_run(reports), list(comparisons.values()))
        text += block if len(block.encode()) <= limit // 4 else ""
    if tests:
        text += "\n" + _row(columns) + _row(["---"] * len(columns))
    room = limit - len(text.encode()) - _ROOM_FOR_LEFT_OUT
    if room < 0:
        return ""

    rows, details = {}, {}
    for history in tests:
        entry = history.entry
        comparison = comparisons.get(entry.nodeid)
        cells = _cells(history, comparison)
        rows[entry.nodeid] = _row([cells[column] for column in columns])
        if _needs_details(entry, comparison):
            details[entry.nodeid] = _details(history, comparison)

    # When room is short: first the rows that need attention, then their details, then the rest.
    kept_rows, room = _fitting({nodeid: rows[nodeid] for nodeid in details}, room)
    kept_details, room = _fitting(details, room)
    other_rows, room = _fitting({n: row for n, row in rows.items() if n not in details}, room)
    kept_rows |= other_rows
    margins = _margins(latest_run(reports).tests)
    text += "".join(row for nodeid, row in rows.items() if nodeid in kept_rows)
    text += margins if len(margins.encode()) <= room else ""
    text += "".join(block for nodeid, block in details.items() if nodeid in kept_details)
    left_out = [
        f"the {what} of {words.count(len(blocks) - len(kept), 'test')}"
        for what, blocks, kept in (("rows", rows, kept_rows), ("details", details, kept_details))
        if len(kept) < len(blocks)
    ]
    return text + _LEFT_OUT.format(" and ".join(left_out)) if left_out else text


def _heading(
    reports: Sequence[Report], tests: Sequence[Trend], comparisons: Sequence[Comparison]
) -> str:
    text = f"## raceprobe: {words.outcomes(latest_run(reports).tests)}\n"
    if comparisons:
        text += f"\n**Against the baseline: {headline(comparisons)}.**\n"
    text += f"\n{_code(run_description(reports))}\n"
    if latest_run(reports).unfinished:
        text += f"\n**Unfinished:** {_code(words.unfinished(latest_run(reports)))}\n"
    if targets := words.targets(latest_run(reports).tests):
        text += f"\n**{targets}**\n"
    if new_flakes := sum(history.new_flake for history in tests):
        text += f"\n**{words.count(new_flakes, 'new flake')}**\n"
    return text


def _for_pull_request(before: Report, after: Report, comparisons: Sequence[Comparison]) -> str:
    """Give the proof of a fix as Markdown to copy. The test's other findings come with it."""
    proofs = [
        _proof(comparison.nodeid, fate, before, after)
        for comparison in comparisons
        if any(fate.recheck.verdict == "fixed" for fate in comparison.fates)
        for fate in comparison.fates
    ]
    return (
        "\n### For the pull request\n\n" + _fenced("\n".join(proofs).rstrip(), "markdown")
        if proofs
        else ""
    )


def _proof(nodeid: str, fate: Fate, before: Report, after: Report) -> str:
    finding, recheck = fate.finding, fate.recheck
    then, now = (next(one for one in run.tests if one.nodeid == nodeid) for run in (before, after))
    results = [f"it came in {finding.count} of {words.count(then.trials, 'trial')}"]
    if finding.confirmed:
        results.insert(0, f"its replay {words.replay_counts(finding, finding.confirmed)}")
    cause = finding.cause or "; ".join(map(words.cause, finding.pauses))
    lines = [
        f"**{words.verdict_text(recheck.verdict).capitalize()}:** {_code(finding.summary)}, "
        f"in {_code(words.shorten(nodeid, 300))}",
        "",
        *([f"- Cause: {_code(cause)}"] if cause else []),
        f"- Before{_at(before)}: {'; '.join(results)}",
        f"- After{_at(after)}: {_code(words.recheck_grounds(recheck))}; {words.tally(now)}",
    ]
    return "\n".join(lines) + "\n"


def _at(run: Report) -> str:
    commit = run.environment.get("commit")
    edits = " **with uncommitted edits**" if run.environment.get("uncommitted") else ""
    return f", at {_code(str(commit)[:12])}{edits}" if commit else ""


def _margins(entries: Sequence[Entry]) -> str:
    rows = [
        [
            words.milliseconds(margin.ms),
            _code(words.shorten(entry.nodeid, 300)),
            _code(f"{margin.actor} at {margin.file}:{margin.line}"),
        ]
        for entry, margin in tightest(entries)
    ]
    table = [["Least lateness that fails", "Test", "Who is late"], ["---"] * 3, *rows]
    return "\n### Tightest margins\n\n" + "".join(map(_row, table)) if rows else ""


def _fitting(blocks: dict[str, str], room: int) -> tuple[set[str], int]:
    kept = set()
    for nodeid, block in blocks.items():
        if (size := len(block.encode())) <= room:
            kept.add(nodeid)
            room -= size
    return kept, room


def _needs_details(entry: Entry, comparison: Comparison | None) -> bool:
    changed = comparison is not None and comparison.verdict != "undecided"
    return bool(entry.findings or entry.outcome == "failed" or entry_remarks(entry) or changed)


def _cells(history: Trend, comparison: Comparison | None) -> dict[str, str]:
    entry = history.entry
    outcome: str = "**failed**" if entry.outcome == "failed" else entry.outcome
    if not entry.failures and entry.skipped is None:
        outcome += ", not probed" if entry.not_probed else ", partly probed" * bool(entry.unprobed)
    outcome = f"**{words.target_state(entry.target)}**, {outcome}" if entry.target else outcome
    outcome += ", **new flake**" if history.new_flake else ""
    outcome += "" if history.current else ", not in the latest run"
    verdict = comparison.title if comparison else ""
    is_bad = comparison is not None and comparison.verdict in ("worse", "still fails")
    provoked = words.ratio(entry.provoked) if entry.provoked.trials else ""
    if entry.pairs.seen and not entry.failures:
        provoked += f"<br>{words.pairs_text(entry.pairs)}"
    natural = words.rate_text(entry.natural) if entry.natural.trials else ""
    if started := words.how_children_started(entry):
        natural += f"<br>{_code(started)}"
    return {
        "Test": _code(words.shorten(entry.nodeid, 300)),
        "Outcome": outcome,
        "Natural": natural,
        "95% interval": words.interval_text(entry.natural),
        "Provoked": provoked,
        _TREND: "<br>".join(f"{basis}: {trend_text(p)}" for basis, p in history.rates.items()),
        "Baseline": f"**{verdict}**" if is_bad else verdict,
    }


def _details(history: Trend, comparison: Comparison | None) -> str:
    entry = history.entry
    fates = (
        [one for one in comparison.fates if one.recheck not in entry.rechecks] if comparison else []
    )
    against = [("baseline", str(fate)) for fate in fates]
    against += [("baseline", detail) for detail in comparison.rate_details] if comparison else []
    against += [("trend", str(history.spell))] if history.spell else []
    text = f"\n### {_code(words.shorten(entry.nodeid, 300))}\n\n"
    text += _fenced("\n".join(entry_lines(entry, against)))
    evidence = [finding_details(finding) for finding in entry.findings]
    blocks = [_fenced(_cut("\n".join(lines))) for lines in evidence if len(lines) > 1]
    if blocks:
        text += "\n<details><summary>Tracebacks, stacks and output</summary>\n\n"
        text += "\n".join(blocks) + "\n</details>\n"
    return text


def _cut(text: str) -> str:
    if len(text) <= _EVIDENCE_LIMIT:
        return text
    half = _EVIDENCE_LIMIT // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters cut]\n{text[-half:]}"


def _row(cells: Sequence[str]) -> str:
    # A table splits at pipes before it reads code spans, and then takes the backslash out again.
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"


def _code(text: str) -> str:
    text = words.one_line(text)
    ticks = "`" * (_longest_backtick_run(text) + 1)
    padding = " " if "`" in text or not text else ""
    return f"{ticks}{padding}{text}{padding}{ticks}"


def _fenced(text: str, language: str = "text") -> str:
    fence = "`" * max(3, _longest_backtick_run(text) + 1)
    return f"{fence}{language}\n{text}\n{fence}\n"


def _longest_backtick_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
