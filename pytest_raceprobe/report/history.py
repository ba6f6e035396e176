"""--race-history: what earlier runs found in each test, and what of that this run finds again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.report import files, fixes, words
from pytest_raceprobe.report.model import Entry, Finding, Recheck, Replay, Report
from pytest_raceprobe.report.pairing import pair_up, recheck_of
from pytest_raceprobe.report.verdict import only_warns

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
        return {nodeid: findings for nodeid, findings in replays.items() if findings}

    def mark(self, entry: Entry) -> Entry:
        """Calls each finding new or known, and names the earlier ones that are gone."""
        known = self.tests.get(entry.nodeid, Past()).known
        pairs = _pair(known, entry)
        findings = tuple(
            replace(finding, history="known" if index in pairs else "new")
            for index, finding in enumerate(entry.findings)
        )
        rechecks = {one.token: one for one in entry.rechecks}
        for index, one in pairs.items():
            recheck, finding = recheck_of(one.finding, entry), entry.findings[index]
            if recheck and not only_warns(entry, finding):
                rechecks[recheck.token] = fixes.came_again(recheck, finding)
        absent = [one for one in known if one not in pairs.values()]
        gone = tuple(one.finding.summary for one in absent if _is_gone(one, entry))
        for one in absent:
            if (recheck := recheck_of(one.finding, entry)) and recheck.failures:
                findings += (_carried_over(one.finding, recheck),)
        return replace(entry, findings=findings, gone=gone, rechecks=tuple(rechecks.values()))

    def summary(self, entries: Sequence[Entry]) -> list[str]:
        if not self.reports:
            return [*self._skipped, f"--race-history: no earlier report in {self._path}"]
        marks = [finding.history for entry in entries for finding in entry.findings]
        gone = sum(len(entry.gone) for entry in entries)
        tally = f"{marks.count('new')} new, {marks.count('known')} known, {gone} gone"
        reports = words.count(len(self.reports), "earlier report")
        return [*self._skipped, f"--race-history: findings against {reports}: {tally}"]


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
        if finding.confirmed is None and index in pairs:
            finding = replace(finding, replay=pairs[index].finding.confirmed)
        past.known.append(_Known(fixes.to_recheck(entry, finding), entry))


def _token(finding: Finding) -> str | None:
    return finding.replay.token if finding.replay else None


def _is_gone(known: _Known, entry: Entry) -> bool:
    """For a finding that this run didn't have."""
    finding = known.finding
    if _token(finding):  # it's for the shard which runs the replays to say
        recheck = recheck_of(finding, entry)
        return recheck is not None and recheck.verdict == "fixed"
    natural = known.natural_since + entry.natural.trials
    provoked = known.provoked_since + entry.provoked.trials
    return fixes.has_outlasted_luck(finding, known.entry, natural, provoked)


def _pair(known: Sequence[_Known], entry: Entry) -> dict[int, _Known]:
    pairs = pair_up([one.finding for one in known], entry)
    return {index: known[place] for index, place in pairs.items()}
