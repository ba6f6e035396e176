"""`raceprobe explain`: finishes the explanations of a report, from the schedules that it kept."""

import argparse
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_raceprobe import values
from pytest_raceprobe.cli import rerun
from pytest_raceprobe.cli.reports import show
from pytest_raceprobe.config.settings import Settings
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.processes import shutdown
from pytest_raceprobe.report import files, words
from pytest_raceprobe.report.model import Entry, Finding, Report
from pytest_raceprobe.report.pairing import find_again
from pytest_raceprobe.report.text import terminal

_INTERRUPTED = 130
# A schedule that failed once may seldom fail again, and a few failures are enough to start from.
_MOST_TRIALS, _ENOUGH_FAILURES = 100, 3
# All that explaining learns. The counts, the kind and the evidence stay as they were.
_EXPLANATION = (
    *("cause", "order", "resource", "conditions", "pauses"),
    *("shortest_ms", "explanation", "replay", "timeline", "timer", "fix"),
)


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "explain",
        help="search for the causes that a report lacks",
        description="Take up the findings that have no confirmed replay, from their kept "
        "schedules, and write the report again. Run it in the folder in which the tests ran. "
        "Give pytest any options that they need in PYTEST_ADDOPTS.",
    )
    parser.add_argument("report", metavar="REPORT", help="a JSON report")
    parser.add_argument(
        "-k", default="", metavar="TEXT", help="only findings with TEXT in their test or summary"
    )
    parser.add_argument(
        "--race-explain",
        default=Settings().explain,
        metavar="TIME",
        help="time for each finding (default %(default)gs)",
    )
    parser.add_argument("-o", "--output", metavar="OUT.json", help="default: REPORT itself")
    parser.set_defaults(handler=_handle)


def _handle(args: argparse.Namespace) -> int:
    seconds = values.read("--race-explain", args.race_explain, values.duration)
    report = files.read_report(args.report)
    output = args.report if args.output is None else args.output
    files.check_writable(output, "--output")
    stream = sys.stderr if files.standard_stream(Path(output)) == 1 else sys.stdout
    places = [
        (test, number)
        for test, entry in enumerate(report.tests)
        for number, finding in enumerate(entry.findings)
        if not finding.confirmed and rerun.matches(args.k, entry, finding)
    ]
    explained, failures, status = 0, [], 0
    shutdown.install()
    try:
        for turn, (test, number) in enumerate(places, 1):
            entry = report.tests[test]
            show([f"{words.one_line(entry.nodeid)} (finding {turn} of {len(places)})"], stream)
            try:
                finding = _explain(entry, entry.findings[number], seconds)
            except UsageError as error:
                failures.append(error)
                show([f"  {line}" for line in words.printable(str(error)).split("\n")], stream)
            else:
                report = _with(report, test, number, finding)
                explained += finding.confirmed is not None
                lines = terminal.finding_lines(entry, finding, output)
                show([f"  {line}" for line in lines], stream)
            show([""], stream)
    except KeyboardInterrupt:
        status = _INTERRUPTED
    finally:
        shutdown.uninstall()
    if places and len(failures) == len(places):
        raise UsageError(f"none of the tests could be run from {Path.cwd()}")
    if places or args.output is not None:
        files.write_json(report, output)
    if places:
        show([f"Explained {explained} of {words.count(len(places), 'finding')}: {output}"], stream)
    else:
        which = f"that matches {args.k!r} " if args.k else ""
        show([f"No finding {which}lacks a confirmed replay."], stream)
    return status


def _with(report: Report, test: int, number: int, finding: Finding) -> Report:
    tests, findings = list(report.tests), list(report.tests[test].findings)
    findings[number] = finding
    tests[test] = replace(tests[test], findings=tuple(findings))
    return replace(report, tests=tuple(tests))


def _explain(entry: Entry, finding: Finding, seconds: float) -> Finding:
    # The first release kept an unconfirmed schedule as a replay.
    token = finding.schedule or (finding.replay.token if finding.replay else None)
    if token is None:
        return finding
    options = [f"--race-replay={token}", f"--race-explain={seconds:g}"]
    if (command := rerun.command_of(finding))[:2] == ["raceprobe", "run"]:
        # A report may have come from anywhere, so the user should see its command first.
        by_hand = shlex.join([*command[:2], *options, *command[3:]])
        raise UsageError(f"this is a command, which a report may not start. Run:\n{by_hand}")
    options += [f"--race-trials={_MOST_TRIALS}", f"--race-stop-after={_ENOUGH_FAILURES}"]
    options.append(f"--race-duration={2 * seconds:g}")
    again = rerun.run_pytest(rerun.locate(entry, finding), options)
    found = find_again(finding, again)
    if found is None:
        others = "".join(f"; it had {one.summary}" for one in again.findings[:1])
        trials = words.count(again.trials, "trial")
        return replace(
            finding, explanation=f"its schedule didn't bring it back in {trials}{others}"
        )
    if not found.confirmed:
        return replace(finding, explanation=found.explanation)
    return replace(finding, **{name: getattr(found, name) for name in _EXPLANATION})
