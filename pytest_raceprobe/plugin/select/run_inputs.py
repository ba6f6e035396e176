"""What the process that reports reads from files, and hands to whichever runs the tests."""

import json
from dataclasses import dataclass, field

import msgspec

from pytest_raceprobe.config.settings import RunSettings
from pytest_raceprobe.plugin.select import durations, junit
from pytest_raceprobe.plugin.select.claims import Record
from pytest_raceprobe.report import codec
from pytest_raceprobe.report.history import History
from pytest_raceprobe.report.model import Entry, Finding

Findings = dict[str, list[Finding]]  # by test


@dataclass(frozen=True)
class RunInputs:
    """A remote worker has none of the files, so it is sent this."""

    seed: int
    replays: Findings
    last_failed: Findings
    cases: list[junit.Case] = field(default_factory=list)
    records: dict[str, Record] = field(default_factory=dict)
    durations: list[tuple[junit.Case, float]] = field(default_factory=list)
    ran: dict[str, list[tuple[str, str]]] = field(default_factory=dict)  # modules and functions
    red_suites: list[list[junit.Ran]] = field(default_factory=list)
    to_prove: list[str] = field(default_factory=list)  # the baseline's tests that have findings
    damaged: list[str] = field(default_factory=list)  # JUnit files. Workers aren't told

    @classmethod
    def gather(
        cls, run: RunSettings, baseline: Findings, last_failed: Findings, history: History | None
    ) -> "RunInputs":
        confirmed = {
            nodeid: [one for one in findings if one.confirmed]
            for nodeid, findings in last_failed.items()
        }
        earlier = confirmed | {nodeid: found for nodeid, found in baseline.items() if found}
        tests = history.tests if history else {}
        suites, damaged = junit.read(run.junit)
        return cls(
            run.seed,
            history.replays(beside=earlier) if history else earlier,
            last_failed,
            junit.failures(suites),
            {nodeid: Record.of(past) for nodeid, past in tests.items()},
            durations.in_suites(suites) if run.budget else [],
            {nodeid: sorted(past.ran) for nodeid, past in tests.items() if run.changed},
            junit.red_suites(suites),
            list(baseline),
            damaged,
        )

    def to_text(self) -> str:
        findings = map(_findings_to_json, (self.replays, self.last_failed))
        rest = (self.cases, self.records, self.durations, self.ran, self.red_suites, self.to_prove)
        return json.dumps([self.seed, *findings, *rest])

    @classmethod
    def from_text(cls, text: str) -> "RunInputs":
        seed, replays, last_failed, *rest = json.loads(text)
        cases, records, times, ran, red_suites, to_prove = rest
        return cls(
            seed,
            _findings_from_json(replays),
            _findings_from_json(last_failed),
            [junit.Case(*case) for case in cases],
            {nodeid: Record(*record) for nodeid, record in records.items()},
            [(junit.Case(*case), seconds) for case, seconds in times],
            {nodeid: list(map(tuple, functions)) for nodeid, functions in ran.items()},
            msgspec.convert(red_suites, list[list[junit.Ran]]),
            to_prove,
        )


def _findings_to_json(findings: Findings) -> list[object]:
    entries = (Entry(nodeid, findings=tuple(found)) for nodeid, found in findings.items() if found)
    return list(map(codec.entry_to_json, entries))


def _findings_from_json(entries: list[object]) -> Findings:
    return {entry.nodeid: list(entry.findings) for entry in map(codec.entry_from_json, entries)}
