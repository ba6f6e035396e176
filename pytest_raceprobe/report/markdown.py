"""The report as GitHub-flavoured Markdown. A test's own text only ever appears as code."""

import re
from collections.abc import Iterator, Sequence

from pytest_raceprobe.report import words
from pytest_raceprobe.report.compare import Comparison, compare, headline
from pytest_raceprobe.report.model import Entry, Report
from pytest_raceprobe.report.remarks import entry_remarks, run_description, trend_text
from pytest_raceprobe.report.terminal import entry_lines, finding_details
from pytest_raceprobe.report.trend import History, histories, latest_run

_EVIDENCE_LIMIT = 8000  # characters per finding, so that one chatty test doesn't crowd out the rest
_LEFT_OUT = "\n_Left out to fit the size limit: {}. The JSON and HTML reports have it all._\n"
_ROOM_FOR_LEFT_OUT = len(_LEFT_OUT) + 80


def render_markdown(reports: Sequence[Report], baseline: Report | None, limit: int) -> str:
    """At most `limit` bytes of UTF-8; empty if not even the heading fits."""
    latest = latest_run(reports)
    comparisons = {c.nodeid: c for c in compare(baseline, latest)} if baseline else {}
    tests = [history for history in histories(reports) if history.current]
    heading = f"## raceprobe: {words.outcomes(latest.tests)}\n\n{_code(run_description(reports))}\n"
    if new_flakes := sum(history.new_flake for history in tests):
        heading += f"\n**{words.count(new_flakes, 'new flake')}**\n"
    if baseline:
        heading += f"\nAgainst the baseline: {headline(list(comparisons.values()))}.\n"
    columns = ["Test", "Outcome", "Natural", "95% interval", "Provoked"]
    columns += ["Trend, oldest first"] * (len(reports) > 1) + ["Baseline"] * bool(baseline)
    if tests:
        heading += "\n" + _row(columns) + _row(["---"] * len(columns))

    room = limit - len(heading.encode()) - _ROOM_FOR_LEFT_OUT
    if room < 0:
        return ""
    rows = {
        history.entry.nodeid: _row(
            list(_cells(history, len(reports) > 1, comparisons.get(history.entry.nodeid)))
        )
        for history in tests
    }
    details = {
        history.entry.nodeid: _details(history.entry, comparisons.get(history.entry.nodeid))
        for history in tests
        if _needs_details(history.entry, comparisons.get(history.entry.nodeid))
    }
    # When room is short: first the rows that need attention, then their details, then the rest.
    kept_rows, room = _fitting({nodeid: rows[nodeid] for nodeid in details}, room)
    kept_details, room = _fitting(details, room)
    other_rows, room = _fitting({n: row for n, row in rows.items() if n not in details}, room)
    kept_rows |= other_rows

    text = heading + "".join(row for nodeid, row in rows.items() if nodeid in kept_rows)
    text += "".join(block for nodeid, block in details.items() if nodeid in kept_details)
    left_out = [
        f"the {what} of {words.count(number, 'test')}"
        for what, number in (
            ("rows", len(rows) - len(kept_rows)),
            ("details", len(details) - len(kept_details)),
        )
        if number
    ]
    return text + _LEFT_OUT.format(" and ".join(left_out)) if left_out else text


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


def _cells(history: History, with_trend: bool, comparison: Comparison | None) -> Iterator[str]:
    entry = history.entry
    yield _code(words.shorten(entry.nodeid, 300))
    outcome = "**failed**" if entry.outcome == "failed" else entry.outcome
    yield outcome + (", **new flake**" if history.new_flake else "")
    yield words.rate_text(entry.natural) if entry.natural.trials else ""
    yield words.interval_text(entry.natural)
    yield words.ratio(entry.provoked) if entry.provoked.trials else ""
    if with_trend:
        yield "<br>".join(f"{basis}: {trend_text(p)}" for basis, p in history.rates.items())
    if comparison:
        yield "**worse**" if comparison.verdict == "worse" else comparison.verdict


def _details(entry: Entry, comparison: Comparison | None) -> str:
    against = [("baseline", detail) for detail in comparison.details] if comparison else []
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


def _fenced(text: str) -> str:
    fence = "`" * max(3, _longest_backtick_run(text) + 1)
    return f"{fence}text\n{text}\n{fence}\n"


def _longest_backtick_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
