"""The report as lines of plain text. No line holds a newline or a control character."""

from collections.abc import Iterable, Sequence

from pytest_raceprobe.report import words
from pytest_raceprobe.report.collectives import Table, side_by_side
from pytest_raceprobe.report.compare import compare, headline
from pytest_raceprobe.report.model import Entry, Finding, Report, Stack
from pytest_raceprobe.report.remarks import (
    COMMAND,
    Remark,
    entry_remarks,
    finding_remarks,
    note_remarks,
    run_description,
    trend_remarks,
)
from pytest_raceprobe.report.stats import rate
from pytest_raceprobe.report.trend import histories, latest_run

_MESSAGE_LIMIT = 400


def entry_lines(entry: Entry, extra: Sequence[Remark] = (), report_file: str = "") -> list[str]:
    """One test's block in the summary, with any `extra` remarks below its rates."""
    plain = entry.outcome == ("failed" if entry.failures else "passed")
    outcome = "" if plain else f" ({entry.outcome})"
    lines = [f"{words.one_line(entry.nodeid)}: {words.tally(entry)}{outcome}"]
    lines += labelled([*_rates(entry), *extra, *entry_remarks(entry)], indent=2, width=10)
    for finding in entry.findings:
        lines += ["", f"  {words.one_line(finding.summary)}, {words.finding_count(finding)}"]
        said = [*_message(finding), *note_remarks(finding.notes)]
        lines += labelled([*said, *finding_remarks(entry, finding, report_file)], indent=4, width=8)
    return lines


def _message(finding: Finding) -> list[Remark]:
    """pytest prints no traceback for an xfailed test, so this may be all that shows of it."""
    first = words.printable(finding.message).strip().partition("\n")[0]
    return [("message", words.shorten(first, _MESSAGE_LIMIT))] if first else []


def finding_details(finding: Finding) -> list[str]:
    """The evidence from one sample trial, for pytest's failure section."""
    sections = [
        [f"{finding.summary}, {words.finding_count(finding)}", *_indented(finding.message)],
        list(finding.notes),
        [finding.traceback.rstrip()] if finding.traceback.strip() else [],
        *map(_collective_lines, side_by_side(finding.collectives)),
        *map(stack_lines, finding.stacks),
        ["Output:", *_indented(finding.output)] if finding.output.strip() else [],
    ]
    text = "\n\n".join("\n".join(section) for section in sections if section)
    return words.printable(text).split("\n")


def stack_lines(stack: Stack) -> list[str]:
    lines = [f"Stack of {', '.join(stack.actors)} (most recent call last):"]
    for frame in stack.frames:
        lines.append(f'  File "{frame.file}", line {frame.line}, in {frame.function}')
        lines += [f"    {frame.text.strip()}"] if frame.text.strip() else []
    if stack.native:
        lines += ["  Native frames:", *(f"    {frame}" for frame in stack.native)]
    return lines


def comparison_lines(before: Report, after: Report) -> list[str]:
    comparisons = compare(before, after)
    lines = []
    for comparison in comparisons:
        lines.append(f"{words.one_line(comparison.nodeid)}: {comparison.verdict}")
        lines += [f"  {words.one_line(detail)}" for detail in comparison.details]
    return [*lines, headline(comparisons)]


def summary_lines(runs: Sequence[Report]) -> list[str]:
    """Every test's latest result, ranked, with its rates over all the runs."""
    lines = []
    for history in histories(runs):
        lines += [*entry_lines(history.entry, trend_remarks(history)), ""]
    return [*lines, f"{words.outcomes(latest_run(runs).tests)} ({run_description(runs)})"]


def _rates(entry: Entry) -> list[Remark]:
    natural, provoked = entry.natural, entry.provoked
    width = max(len(words.ratio(natural)), len(words.ratio(provoked)))
    remarks = []
    if natural.trials:
        estimate = f"{words.percent(rate(natural))}  (95% interval {words.interval_text(natural)})"
        remarks.append(("natural", f"{words.ratio(natural):<{width}}  {estimate}"))
    if provoked.trials:
        parts = [f"{words.ratio(provoked):<{width}}"]
        jitter = entry.settings.get("jitter")
        if jitter in ("random", "pinned"):
            parts.append(f"{words.percent(rate(provoked))} under {jitter} pauses")
        if entry.sites.seen:
            parts.append(f"{entry.sites.tried} of {words.count(entry.sites.seen, 'site')} tried")
        remarks.append(("provoked", "  ".join(parts)))
    if entry.pairs.seen and not entry.failures:
        remarks.append(("orders", words.pairs_text(entry.pairs)))
    return remarks


def labelled(remarks: Iterable[Remark], indent: int, width: int) -> list[str]:
    """Shows a label once for a run of lines that share it."""
    lines = []
    previous = ""
    for label, text in remarks:
        for line in words.printable(text).strip("\n").split("\n"):
            shown = "" if label in (previous, COMMAND) else label
            lines.append(f"{'':{indent}}{shown:<{width}}{line}".rstrip())
            previous = label
    return lines


def _indented(text: str) -> list[str]:
    return [f"  {line}".rstrip() for line in text.rstrip().split("\n")] if text.strip() else []


def _collective_lines(table: Table) -> list[str]:
    rows = [["#", *table.columns, ""]]
    rows += [[str(r.position), *r.cells, "<- differs" if r.differs else ""] for r in table.rows]
    return [f"Last collectives in group {table.group}:", *words.aligned(rows)]
