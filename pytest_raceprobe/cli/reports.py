"""The commands that work on report files: merge, report, compare and schema."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.report import files, verdict, words
from pytest_raceprobe.report.formats import FORMATS, github
from pytest_raceprobe.report.model import Report
from pytest_raceprobe.report.runs.compare import compare
from pytest_raceprobe.report.runs.merge import merge_reports
from pytest_raceprobe.report.runs.trend import whole_runs
from pytest_raceprobe.report.text import terminal


def add_commands(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return subparsers.add_parser(name, help=summary, description=summary)

    inputs_help = "a JSON report, or a folder to search for *.json"

    merge = command("merge", "join the shards of one run, and work out the verdicts anew")
    merge.add_argument("reports", nargs="+", metavar="REPORT", help=inputs_help)
    merge.add_argument(
        "-o", "--output", required=True, metavar="OUT.json", help="the joined report"
    )
    merge.add_argument(
        "--check",
        action="store_true",
        help="exit 1 if a test failed, or a shard didn't run to its end",
    )
    merge.set_defaults(handler=_merge)

    report = command("report", "render reports; several runs give a trend")
    report.add_argument("reports", nargs="+", metavar="REPORT", help=inputs_help)
    for name, registered in FORMATS.items():
        report.add_argument(f"--{name}", metavar="PATH", help=registered.help)
    report.add_argument("-v", "--verbose", action="store_true", help="list the tests that passed")
    report.add_argument("--baseline", metavar="REPORT", help="compare the latest run with this one")
    report.set_defaults(handler=_report)

    comparison = command(
        "compare", "say whether each earlier finding is fixed, and how rates moved"
    )
    comparison.epilog = "Exits 1 if any test's rate is worse."
    comparison.add_argument("before", metavar="BEFORE.json")
    comparison.add_argument("after", metavar="AFTER.json")
    comparison.set_defaults(handler=_compare)

    command("schema", "print the JSON Schema of a report").set_defaults(handler=_schema)


def _merge(args: argparse.Namespace) -> int:
    files.check_writable(args.output, "--output")
    names, shards = zip(*_read_all(args.reports, skip=args.output), strict=True)
    merged = merge_reports(shards, names)
    files.write_json(merged, args.output)
    failed = [entry for entry in merged.tests if entry.outcome == "failed"]
    lines = [f"FAILED {words.one_line(entry.nodeid)} - {verdict.reason(entry)}" for entry in failed]
    lines += [f"UNFINISHED: {words.unfinished(merged)}"] if merged.unfinished else []
    expected = shards[0].shard.count if shards[0].shard else 1
    lines.append(
        f"Merged {len(shards)} of {words.count(expected, 'shard')} into {args.output}: "
        f"{len(failed)} of {words.count(len(merged.tests), 'test')} failed"
    )
    # With -o /dev/stdout, the JSON has that stream to itself.
    to_stdout = files.standard_stream(Path(args.output)) == 1
    show(lines, sys.stderr if to_stdout else sys.stdout)
    return 1 if args.check and (failed or merged.unfinished) else 0


def _report(args: argparse.Namespace) -> int:
    paths = {name: path for name in FORMATS if (path := getattr(args, name)) is not None}
    for name, path in paths.items():
        files.check_writable(path, f"--{name}")
    named = _read_all(args.reports)
    runs = whole_runs(named)
    baseline = None if args.baseline is None else files.read_report(args.baseline)
    for name, path in paths.items():
        files.write(name, runs, path, baseline)
    if not paths:
        source = next((name for name, report in named if report is runs[-1]), "")
        lines = terminal.summary_lines(runs, baseline, source, verbose=args.verbose)
        show(lines, sys.stdout)
    return 0


def _schema(args: argparse.Namespace) -> int:
    from pytest_raceprobe.report.schema import schema_text  # it imports msgspec

    print(schema_text())
    return 0


def _compare(args: argparse.Namespace) -> int:
    before, after = files.read_report(args.before), files.read_report(args.after)
    show(terminal.comparison_lines(before, after), sys.stdout)
    return 1 if any(test.rates == "worse" for test in compare(before, after)) else 0


def show(lines: Sequence[str], stream: TextIO) -> None:
    """Print lines that may hold a test's text, which no CI runner may obey."""
    write(github.defused("\n".join(lines)), stream)


def write(text: str, stream: TextIO) -> None:
    """Print a text that may hold characters which the terminal's encoding lacks."""
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def _read_all(paths: Sequence[str], skip: str = "") -> list[tuple[str, Report]]:
    """Reads files, and the *.json below folders except `skip`, an earlier merge's output."""
    names = []
    for path in paths:
        folder = Path(os.path.expanduser(path))
        if not path or not folder.is_dir():
            names.append(path)
            continue
        found = [
            str(file)
            for file in sorted(folder.rglob("*.[jJ][sS][oO][nN]"))
            if file.is_file()
            and not any(part.startswith(".") for part in file.relative_to(folder).parts)
            and os.path.realpath(file) != os.path.realpath(skip)
        ]
        if not found:
            raise UsageError(f"{path} holds no *.json report. Write one with --race-json=PATH.")
        names += found
    return [(name, files.read_report(name)) for name in names]
