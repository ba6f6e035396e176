"""Says what became of each earlier finding in a later run, and of each test's failure rate."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pytest_raceprobe.report import fixes, stats, words
from pytest_raceprobe.report.model import Counts, Entry, Finding, Recheck, Report
from pytest_raceprobe.report.pairing import find_again
from pytest_raceprobe.report.rates import Basis, changed_setting, steady_rates

Verdict = Literal["worse", "better", "undecided"]
VERDICTS: tuple[Verdict, ...] = ("worse", "better", "undecided")
_MOST_PRESSING = ("worse", "still fails", "unknown", "fixed", "better", "undecided")

_Pair = tuple[Basis, Counts, Counts]


@dataclass(frozen=True)
class Change:
    """One like-for-like pair of rates."""

    basis: Basis
    before: Counts
    after: Counts
    p_value: float  # after Holm's correction
    verdict: Verdict
    advice: str  # when undecided, what would decide

    def __str__(self) -> str:
        rates = f"{self.basis} {words.rate_text(self.before)} -> {words.rate_text(self.after)}"
        p_value = "p < 0.0001" if self.p_value < 0.0001 else f"p = {self.p_value:.2g}"
        return f"{rates}, {self.advice or p_value}"


@dataclass(frozen=True)
class Fate:
    """What became of an earlier finding."""

    finding: Finding
    recheck: Recheck  # from the two reports alone, if the later run didn't look for it

    def __str__(self) -> str:
        return words.recheck_text(self.recheck)


@dataclass(frozen=True)
class Comparison:
    """One test in two runs."""

    nodeid: str
    changes: tuple[Change, ...]
    left_out: tuple[str, ...]  # why other rates weren't compared
    fates: tuple[Fate, ...] = ()

    @property
    def rates(self) -> Verdict:
        verdicts = (change.verdict for change in self.changes)
        return min(verdicts, key=VERDICTS.index, default="undecided")

    @property
    def verdict(self) -> str:
        """Give it in a word: a worse rate, else the worst fate of a finding, else the rates'."""
        if self.rates == "worse" or not self.fates:
            return self.rates
        verdicts = (fate.recheck.verdict for fate in self.fates)
        return words.verdict_text(min(verdicts, key=fixes.WORST_FIRST.index))

    @property
    def title(self) -> str:
        """Such as `fixed`, or `1 fixed, 1 still fails; its rate is worse`."""
        if not self.fates:
            return self.rates
        first = words.verdict_text(self.fates[0].recheck.verdict)
        rates = "" if self.rates == "undecided" else f"; its rate is {self.rates}"
        return (first if len(self.fates) == 1 else _count_fates(self.fates)) + rates

    @property
    def rate_details(self) -> list[str]:
        """Beside a verdict on a finding, a rate that decides nothing would only cast doubt."""
        if self.fates:
            return [str(change) for change in self.changes if change.verdict != "undecided"]
        return [*map(str, self.changes), *self.left_out]

    @property
    def details(self) -> list[str]:
        return [*map(str, self.fates), *self.rate_details]


def compare(before: Report, after: Report) -> list[Comparison]:
    """Every test of either run, the worse ones first."""
    old = {entry.nodeid: entry for entry in before.tests}
    new = {entry.nodeid: entry for entry in after.tests}
    paired = {nodeid: _pair(old.get(nodeid), new.get(nodeid)) for nodeid in new | old}
    p_values = [stats.fisher_p(a, b) for pairs, _ in paired.values() for _, a, b in pairs]
    corrected = iter(stats.holm(p_values))
    comparisons = [
        Comparison(
            nodeid,
            tuple(_change(pair, next(corrected), len(p_values)) for pair in pairs),
            tuple(left_out),
            _fates(old[nodeid], new.get(nodeid)) if nodeid in old else (),
        )
        for nodeid, (pairs, left_out) in paired.items()
    ]
    return sorted(comparisons, key=_urgency)


def headline(comparisons: Sequence[Comparison]) -> str:
    """Count the earlier findings by their fates, and then the tests by their rates."""
    fates = [fate for comparison in comparisons for fate in comparison.fates]
    tally = Counter(comparison.rates for comparison in comparisons)
    shown = [verdict for verdict in VERDICTS if not (fates and verdict == "undecided")]
    rates = ", ".join(f"{tally[verdict]} {verdict}" for verdict in shown if tally[verdict])
    if not fates:
        return rates or "no tests to compare"
    findings = f"{words.count(len(fates), 'earlier finding')}: {_count_fates(fates)}"
    return f"{findings}; rates: {rates}" if rates else findings


def _count_fates(fates: Sequence[Fate]) -> str:
    tally = Counter(fate.recheck.verdict for fate in fates)
    counts = [f"{tally[v]} {words.verdict_text(v)}" for v in fixes.WORST_FIRST if tally[v]]
    return ", ".join(counts)


def _fates(before: Entry, after: Entry | None) -> tuple[Fate, ...]:
    return tuple(Fate(finding, _fate(finding, before, after)) for finding in before.findings)


def _fate(finding: Finding, before: Entry, after: Entry | None) -> Recheck:
    replay = fixes.to_recheck(before, finding).replay
    blank = Recheck(finding.summary, replay.token if replay else "", 0, 0)
    if after is None:
        return replace(blank, reason="the later run doesn't have its test")
    if recheck := next((one for one in after.rechecks if one.token == blank.token), None):
        return recheck
    if again := find_again(finding, after, before.findings):
        return fixes.came_again(blank, again)
    if not after.trials:
        why = f"was skipped: {after.skipped}" if after.skipped else "had no trial"
        return replace(blank, reason=f"in the later run its test {why}")
    if replay:
        return replace(blank, reason="its replay wasn't run: give the later run --race-baseline")
    passes = f"it has no replay, and didn't come in {words.count(after.trials, 'trial')}"
    natural = after.natural.trials - after.natural.failures
    provoked = after.provoked.trials - after.provoked.failures
    if fixes.has_outlasted_luck(finding, before, natural, provoked):
        return replace(blank, verdict="fixed", reason=f"{passes}, which is more than luck")
    return replace(blank, reason=f"{passes}, which may be luck: run more")


def _urgency(comparison: Comparison) -> tuple[int, bool]:
    failed = any(c.before.failures or c.after.failures for c in comparison.changes)
    return _MOST_PRESSING.index(comparison.verdict), not failed


def _pair(before: Entry | None, after: Entry | None) -> tuple[list[_Pair], list[str]]:
    if before is None or after is None:
        return [], [f"not compared: only in the {'earlier' if before else 'later'} run"]
    for entry, run in ((before, "earlier"), (after, "later")):
        if not entry.trials:
            return [], [f"not compared: no trials in the {run} run"]
        if entry.stopped_by == "failures":
            return [], [f"not compared: the {run} run stopped at failures, which inflates a rate"]
    old, new = steady_rates(before), steady_rates(after)
    pairs: list[_Pair] = []
    left_out = []
    for basis in (basis for basis in new if basis in old):
        if changed := changed_setting(before, after, basis):
            left_out.append(f"{basis} rates not compared: {changed}")
        else:
            pairs.append((basis, old[basis], new[basis]))
    shared = old.keys() & new.keys()
    if not shared or (
        shared == {"natural"} and (before.provoked.failures or after.provoked.failures)
    ):
        left_out.append(
            f"provoked {words.ratio(before.provoked)} -> {words.ratio(after.provoked)} not "
            'compared: that takes jitter="random", or the same pinned pauses, in both runs'
        )
    return pairs, left_out


def _change(pair: _Pair, p_value: float, family_size: int) -> Change:
    basis, before, after = pair
    if p_value > stats.ALPHA:
        advice = _advice(before, after, stats.ALPHA / family_size)
        return Change(basis, before, after, p_value, "undecided", advice)
    verdict: Verdict = "worse" if stats.rate(after) > stats.rate(before) else "better"
    return Change(basis, before, after, p_value, verdict, "")


def _advice(before: Counts, after: Counts, alpha: float) -> str:
    if not before.failures and not after.failures:
        return "no failures in either run"
    same_rate = before.failures * after.trials == after.failures * before.trials
    # No number of trials separates equal rates, so size the run for a change worth seeing.
    target = Counts(after.trials * 2, after.failures) if same_rate else after
    more = stats.trials_to_decide(before, target, alpha)
    if more is None:
        return f"too close to decide in {stats.MOST_TRIALS_ADVISED:,} more trials"
    unit = 10 ** max(0, len(str(more)) - 2)
    amount = f"about {-(-more // unit) * unit} more trials of this kind in each run"
    return f"no change; {amount} would show a halving" if same_rate else f"{amount} would decide"
