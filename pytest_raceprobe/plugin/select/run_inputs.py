"""What the process that reports reads from files, and hands to whichever runs the tests."""

import json
from dataclasses import dataclass

from pytest_raceprobe.config.settings import RunSettings
from pytest_raceprobe.plugin.select import junit
from pytest_raceprobe.plugin.select.budget import Record
from pytest_raceprobe.report import codec
from pytest_raceprobe.report.history import History
from pytest_raceprobe.report.model import Entry, Finding


@dataclass(frozen=True)
class RunInputs:
    """A remote worker has none of the files, so it is sent this."""

    seed: int
    cases: list[junit.Case]
    replays: dict[str, list[Finding]]
    records: dict[str, Record]

    @classmethod
    def gather(
        cls, run: RunSettings, baseline: dict[str, list[Finding]], history: History | None
    ) -> "RunInputs":
        replays = history.replays(beside=baseline) if history else baseline
        tests = history.tests if history else {}
        records = {nodeid: Record.of(past) for nodeid, past in tests.items()}
        return cls(run.seed, junit.read_failures(run.junit), replays, records)

    def to_text(self) -> str:
        replays = [
            codec.entry_to_json(Entry(nodeid, findings=tuple(found)))
            for nodeid, found in self.replays.items()
            if found
        ]
        return json.dumps([self.seed, self.cases, replays, self.records])

    @classmethod
    def from_text(cls, text: str) -> "RunInputs":
        seed, cases, replays, records = json.loads(text)
        return cls(
            seed,
            [junit.Case(*case) for case in cases],
            {entry.nodeid: list(entry.findings) for entry in map(codec.entry_from_json, replays)},
            {nodeid: Record(*record) for nodeid, record in records.items()},
        )
