"""What a report file must hold beyond the model's types, and the JSON Schema of both.

The limits are apart from the model so that a run that reads no report needn't import msgspec.
"""

import json
from datetime import UTC, datetime
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from pytest_raceprobe.report.model import Outcome, Report

Count = Annotated[int, Meta(ge=0, le=10**9)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
TimeBucket = Annotated[int, Meta(ge=-400, le=400)]  # so that 2 ** (bucket / 4) is a float


class CountLimits(Struct):
    """Some trials, of which some failed."""

    trials: Count = 0
    failures: Count = 0

    def __post_init__(self) -> None:
        if self.failures > self.trials:
            raise ValueError(f"More failures ({self.failures}) than trials ({self.trials})")


class RateLimits(CountLimits):
    """Counts that must be there, since a test without them would be misread as a clean one."""

    trials: Count
    failures: Count
    interval: tuple[Fraction, Fraction] | None = None


class FindingLimits(Struct):
    """A finding's counts."""

    count: Count
    natural: Count = 0
    replay: CountLimits | None = None


class SettingLimits(Struct):
    """The settings that a verdict calculates with."""

    max_rate: Fraction | None = None


class EntryLimits(CountLimits, kw_only=True):
    """A test's counts. `trials` and `failures` are natural plus provoked."""

    outcome: Outcome
    natural: RateLimits
    provoked: RateLimits
    settings: SettingLimits = msgspec.field(default_factory=SettingLimits)
    requested: Count | None = None
    planned: Count | None = None
    missing: Count = 0
    seconds: Annotated[float, Meta(le=1e15)] = 0
    findings: tuple[FindingLimits, ...] = ()
    rechecks: tuple[CountLimits, ...] = ()
    times: dict[TimeBucket, Count] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        """The totals are worked out again on reading, so a file's own may be anything."""


class ShardLimits(Struct):
    """One of a run's shards."""

    index: Count
    count: Count

    def __post_init__(self) -> None:
        if not 1 <= self.index <= self.count:
            raise ValueError(f"Expected an index from 1 to {self.count}, got {self.index}")


class ReportLimits(Struct):
    """A whole file."""

    format: Literal[1]
    started: datetime
    tests: list[EntryLimits]
    shard: ShardLimits | None = None

    def started_in_utc(self) -> str:
        """Runs are sorted by this text."""
        moment = self.started.astimezone(UTC) if self.started.tzinfo else self.started
        return moment.replace(tzinfo=None).isoformat(timespec="seconds") + "Z"


def schema_text() -> str:
    """The text of schema.json, with one line for each definition."""
    parts, definitions = msgspec.json.schema_components([Report, ReportLimits])
    definitions["Finding"]["required"].remove("id")  # without one, its summary stands in
    header = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "pytest-raceprobe report, format 1",
        "$comment": "By `raceprobe schema`. docs/reference/report-format.md has each key.",
        "allOf": parts,
    }
    lines = [f"{json.dumps(name)}: {json.dumps(one)}" for name, one in definitions.items()]
    return json.dumps(header)[:-1] + ', "$defs": {\n' + ",\n".join(lines) + "\n}}"
