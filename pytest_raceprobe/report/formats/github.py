"""The latest run's findings as workflow commands, which GitHub Actions shows as annotations."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_raceprobe.report import verdict, words
from pytest_raceprobe.report.model import Entry, Finding, Report
from pytest_raceprobe.report.text import remarks, terminal

# The runner undoes exactly these, so no text of a test can end its command or start another.
_IN_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTY = _IN_MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})
_LONGEST_ANNOTATION, _LONGEST_HEADING = 4096, 400


def render(runs: Sequence[Report], baseline: Report | None = None, root: Path = Path()) -> str:
    """`root` is the folder that the report's paths start from."""
    # GitHub shows only a step's first ten annotations of each level.
    tests = sorted(runs[-1].tests, key=verdict.urgency)
    return "".join(command for entry in tests for command in _commands(entry, root))


def is_running_us() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def defused(text: str) -> str:
    """Keep GitHub's runner from obeying a text that is to be logged.

    It obeys any line that starts with `::`, however it's indented, and `##[` anywhere in a line.
    """
    if not is_running_us():
        return text
    return re.sub(r"(?m)(^|\r)(\s*)::", r"\1\2\\::", text).replace("##[", "##\\[")


def _commands(entry: Entry, root: Path) -> Iterator[str]:
    test_file = (entry.nodeid.partition("::")[0], 0)
    is_told, is_red = False, entry.outcome == "failed" and entry.plain_run != "passed on a rerun"
    if entry.target and not entry.target.reproduced:
        said = terminal.labelled(remarks.target_remarks(entry), indent=2, width=8)
        text = words.shorten("\n".join([words.tally(entry), *said]), _LONGEST_ANNOTATION)
        yield _command("warning", entry, [test_file], root, text)
    for finding in entry.findings:
        is_excused = verdict.only_warns(entry, finding) or (entry.xfail and finding.expected)
        fails = is_red and not (is_excused or verdict.is_let_through(entry, finding))
        is_told |= fails
        level = "error" if fails else "notice" if entry.xfail else "warning"
        places = [*_blamed_lines(finding), test_file]
        yield _command(level, entry, places, root, _text(entry, finding))
    if is_red and not is_told:
        yield _command("error", entry, [test_file], root, verdict.reason(entry))


def _text(entry: Entry, finding: Finding) -> str:
    """Tell a finding with its replay first, since GitHub cuts a long annotation."""
    said = remarks.replay_remarks(entry, finding) + remarks.cause_remarks(entry, finding)
    pins = [remark for remark in said if remark[0] == "pin"]
    said = [one for one in said if one not in pins] + terminal.symptom_remarks(finding) + pins
    heading = words.shorten(terminal.heading(finding), _LONGEST_HEADING)
    if entry.target and finding.is_target:
        heading = f"{words.target_state(entry.target)}: {heading}"
    text = "\n".join([heading, *terminal.labelled(said, indent=2, width=8)])
    return words.shorten(text, _LONGEST_ANNOTATION)


def _blamed_lines(finding: Finding) -> list[tuple[str, int]]:
    """Best first: the cause's lines, and then where it struck."""
    steps = [step.via or step for step in finding.order]
    places = [(step.file, step.line) for step in steps]
    places += [(pause.file, pause.line) for pause in finding.pauses]
    file, _, line = finding.summary.rpartition(" at ")[2].rpartition(":")
    return [*places, (file, int(line))] if line.isdecimal() else places


def _command(
    level: str, entry: Entry, places: Sequence[tuple[str, int]], root: Path, text: str
) -> str:
    properties = {"title": words.one_line(entry.nodeid)}
    # A library's path is no file of the repository, so there would be no line to show it on.
    if place := next((place for place in places if os.path.isfile(root / place[0])), None):
        checkout = os.environ.get("GITHUB_WORKSPACE") or root
        path = os.path.relpath(os.path.realpath(root / place[0]), os.path.realpath(checkout))
        properties["file"] = words.one_line(path)
        properties |= {"line": str(place[1])} if place[1] else {}
    listed = ",".join(f"{key}={value.translate(_IN_PROPERTY)}" for key, value in properties.items())
    return f"::{level} {listed}::{text.translate(_IN_MESSAGE)}\n".replace("##[", "##\\[")
