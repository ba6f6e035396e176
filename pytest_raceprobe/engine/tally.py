"""Counts a test's trials and groups its failures, in memory that doesn't grow with them."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace

from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.report.model import STRIP_LIMIT, Counts, Entry, Finding
from pytest_raceprobe.search.candidates import Sample
from pytest_raceprobe.search.lab import SHORT_MS

_MOST_SAMPLES = 12


@dataclass
class Group:
    """The failures that look alike."""

    finding: Finding
    first: int
    count: int = 0
    natural: int = 0
    expected: bool = True
    hung: bool = False
    least_paused_ms: float = math.inf
    samples: list[Sample] = field(default_factory=list)
    near: list[tuple[str, int]] = field(default_factory=list)  # the lines in its tracebacks
    explained: bool = False
    timer: str | None = None  # the test's own, if that's all its pauses were found to outlast
    story: object = None  # the user's lines at which it strikes and is caused, once known
    same_as: str | None = None  # the id of a group that has the same cause

    @property
    def may_be_timing(self) -> bool:
        return self.natural == 0 and self.least_paused_ms > SHORT_MS

    @property
    def is_timing(self) -> bool:
        return self.timer is not None and self.may_be_timing


class Tally:
    def __init__(self, *, timing_fails: bool) -> None:
        self._timing_fails = timing_fails
        self.natural = self.provoked = 0
        self.groups: dict[str, Group] = {}
        self._tolerated: set[str] = set()
        self._strip: list[tuple[bool, str | None]] = []
        self._times: Counter[int] = Counter()

    @property
    def trials(self) -> int:
        return self.natural + self.provoked

    @property
    def failures(self) -> int:
        return sum(group.count for group in self.groups.values() if self._fails(group))

    def _fails(self, group: Group) -> bool:
        return self._timing_fails or not group.is_timing

    def add(self, outcome: Outcome) -> None:
        provoked = outcome.plan.provoked
        self.provoked += provoked
        self.natural += not provoked
        self._times[math.floor(4 * math.log2(max(outcome.seconds * 1000, 0.01)))] += 1
        if len(self._strip) < STRIP_LIMIT:
            self._strip.append((provoked, outcome.finding.id if outcome.finding else None))
        for identity in outcome.tolerated:
            self._tolerated.add(identity)
            if identity in self.groups and not self.groups[identity].natural:
                del self.groups[identity]
        if outcome.finding is not None:
            self._add_failure(outcome, outcome.finding)

    def _add_failure(self, outcome: Outcome, finding: Finding) -> None:
        group = self.groups.setdefault(finding.id, Group(finding, first=self.trials))
        if len(finding.collectives) > 0 and finding.kind == "hang" != group.finding.kind:
            shown = ("kind", "summary", "message", "traceback", "notes", "stacks", "collectives")
            group.finding = replace(
                group.finding, **{name: getattr(finding, name) for name in shown}
            )
        if not group.count:
            failure = outcome.result.failure
            incidents = [*outcome.evidence.incidents, *([failure.incident] if failure else [])]
            group.near = [frame[:2] for incident in incidents for frame in incident.frames]
        group.count += 1
        group.natural += not outcome.plan.provoked
        group.expected &= finding.expected
        group.hung |= outcome.hung
        if outcome.plan.provoked:
            sample = Sample(outcome.plan, outcome.evidence.pauses[:200])
            group.samples = sorted([*group.samples, sample], key=Sample.size)[:_MOST_SAMPLES]
            # A survey's tracing is a pause too, of a length that we don't know.
            if not outcome.plan.survey:
                paused_ms = outcome.evidence.paused_seconds * 1000
                group.least_paused_ms = min(group.least_paused_ms, paused_ms)

    def fill(self, entry: Entry) -> Entry:
        failing = [group for group in self.groups.values() if self._fails(group)]
        natural_failures = sum(group.natural for group in failing)
        return replace(
            entry,
            natural=Counts(self.natural, natural_failures),
            provoked=Counts(self.provoked, self.failures - natural_failures),
            first_failure=min((group.first for group in failing), default=None),
            findings=self._findings(),
            tolerated=tuple(sorted(self._tolerated)),
            strip="".join(self._mark(*trial) for trial in self._strip),
            times=dict(self._times),
        )

    def _mark(self, provoked: bool, identity: str | None) -> str:
        group = self.groups.get(identity or "")
        if group is None:
            return ".,"[provoked]
        return "Ff"[provoked] if self._fails(group) else "t"

    def _findings(self) -> tuple[Finding, ...]:
        findings: dict[str, Finding] = {}
        for group in sorted(self.groups.values(), key=lambda group: group.same_as is not None):
            finding = replace(
                group.finding, count=group.count, natural=group.natural, expected=group.expected
            )
            if group.is_timing:
                explanation = f"the pause only outlasts {group.timer}"
                finding = replace(finding, kind="timing", explanation=explanation)
            twin = findings.get(group.same_as or "")
            if twin is not None and (twin.kind == "timing") == group.is_timing:
                finding = replace(
                    twin,
                    count=twin.count + finding.count,
                    natural=twin.natural + finding.natural,
                    expected=twin.expected and finding.expected,
                    notes=(*twin.notes, f"the same cause also shows as: {finding.summary}"),
                )
            findings[finding.id] = finding
        return tuple(sorted(findings.values(), key=lambda one: (one.kind == "timing", -one.count)))
