"""--race-history: what earlier runs found in each test, and what of that this run finds again."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.report import files, words
from pytest_raceprobe.report.model import Counts, Entry, Finding, Recheck, Replay, Report

# A finding that has no replay is gone once so many trials passed that luck is this unlikely.
_LUCK = 0.05
_CARRIED_OVER = "only its replay failed this time; the rest is from an earlier report"


@dataclass(eq=False)
class _Known:
    """An earlier finding that no run has since called gone."""

    finding: Finding
    entry: Entry  # the last that had it
    natural_since: int = 0
    provoked_since: int = 0


@dataclass
class Past:
    """One test over all the earlier runs."""

    known: list[_Known] = field(default_factory=list)
    trials: int = 0
    used_its_time: bool | None = None  # in the latest run that had a time limit
    seconds: float | None = None  # of one trial, in the latest run that had any
    ran: set[tuple[str, str]] = field(default_factory=set)  # modules and functions, in any run


class History:
    """The reports in a folder. One that can't be read is named, and costs only its own run."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._skipped: list[str] = []
        self.reports = sorted(self._read(), key=lambda report: report.started)
        self.tests: dict[str, Past] = {}
        for report in self.reports:
            for entry in report.tests:
                _learn(self.tests.setdefault(entry.nodeid, Past()), entry)

    def _read(self) -> list[Report]:
        if self._path.is_file():
            return [files.read_report(self._path)]
        reports = []
        for file in sorted(self._path.rglob("*.[jJ][sS][oO][nN]")):
            try:
                reports.append(files.read_report(file))
            except UsageError as error:
                self._skipped.append(f"--race-history: left out: {words.one_line(str(error))}")
        return reports

    def replays(self, beside: Mapping[str, list[Finding]]) -> dict[str, list[Finding]]:
        """The known findings that can be run again, by test, together with a baseline's."""
        replays = dict(beside)
        for nodeid, past in self.tests.items():
            known = [replace(one.finding, history="known") for one in past.known]
            findings = [*known, *beside.get(nodeid, ())]
            replays[nodeid] = list({_token(one): one for one in findings if _token(one)}.values())
        return replays

    def mark(self, entry: Entry) -> Entry:
        """Calls each finding new or known, and names the earlier ones that are gone."""
        known = self.tests.get(entry.nodeid, Past()).known
        pairs = _pair(known, entry)
        findings = tuple(
            replace(finding, history="known" if index in pairs else "new")
            for index, finding in enumerate(entry.findings)
        )
        absent = [one for one in known if one not in pairs.values()]
        gone = tuple(one.finding.summary for one in absent if _is_gone(one, entry))
        for one in absent:
            if (recheck := _recheck(one.finding, entry)) and recheck.failures:
                findings += (_carried_over(one.finding, recheck),)
        return replace(entry, findings=findings, gone=gone)

    def summary(self, entries: Sequence[Entry]) -> list[str]:
        if not self.reports:
            return [*self._skipped, f"--race-history: no earlier report in {self._path}"]
        marks = [finding.history for entry in entries for finding in entry.findings]
        gone = sum(len(entry.gone) for entry in entries)
        tally = f"{marks.count('new')} new, {marks.count('known')} known, {gone} gone"
        reports = words.count(len(self.reports), "earlier report")
        return [*self._skipped, f"--race-history: findings against {reports}: {tally}"]


def find_again(finding: Finding, entry: Entry) -> Finding | None:
    """The same failure in another run of its test."""
    pairs = _pair([_Known(finding, Entry(entry.nodeid))], entry)
    return next((entry.findings[index] for index in pairs), None)


def _carried_over(finding: Finding, recheck: Recheck) -> Finding:
    """One that only its replay had. Those runs aren't trials, so it counts none."""
    earlier = finding.replay or Replay(recheck.token)
    replay = replace(earlier, trials=recheck.trials, failures=recheck.failures)
    notes = (*(note for note in finding.notes if note != _CARRIED_OVER), _CARRIED_OVER)
    return replace(
        finding,
        count=0,
        natural=0,
        history="known",
        expected=recheck.expected,
        notes=notes,
        replay=replay if finding.confirmed else None,
    )


def _learn(past: Past, entry: Entry) -> None:
    past.trials += entry.trials
    if entry.trials:
        past.seconds = entry.first_trial_seconds or entry.seconds / entry.trials
    past.ran.update((module, name) for module, names in entry.ran.items() for name in names)
    if entry.trials and entry.requested is None:
        past.used_its_time = entry.stopped_by == "time"
    pairs = _pair(past.known, entry)
    past.known = [
        one
        for one in past.known
        if one not in pairs.values() and one.finding.summary not in entry.gone
    ]
    for one in past.known:
        one.natural_since += entry.natural.trials
        one.provoked_since += entry.provoked.trials
    for index, finding in enumerate(entry.findings):
        replay = finding.confirmed
        if replay is None and index in pairs:
            replay = pairs[index].finding.confirmed
        # A run with --race-explain=0 confirms none, but the schedule that failed is worth a try.
        if replay is None and finding.schedule:
            replay = Replay(finding.schedule)
        past.known.append(_Known(replace(finding, replay=replay), entry))


def _token(finding: Finding) -> str | None:
    return finding.replay.token if finding.replay and finding.kind != "timing" else None


def _recheck(finding: Finding, entry: Entry) -> Recheck | None:
    return next((one for one in entry.rechecks if one.token == _token(finding)), None)


def _is_fixed(finding: Finding, entry: Entry) -> bool:
    """Its confirmed replay still applies to the code, and passes."""
    recheck = _recheck(finding, entry)
    return bool(finding.confirmed and recheck and recheck.reached and not recheck.failures)


def _is_gone(known: _Known, entry: Entry) -> bool:
    """For a finding that this run didn't have."""
    finding, then = known.finding, known.entry
    if (recheck := _recheck(finding, entry)) is not None:
        # Where the replay is weak or no longer applies, the search must have had its turn too.
        return not recheck.failures and (_is_fixed(finding, entry) or not entry.not_probed)
    if _token(finding):
        return False  # that's for the shard which runs the replays to say
    natural = Counts(then.natural.trials, finding.natural)
    provoked = Counts(then.provoked.trials, finding.count - finding.natural)
    luck = _luck(natural, known.natural_since + entry.natural.trials)
    return luck * _luck(provoked, known.provoked_since + entry.provoked.trials) < _LUCK


def _luck(before: Counts, passes: int) -> float:
    """The chance, if nothing changed, that all the failures fall among the earlier trials."""
    luck = 1.0
    for left in range(before.trials, max(0, before.trials - before.failures), -1):
        luck *= left / (left + passes)
    return luck


def _pair(known: Sequence[_Known], entry: Entry) -> dict[int, _Known]:
    """The earlier finding that each of the entry's is, by its place. The surest likeness first.

    An id holds a line number, so an edit further up the file changes it.
    """
    pairs: dict[int, _Known] = {}

    def pair_by(key: Callable[[Finding], Hashable], candidates: Sequence[_Known]) -> None:
        for index, finding in enumerate(entry.findings):
            alike = (one for one in candidates if key(one.finding) == key(finding))
            twin = next((one for one in alike if one not in pairs.values()), None)
            if twin is not None and key(finding) and index not in pairs:
                pairs[index] = twin

    pair_by(lambda finding: finding.id, known)
    pair_by(_cause, known)
    # What merely looks like a fixed finding is another bug.
    unfixed = [one for one in known if not _is_fixed(one.finding, entry)]
    pair_by(lambda one: (one.kind, _blur(one.summary), _blur(one.message)), unfixed)
    pair_by(lambda one: (one.kind, _blur(one.summary)), unfixed)
    return pairs


def _cause(finding: Finding) -> Hashable:
    steps = {f"{step.function}::{step.text}" for step in finding.order}
    places = steps or {pause.at for pause in finding.pauses}
    return (finding.kind, frozenset(places)) if places else None


def _blur(text: str) -> str:
    """Without the numbers of lines and ranks."""
    return re.sub(r"\d+", "", text)


def pair_up(earlier: Sequence[Finding], entry: Entry) -> dict[int, int]:
    """Say which of the earlier findings each of the entry's is. Both are given by their places."""
    known = [_Known(finding, Entry(entry.nodeid)) for finding in earlier]
    return {index: known.index(one) for index, one in _pair(known, entry).items()}
