"""The report as lines of plain text. No line holds a newline or a control character."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from pytest_raceprobe.report import verdict, words
from pytest_raceprobe.report.model import Entry, Finding, Pairs, Report, Stack
from pytest_raceprobe.report.runs.compare import compare, headline
from pytest_raceprobe.report.runs.trend import histories
from pytest_raceprobe.report.stats import rate
from pytest_raceprobe.report.text import rates, remarks
from pytest_raceprobe.report.text.collectives import Table, side_by_side
from pytest_raceprobe.report.text.remarks import Remark

# So that the passes of a large suite take no more than a few lines.
_MOST_FOLDED_REMARKS = 6


def result_lines(
    entries: Sequence[Entry],
    report_file: str = "",
    extra: Mapping[str, Sequence[Remark]] | None = None,
    *,
    verbose: bool = False,
    unfolded: Collection[str] = (),
) -> list[str]:
    """Passes folded together, and then a block for each other test, the most pressing last."""
    folds = not verbose and len(entries) > 1

    def is_folded(entry: Entry) -> bool:
        return folds and _is_quiet(entry) and entry.nodeid not in unfolded

    lines = _folded(list(filter(is_folded, entries)))
    if len(entries) > 1 and (tightest := remarks.tightest(entries)):
        rows = [
            [
                words.milliseconds(margin.ms),
                entry.nodeid,
                f"{margin.actor} late at {margin.file}:{margin.line}",
            ]
            for entry, margin in tightest
        ]
        lines += ["", "Tightest margins, by the least lateness that fails:"]
        lines += words.aligned([[words.one_line(cell) for cell in row] for row in rows])
    told = [entry for entry in entries if not is_folded(entry)]
    for entry in sorted(told, key=verdict.urgency, reverse=True):
        more = [*(extra or {}).get(entry.nodeid, ()), *remarks.verbose_remarks(entry) * verbose]
        lines += ["", *entry_lines(entry, more, report_file)]
    if len(entries) > 1 and (targets := words.targets(entries)):
        lines += ["", targets]
    return lines[1:] if lines and not lines[0] else lines


def _is_quiet(entry: Entry) -> bool:
    has_past = entry.target or entry.rechecks or entry.gone
    has_news = has_past or entry.findings or entry.ruled_out or entry.failures
    return entry.outcome not in ("failed", "interrupted") and not has_news


def _folded(entries: Sequence[Entry]) -> list[str]:
    by_standing: dict[verdict.Standing, list[Entry]] = defaultdict(list)
    said: dict[Remark, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_standing[verdict.standing(entry)].append(entry)
        for label, text in remarks.entry_remarks(entry):
            if label in ("note", "unprobed"):
                said[label, text].append(entry)
    lines = []
    if passed := by_standing["clean"] + by_standing["partly probed"]:
        partly = len(by_standing["partly probed"])
        lines.append(_passes(passed, f", {partly} only partly probed" if partly else ""))
    if idle := by_standing["not probed"]:
        lines.append(f"{words.count(len(idle), 'test')} not probed: no trial was provoked, ")
        lines[-1] += f"so give more trials or time to {_names(idle)}"
    if skipped := by_standing["skipped"]:
        lines.append(f"{words.count(len(skipped), 'test')} skipped: {_names(skipped)}")
    if lines:
        lines[0] += " (-v lists them)"
    shown = [(label, f"{_names(tests)}: {text}") for (label, text), tests in said.items()]
    shown.sort(key=lambda remark: remark[0] != "unprobed")
    if len(shown) > _MOST_FOLDED_REMARKS:
        more = f"and {len(shown) - _MOST_FOLDED_REMARKS + 1} more"
        shown[_MOST_FOLDED_REMARKS - 1 :] = [("", more)]
    return lines + labelled(shown, indent=2, width=10)


def _passes(entries: Sequence[Entry], caveat: str) -> str:
    trials = sum(entry.trials for entry in entries)
    provoked = sum(entry.provoked.trials for entry in entries)
    text = f"{words.count(len(entries), 'test')} passed{caveat}: no failures in "
    text += f"{words.count(trials, 'trial')}, {provoked or 'none'} provoked"
    pairs = Pairs(
        seen=sum(entry.pairs.seen for entry in entries),
        both_ways=sum(entry.pairs.both_ways for entry in entries),
        ordered=sum(entry.pairs.ordered for entry in entries),
    )
    return f"{text}; {words.pairs_text(pairs)}" if pairs.seen else text


def _names(entries: Sequence[Entry]) -> str:
    others = f" and {words.count(len(entries) - 1, 'other')}" if len(entries) > 1 else ""
    return words.one_line(entries[0].nodeid) + others


def entry_lines(entry: Entry, extra: Sequence[Remark] = (), report_file: str = "") -> list[str]:
    """One test's block in the summary, with any `extra` remarks below its rates."""
    plain = entry.outcome == ("failed" if entry.failures else "passed")
    outcome = "" if plain else f" ({entry.outcome})"
    lines = [f"{words.one_line(entry.nodeid)}: {words.tally(entry)}{outcome}"]
    leading = remarks.target_remarks(entry) + remarks.earlier_remarks(entry)
    others = [one for one in remarks.entry_remarks(entry) if one not in leading]
    lines += labelled([*leading, *_rates(entry), *extra, *others], indent=2, width=10)
    for finding in entry.findings:
        lines += ["", *(f"  {line}" for line in finding_lines(entry, finding, report_file))]
    return lines


def finding_lines(entry: Entry, finding: Finding, report_file: str = "") -> list[str]:
    said = symptom_remarks(finding) + remarks.finding_remarks(entry, finding, report_file)
    return [heading(finding), *labelled(said, indent=2, width=8)]


def heading(finding: Finding) -> str:
    return f"{words.one_line(finding.summary)}, {words.finding_count(finding)}"


def symptom_remarks(finding: Finding) -> list[Remark]:
    # pytest prints no traceback for an xfailed test, so the message may be all that shows of it.
    message = [("message", line) for line in words.gist(finding.message)]
    return message + remarks.note_remarks(finding.notes)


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


def comparison_lines(
    before: Report, after: Report, *, verbose: bool = True, is_alone: bool = True
) -> list[str]:
    """Unless `verbose`, it only counts the tests that failed in neither run.

    Unless it `is_alone`, it leaves the grounds of a recheck to its test's block.
    """
    rechecked = {entry.nodeid: entry.rechecks for entry in after.tests if not is_alone}
    comparisons = compare(before, after)
    failed = {one.nodeid for one in (*before.tests, *after.tests) if one.failures or one.findings}
    probed = {entry.nodeid for entry in after.tests}
    failed &= probed
    absent = [entry for entry in before.tests if entry.findings and entry.nodeid not in probed]
    lines = []
    for comparison in comparisons:
        if verbose or len(comparisons) == 1 or comparison.nodeid in failed:
            lines.append(f"{words.one_line(comparison.nodeid)}: {comparison.title}")
            told = rechecked.get(comparison.nodeid, ())
            for fate in (one for one in comparison.fates if one.recheck not in told):
                first, *grounds = words.printable(str(fate)).split("\n")
                lines += [f"  {first}", *(f"    {line}" for line in grounds)]
            lines += [f"  {words.one_line(detail)}" for detail in comparison.rate_details]
    if absent and not verbose and len(comparisons) > 1:
        lines.append(f"{_names(absent)}: unknown, since not probed in this run")
    return [*lines, headline(comparisons)]


def summary_lines(
    runs: Sequence[Report],
    baseline: Report | None = None,
    report_file: str = "",
    *,
    verbose: bool = False,
) -> list[str]:
    """Every test's latest result, with its rates over all the runs."""
    tests = histories(runs)
    trends = {history.entry.nodeid: remarks.trend_remarks(history) for history in tests}
    entries = [history.entry for history in tests]
    have_flaked = {history.entry.nodeid for history in tests if history.spell}
    lines = [*result_lines(entries, report_file, trends, verbose=verbose, unfolded=have_flaked), ""]
    lines += [*table, ""] if (table := rates.table(runs[-1].tests, verbose=verbose)) else []
    if baseline:
        against = comparison_lines(baseline, runs[-1], verbose=verbose, is_alone=False)
        lines = ["Against the baseline:", *against, "", *lines]
    lines += [f"UNFINISHED: {words.unfinished(runs[-1])}"] if runs[-1].unfinished else []
    return [*lines, f"{words.outcomes(runs[-1].tests)} ({remarks.run_description(runs)})"]


def _rates(entry: Entry) -> list[Remark]:
    natural, provoked = entry.natural, entry.provoked
    width = max(len(words.ratio(natural)), len(words.ratio(provoked)))
    said = []
    if natural.trials:
        estimate = f"{words.percent(rate(natural))}  (95% interval {words.interval_text(natural)})"
        parts = [f"{words.ratio(natural):<{width}}", estimate, words.how_children_started(entry)]
        said.append(("natural", "  ".join(parts)))
    if provoked.trials:
        parts = [f"{words.ratio(provoked):<{width}}"]
        jitter = entry.settings.get("jitter")
        if jitter in ("random", "pinned"):
            parts.append(f"{words.percent(rate(provoked))} under {jitter} pauses")
        if entry.sites.seen:
            parts.append(f"{entry.sites.tried} of {words.count(entry.sites.seen, 'site')} tried")
        said.append(("provoked", "  ".join(parts)))
    if entry.pairs.seen and not entry.failures:
        said.append(("orders", words.pairs_text(entry.pairs)))
    return said


def labelled(said: Iterable[Remark], indent: int, width: int) -> list[str]:
    """Shows a label once for a run of lines that share it."""
    lines = []
    previous = ""
    for label, text in said:
        for line in words.printable(text).strip("\n").split("\n"):
            shown = "" if label in (previous, remarks.COMMAND, remarks.ORDER) else label
            lines.append(f"{'':{indent}}{shown:<{width}}{line}".rstrip())
            previous = shown or previous
    return lines


def _indented(text: str) -> list[str]:
    return [f"  {line}".rstrip() for line in text.rstrip().split("\n")] if text.strip() else []


def _collective_lines(table: Table) -> list[str]:
    rows = [["#", *table.columns, ""]]
    rows += [[str(r.position), *r.cells, "<- differs" if r.differs else ""] for r in table.rows]
    return [f"Last collectives in group {table.group}:", *words.aligned(rows)]
