"""A probed test's result on its way to pytest's reporters, from this process or from a worker."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import pytest

from pytest_raceprobe.report import codec, verdict, words
from pytest_raceprobe.report.formats import github
from pytest_raceprobe.report.model import Entry
from pytest_raceprobe.report.runs.merge import merge_entries
from pytest_raceprobe.report.text import terminal
from pytest_raceprobe.report.text.remarks import finding_remarks, replay_command, target_remarks


@dataclass(frozen=True)
class ProbeResult:
    """One share of a test's trials, with what pytest's reporters need to know of the test."""

    entry: Entry
    key: int  # the test's place in the collection, since two may have one id
    share: int
    shares: int
    whole: int | None  # the trials of all the shares together
    location: Sequence[Any]
    keywords: Sequence[str] = ()
    started: float = 0.0
    phase: str = "call"
    skipped_at: Sequence[Any] | None = None
    sections: Sequence[Sequence[str]] = ()
    properties: Sequence[Sequence[Any]] = ()
    teardown_error: str | None = None

    def with_teardown_error(self, *errors: str | None) -> "ProbeResult":
        """Add these errors to any that it has."""
        text = self.teardown_error or ""
        for error in filter(None, errors):
            # One of them may be this result's own, with more added.
            text = error if text in error else f"{text}\n\n{error}"
        return replace(self, teardown_error=text or None)

    def to_text(self) -> str:
        data = asdict(replace(self, entry=Entry(""), properties=()))
        properties = [(str(name), _plain(value)) for name, value in self.properties]
        extra = {"entry": codec.entry_to_json(self.entry), "properties": properties}
        return json.dumps(data | extra, default=str)

    @classmethod
    def from_text(cls, text: str) -> "ProbeResult":
        data = json.loads(text)
        return cls(**data | {"entry": codec.entry_from_json(data["entry"])})


def _plain(value: object) -> object:
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError):
        return str(value)


@dataclass(frozen=True)
class _Crash:
    """The one line that pytest shows of a failure."""

    path: str
    lineno: int
    message: str

    def __str__(self) -> str:
        return f"{self.path}:{self.lineno}: {self.message}"


@dataclass(frozen=True)
class _FailureText:
    """Unlike a str, it gives pytest's short summary and JUnit's `message` one line to show."""

    text: str
    reprcrash: _Crash

    def __str__(self) -> str:
        return self.text

    def toterminal(self, out: Any) -> None:
        out.line(self.text)


def join(shares: Sequence[ProbeResult]) -> ProbeResult:
    ordered = sorted(shares, key=lambda share: share.share)
    telling = next((one for one in ordered if one.entry.skipped or one.entry.error), ordered[0])
    return replace(
        telling,
        entry=merge_entries([share.entry for share in ordered]),
        teardown_error=next(filter(None, (share.teardown_error for share in ordered)), None),
    )


def as_reports(result: ProbeResult) -> list[pytest.TestReport]:
    """The test's one setup, call and teardown."""
    entry = result.entry
    properties = [(name, value) for name, value in result.properties] + junit_properties(entry)
    sections = [] if entry.findings else [(title, text) for title, text in result.sections]

    def report(when: Any, outcome: Any = "passed", longrepr: Any = None, **extra: Any) -> Any:
        seconds = entry.seconds if when == "call" else 0.0
        return pytest.TestReport(
            entry.nodeid,
            (result.location[0], result.location[1], result.location[2]),
            dict.fromkeys(result.keywords, 1),
            outcome,
            longrepr,
            when,
            sections=sections,
            duration=seconds,
            start=result.started,
            stop=result.started + seconds,
            user_properties=properties,
            **extra,
        )

    when = "call" if entry.trials else result.phase
    reason = verdict.reason(entry)
    definition = (result.location[0], (result.location[1] or 0) + 1)
    failure = _FailureText(_failure_text(entry), _Crash(*definition, reason))
    error = result.teardown_error
    teardown = report("teardown", "failed", error) if error else report("teardown")
    if entry.outcome == "failed":
        main = report(when, "failed", failure)
    elif entry.outcome == "xfailed":
        main = report(when, "skipped", failure, wasxfail=reason)
    elif entry.outcome == "skipped":
        place = result.skipped_at or definition
        main = report(when, "skipped", (*place, f"Skipped: {entry.skipped or reason}"))
    elif entry.outcome == "xpassed":
        main = report(when, wasxfail=reason)
    elif entry.outcome == "passed":
        main = report(when)
    else:
        # Interrupted. pytest too has no report of a test that Ctrl-C cuts short.
        return [teardown] if error else []
    return [main, teardown] if when == "setup" else [report("setup"), main, teardown]


def _failure_text(entry: Entry) -> str:
    lines = [verdict.reason(entry)]
    for defect in verdict.defects(entry):
        lines += [line for line in words.printable(defect).split("\n") if line != lines[0]]
    lines += terminal.labelled(target_remarks(entry), 0, 8)
    if not entry.failures:  # so what failed it, if anything, is an earlier finding's replay
        lines += [f"--race-replay={one.found or one.token}" for one in entry.rechecks if one.fails]
    for finding in entry.findings:
        if not verdict.only_warns(entry, finding):
            heading, *details = terminal.finding_details(finding)
            remarks = finding_remarks(entry, finding)
            lines += [
                "",
                heading,
                *details,
                *([""] if remarks else []),
                *terminal.labelled(remarks, 0, 8),
            ]
    return github.defused("\n".join(lines))


def junit_properties(entry: Entry) -> list[tuple[str, object]]:
    counts = {
        "trials": entry.trials,
        "failures": entry.failures,
        "natural_trials": entry.natural.trials,
        "natural_failures": entry.natural.failures,
        "provoked_trials": entry.provoked.trials,
        "provoked_failures": entry.provoked.failures,
    }
    named: list[tuple[str, object]] = [*counts.items()]
    if (target := entry.target) is not None:
        named += [("target", words.one_line(target.text))]
        named += [("target_reproduced", str(target.reproduced).lower())]
        if not target.reproduced:
            named += [("target_tried", text) for text in target.tried]
            named += [("target_next", text) for text in target.next_steps]
    for finding in entry.findings:
        named += [("cause", words.one_line(finding.cause))] if finding.cause else []
        is_all_there_is = finding.explanation and not finding.confirmed
        named += [("explanation", words.one_line(finding.explanation))] if is_all_there_is else []
        if finding.confirmed or finding.schedule:
            label = "replay" if finding.confirmed else "schedule"
            named.append((label, replay_command(entry, finding)))
    if entry.pairs.seen:
        named += [(f"pairs_{name}", number) for name, number in asdict(entry.pairs).items()]
    named += [("natural_start", how)] if (how := words.how_children_started(entry)) else []
    named += [("not_probed", "true")] if entry.not_probed and not entry.failures else []
    for name in ("unprobed", "ruled_out", "gone"):
        named += [(name, words.one_line(text)) for text in getattr(entry, name)]
    return [(f"raceprobe_{name}", value) for name, value in named]
