"""Counts a test's trials and groups its failures, in memory that doesn't grow with them."""

import math
from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, field, replace

from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.engine.findings import Explained
from pytest_raceprobe.model.attempt import Attempt
from pytest_raceprobe.model.trace import Timer
from pytest_raceprobe.report.model import STRIP_LIMIT, Counts, Entry, Finding, Margin
from pytest_raceprobe.report.text import causes
from pytest_raceprobe.report.verdict import is_tolerated

_MOST_SAMPLES = 3
# Any hang looks like a timeout, so the search goes this far past a target that is only timing.
_TRIALS_PAST_TIMING = 60


@dataclass
class Group:
    """The failures that look alike."""

    finding: Finding
    first: int
    count: int = 0
    natural: int = 0
    hits: int = 0  # how many of `count` were the target, since their messages may differ
    uncounted: int = 0  # the runs outside the trials that had it, if no trial did
    expected: bool = True
    hung: bool = False
    limit: float | None = None  # that a hang ran into
    samples: list[Attempt] = field(default_factory=list)  # the simplest first
    is_real: bool = False  # it has been more than timing
    earlier_runs: int | None = None  # the fewest that its process had had when it came
    came_warm: bool = False
    came_on_clock: bool = False
    has_margin: bool = False  # the least lateness that brings it on has been searched for
    margin: Margin | None = None
    explained: Explained | None = None  # what `finding` was worded from
    is_explained: bool = False
    # Whether its failing schedule may be put into words, marked as unconfirmed. None if no
    # experiment has told.
    may_be_order: bool | None = None
    first_outcome: Outcome | None = None  # kept only if it can be diagnosed again
    symptoms: list[str] = field(default_factory=list)  # the findings that its cause led to
    same_as: str | None = None  # the id of a group that has the same cause

    @property
    def is_timing(self) -> bool:
        return not self.is_real

    @property
    def urgency(self) -> tuple[bool, bool, int]:
        """Sorts the one to explain first to the front."""
        return not self.finding.is_target, self.is_timing, -self.count

    @property
    def timer(self) -> Timer | None:
        """The one that an experiment has shown to be needed."""
        return next((one.timer for one in self.samples if one.timer), None)

    def add_sample(self, outcome: Outcome) -> None:
        finding, was_target = outcome.finding or self.finding, self.finding.is_target
        is_first_hit = finding.is_target and not was_target
        if is_first_hit or (self.is_timing and not outcome.is_timing and self.samples):
            # What was said of it no longer holds.
            self.finding = replace(finding, is_target=finding.is_target or was_target)
            self.is_explained = self.has_margin = False
            self.explained = self.margin = None
            self.samples = [] if is_first_hit else self.samples
        self.is_real |= not outcome.is_timing
        if outcome.diagnose_again is not None:
            self.first_outcome = self.first_outcome or outcome
        if self.earlier_runs is None or outcome.earlier_runs < self.earlier_runs:
            self.earlier_runs = outcome.earlier_runs
        self.came_warm |= outcome.warm > 0
        self.came_on_clock |= outcome.on_clock
        if (attempt := outcome.attempt()).schedule.provoked or attempt.seeds:
            samples = [*self.samples, attempt]
            samples = [one for one in samples if one.is_timing == self.is_timing]
            self.samples = sorted(samples, key=_complexity)[:_MOST_SAMPLES]

    def tell(self, explained: Explained) -> None:
        self.explained, self.finding = explained, explained.in_words()

    def absorb(self, other: "Group") -> None:
        self.first = min(self.first, other.first)
        self.count, self.natural = self.count + other.count, self.natural + other.natural
        self.hits += other.hits
        self.is_real |= other.is_real
        self.expected &= other.expected


def _complexity(attempt: Attempt) -> tuple[bool, bool, bool, int, bool]:
    """One that failed with no pause may just have been unlucky."""
    waits = attempt.trace.waits
    schedule = attempt.schedule
    return (
        not schedule.provoked,
        not waits,
        schedule.scatter is not None,
        len(waits),
        not attempt.timer,
    )


class Tally:
    """The counts of one test."""

    def __init__(self, timing: str = "warn") -> None:
        self._timing = timing
        self.natural = self.provoked = self._unpaused = self.warm_natural = 0
        self.groups: dict[str, Group] = {}
        self._tolerated: set[str] = set()
        self._strip: list[tuple[bool, str | None]] = []
        self._times: Counter[int] = Counter()

    @property
    def trials(self) -> int:
        return self.natural + self.provoked

    @property
    def failures(self) -> int:
        return sum(group.count for group in self.groups.values() if self.fails(group))

    @property
    def hits(self) -> int:
        """The trials with the target that count towards `stop_after`."""
        return sum(
            group.hits
            for group in self.groups.values()
            if not group.is_timing or self.trials >= group.first + _TRIALS_PAST_TIMING
        )

    def fails(self, group: Group) -> bool:
        is_excused = group.is_timing and not group.finding.is_target
        return not (is_excused and is_tolerated(self._timing, group.finding.shortest_ms))

    def add(self, outcome: Outcome) -> None:
        provoked = outcome.schedule.provoked
        self.provoked += provoked
        self.natural += not provoked
        self.warm_natural += not provoked and outcome.warm > 0
        self._unpaused += provoked and not outcome.was_provoked
        self._times[math.floor(4 * math.log2(max(outcome.seconds * 1000, 0.01)))] += 1
        if len(self._strip) < STRIP_LIMIT:
            self._strip.append((provoked, outcome.finding.id if outcome.finding else None))
        if outcome.finding is not None:
            self._add_failure(outcome, outcome.finding)

    def add_uncounted(self, outcome: Outcome, finding: Finding) -> None:
        """Keep a failure that came while another was explained. It enters no rate."""
        group = self.groups.setdefault(finding.id, Group(finding, first=self.trials))
        if not group.count:
            group.uncounted += 1
            group.expected &= finding.expected
            group.hung |= outcome.hung
            group.add_sample(outcome)

    def tolerate(self, identities: Set[str]) -> None:
        """Let no trial fail by these exceptions in threads, which the test always has."""
        if identities - self._tolerated:
            self.rename_failures()
        self._tolerated = set(identities)
        for identity in identities & self.groups.keys():
            if not self.groups[identity].natural:
                del self.groups[identity]

    def rename_failures(self) -> None:
        """Name each failure after what failed the test, if it was named after an exception that
        has since come in passing runs too."""
        for old, group in list(self.groups.items()):
            first = group.first_outcome
            if first is None or first.diagnose_again is None or group.is_explained:
                continue
            if (found := first.diagnose_again().finding) is None or found.id == old:
                continue
            del self.groups[old]
            group.finding = replace(found, is_target=group.finding.is_target)
            group.samples = [replace(sample, failure=found.id) for sample in group.samples]
            if (known := self.groups.setdefault(found.id, group)) is not group:
                known.absorb(group)
            self._strip = [(kind, found.id if one == old else one) for kind, one in self._strip]

    def void(self, identity: str) -> None:
        """Forget the trials that failed in this way, since that was our doing."""
        group = self.groups.pop(identity)
        self.provoked -= group.count - group.natural
        self.natural -= group.natural
        self.warm_natural = max(0, self.warm_natural - group.natural)
        self._strip = [trial for trial in self._strip if trial[1] != identity]

    def _add_failure(self, outcome: Outcome, finding: Finding) -> None:
        group = self.groups.setdefault(finding.id, Group(finding, first=self.trials))
        if len(finding.collectives) > 0 and finding.kind == "hang" != group.finding.kind:
            shown = ("kind", "summary", "message", "traceback", "notes", "stacks", "collectives")
            group.finding = replace(
                group.finding, **{name: getattr(finding, name) for name in shown}
            )
        group.count += 1
        group.hits += finding.is_target
        group.natural += not outcome.schedule.provoked
        group.expected &= finding.expected
        group.hung |= outcome.hung
        group.add_sample(outcome)

    def fill(self, entry: Entry) -> Entry:
        failing = [group for group in self.groups.values() if self.fails(group)]
        natural_failures = sum(group.natural for group in failing)
        return replace(
            entry,
            natural=Counts(self.natural, natural_failures),
            provoked=Counts(self.provoked, self.failures - natural_failures),
            unpaused=min(self._unpaused, self.provoked),
            warm_natural=self.warm_natural,
            first_failure=min((group.first for group in failing if group.count), default=None),
            findings=self._findings(),
            tolerated=tuple(sorted(self._tolerated)),
            strip="".join(self._mark(*trial) for trial in self._strip),
            times=dict(self._times),
        )

    def _mark(self, provoked: bool, identity: str | None) -> str:
        group = self.groups.get(identity or "")
        if group is None:
            return ".,"[provoked]
        return "Ff"[provoked] if self.fails(group) else "t"

    def _findings(self) -> tuple[Finding, ...]:
        findings: dict[str, Finding] = {}
        for group in sorted(self.groups.values(), key=lambda group: group.same_as is not None):
            finding = replace(
                group.finding,
                count=group.count,
                natural=group.natural,
                uncounted=0 if group.count else group.uncounted,
                expected=group.expected,
                first_trial=group.first,
            )
            if group.is_timing:
                said = finding.explanation or causes.only_outlasted(finding.timer)
                finding = replace(finding, kind="timing", explanation=said)
            twin = findings.get(group.same_as or "")
            if twin is not None and (twin.kind == "timing") == group.is_timing:
                finding = replace(
                    twin,
                    count=twin.count + finding.count,
                    natural=twin.natural + finding.natural,
                    uncounted=0 if finding.count else twin.uncounted,
                    expected=twin.expected and finding.expected,
                    is_target=twin.is_target or finding.is_target,
                    notes=(*twin.notes, f"the same cause also shows as: {finding.summary}"),
                )
            findings[finding.id] = finding
        ranked = sorted(findings.values(), key=lambda one: (one.kind == "timing", -one.count))
        return tuple(sorted(ranked, key=lambda one: not one.is_target))
