"""Decides from counts whether an earlier finding is fixed. engine/recheck.py makes the runs."""

from dataclasses import replace

from pytest_raceprobe.config.settings import PINNED_TRIALS
from pytest_raceprobe.experiment.compare import ALPHA, ALPHA_OF_ABSENCE, chance_of_split
from pytest_raceprobe.report.model import Counts, Entry, Finding, Recheck, Replay, Verdict
from pytest_raceprobe.report.pairing import is_alike, is_same

WORST_FIRST: tuple[Verdict, ...] = ("still_fails", "unknown", "fixed")


def to_recheck(entry: Entry, finding: Finding) -> Finding:
    """Return a finding as a later run needs it. It has a replay only if there's one to run."""
    replay = finding.confirmed
    # A run with --race-explain=0 confirms none, but the schedule that failed is worth a try.
    if replay is None and finding.schedule:
        replay = Replay(finding.schedule)
    # One that was run and never failed would pass for the proof of a fix.
    elif replay is None and finding.replay and not finding.replay.trials:
        replay = finding.replay
    out_of = finding.out_of or entry.trials
    # For a report without it, the later of two guesses, since that asks more of a fix.
    guess = max(entry.first_failure or 1, out_of // max(1, finding.count))
    return replace(finding, replay=replay, out_of=out_of, first_trial=finding.first_trial or guess)


def trials_to_pin(replay: Replay) -> int:
    """Return the fewest trials under which the bug, should it come back, is all but sure to show.

    Each pass has its chance by Laplace's rule of succession, so 5/5 needs more than 20/20.
    """
    missed, passes = 1.0, replay.trials - replay.failures
    for trials in range(1, PINNED_TRIALS):
        missed *= (passes + trials) / (replay.trials + trials + 1)
        if missed < ALPHA:
            return trials
    return PINNED_TRIALS


def has_outlasted_luck(finding: Finding, then: Entry, natural: int, provoked: int) -> bool:
    """For a finding with no replay: whether so many passing trials of each kind show a fix."""
    by_itself = Counts(then.natural.trials, finding.natural)
    when_provoked = Counts(then.provoked.trials, finding.count - finding.natural)
    luck = chance_of_split(by_itself, Counts(natural)) * chance_of_split(
        when_provoked, Counts(provoked)
    )
    return luck < ALPHA_OF_ABSENCE


def came_again(recheck: Recheck, finding: Finding) -> Recheck:
    reason = f"the trials had it again, as {finding.summary}"
    is_told = recheck.verdict == "still_fails"
    return recheck if is_told else replace(recheck, verdict="still_fails", reason=reason)


def settled(recheck: Recheck, failures: list[Finding]) -> Recheck:
    """Correct a verdict by the failures that the test's trials had, on any worker or shard."""
    if recheck.failures:
        return replace(recheck, verdict="still_fails")
    is_reworded = not recheck.reached
    for finding in failures:
        if is_same(recheck, finding) or (is_reworded and is_alike(recheck, finding)):
            return came_again(recheck, finding)
    return recheck
