"""Follows a test's findings from run to run, though their lines move and their ids change."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pytest_raceprobe.report.model import Entry, Finding, Recheck, Symptom, Verdict
from pytest_raceprobe.report.pairing import pair_up
from pytest_raceprobe.report.runs.compare import Fate
from pytest_raceprobe.report.verdict import only_warns


@dataclass(eq=False)
class Followed:
    """One finding over the runs, which are given by their names."""

    summary: str
    finding: Finding | None = None  # as last seen. None if these runs have only its summary
    last_seen: str | None = None
    ids: set[str] = field(default_factory=set)
    only_warns: bool = False
    is_current: bool = False  # the test's last run has it
    recheck: Recheck | None = None  # of the test's last run, or of the one that found it fixed
    fixed_on: str | None = None

    @property
    def verdict(self) -> Verdict:
        if self.fixed_on is not None:
            return "fixed"
        if self.recheck and not self.recheck.fails:
            return self.recheck.verdict
        return "still_fails" if self.recheck or self.is_current else "unknown"

    def is_judged_in(self, run: str) -> bool:
        """Whether its verdict is from the test's last run, which is `run`."""
        return self.fixed_on == run if self.fixed_on else self.recheck is not None

    @property
    def symptom(self) -> Symptom | None:
        known_by = self.finding or self.recheck
        return known_by.symptom if known_by else None


class Lineage:
    """All that a test's runs have found. Add the runs oldest first."""

    def __init__(self) -> None:
        self.findings: list[Followed] = []

    @property
    def unfixed(self) -> list[Followed]:
        return [one for one in self.findings if one.fixed_on is None]

    @property
    def earlier(self) -> list[Followed]:
        """Those that the last run checked again, or no longer has."""
        return [one for one in self.findings if one.recheck or not one.is_current]

    @property
    def is_all_fixed(self) -> bool:
        has_fix = any(one.fixed_on for one in self.findings)
        return has_fix and all(one.only_warns for one in self.unfixed)

    def of(self, finding: Finding) -> Followed:
        """Look up a finding of the last run."""
        return next(one for one in self.findings if one.finding is finding and one.is_current)

    def add(self, run: str, entry: Entry) -> None:
        # A bare summary can't be followed, so it's kept only as the record of a fix.
        self.findings = [one for one in self.findings if one.finding or one.fixed_on]
        for one in self.findings:
            one.is_current = False
        self._note_verdicts(run, entry)
        known = [(one, one.finding) for one in self.unfixed if one.finding]
        pairs = pair_up([finding for _, finding in known], entry)
        for index, finding in enumerate(entry.findings):
            one = known[pairs[index]][0] if index in pairs else self._new(finding.summary)
            one.summary, one.finding, one.last_seen = finding.summary, finding, run
            one.is_current, one.only_warns = True, only_warns(entry, finding)
            one.ids.add(finding.id)

    def add_baseline(self, run: str, entry: Entry, fates: Sequence[Fate]) -> None:
        """Take in what the last run made of a baseline's findings, which the runs may not have."""
        pairs = pair_up([fate.finding for fate in fates], entry)
        now = {place: self.of(entry.findings[index]) for index, place in pairs.items()}
        rechecks = [fate.recheck for fate in fates]
        self.findings = [one for one in self.findings if one.finding or one.recheck not in rechecks]
        for place, fate in enumerate(fates):
            finding, is_fixed = fate.finding, fate.recheck.verdict == "fixed"
            past = (one for one in self.findings if finding.id in one.ids and not one.is_current)
            past = (one for one in past if one.symptom == finding.symptom)
            one = now[place] if place in now and not is_fixed else next(past, None)
            one = one or self._new(finding.summary)
            one.finding = one.finding or finding
            one.ids.add(finding.id)
            if one.fixed_on is None:
                one.recheck, one.fixed_on = fate.recheck, run if is_fixed else None

    def _note_verdicts(self, run: str, entry: Entry) -> None:
        unchecked = self.unfixed
        for one in unchecked:
            one.recheck = None
        for recheck in entry.rechecks:
            one = self._take(recheck.summary, unchecked)
            one.recheck = recheck
            one.fixed_on = run if recheck.verdict == "fixed" else None
        candidates = [one for one in self.findings if one.fixed_on in (None, run)]
        for summary in entry.gone:
            self._take(summary, candidates).fixed_on = run

    def _take(self, summary: str, candidates: list[Followed]) -> Followed:
        for index, one in enumerate(candidates):
            if one.summary == summary:
                return candidates.pop(index)
        return self._new(summary)

    def _new(self, summary: str) -> Followed:
        self.findings.append(Followed(summary))
        return self.findings[-1]
