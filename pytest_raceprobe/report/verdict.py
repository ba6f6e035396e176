"""A test's outcome, as a pure function of its tally and settings."""

from dataclasses import replace
from typing import Literal, get_args

from pytest_raceprobe.model.schedule import SEED_KINDS
from pytest_raceprobe.report import fixes, words
from pytest_raceprobe.report.model import Counts, Entry, Finding, Outcome, Recheck
from pytest_raceprobe.report.pairing import is_same
from pytest_raceprobe.report.stats import interval, rate
from pytest_raceprobe.values import failing_lateness

# What the trials showed, whatever an xfail or a max_rate makes of it. The most pressing is first.
Standing = Literal[
    "fails always",
    "flaky by itself",
    "fails when provoked",
    "incomplete",
    "not reproduced",
    "timing",
    "not probed",
    "partly probed",
    "clean",
    "skipped",
]
STANDINGS: tuple[Standing, ...] = get_args(Standing)

# A test that fails half the time fails this many in a row once in 32.
_ENOUGH_FOR_ALWAYS = 5


def judge(entry: Entry) -> Entry:
    failures = [one for one in entry.findings if not only_warns(entry, one)]
    entry = replace(entry, rechecks=tuple(fixes.settled(one, failures) for one in entry.rechecks))
    return replace(entry, outcome=_decide(entry)[0])


def reason(entry: Entry) -> str:
    """Why `judge` gives the outcome that it does, in one line."""
    return words.one_line(_decide(entry)[1])


def standing(entry: Entry) -> Standing:
    natural = entry.natural
    if natural.failures:
        # Pauses can hide a failure, so provoked passes count only while natural trials are few.
        has_passed = any(map(_has_passed_since, entry.findings))
        has_passed |= entry.plain_run == "passed on a rerun"
        is_sure = natural.trials >= _ENOUGH_FOR_ALWAYS or (_always_fails(entry) and not has_passed)
        return "fails always" if rate(natural) == 1 and is_sure else "flaky by itself"
    if any(_comes_by_itself(entry, finding) for finding in entry.findings):
        return "flaky by itself"
    has_failed_replay = any(recheck.fails for recheck in entry.rechecks)
    if entry.failures or has_failed_replay or _fails_outside_trials(entry):
        return "fails when provoked"
    if defects(entry):
        return "incomplete"
    is_skipped = entry.skipped is not None or entry.gave_up is not None
    if entry.target and not entry.target.reproduced and not is_skipped:
        return "not reproduced"
    if entry.findings:
        return "timing"
    if is_skipped:
        return "skipped"
    if entry.not_probed or not entry.trials:
        return "not probed"
    return "partly probed" if entry.unprobed else "clean"


def _has_passed_since(finding: Finding) -> bool:
    """Whether the test passed in a run that was made to explain this."""
    return (
        finding.replay is not None
        and finding.replay.control.failures < finding.replay.control.trials
    )


def _control(entry: Entry, finding: Finding) -> Counts:
    is_of_this_run = (finding.count or finding.uncounted) and not only_warns(entry, finding)
    return finding.replay.control if finding.replay and is_of_this_run else Counts()


def _comes_by_itself(entry: Entry, finding: Finding) -> bool:
    """Whether it failed with no pause, or needs only a seed, which any plain run may draw."""
    kinds = {condition.kind for condition in finding.conditions}
    needs_only_seeds = bool(kinds) and kinds <= set(SEED_KINDS) and not finding.pauses
    return needs_only_seeds or _control(entry, finding).failures > 0


def urgency(entry: Entry) -> tuple[float, ...]:
    """Sorts what to fix first to the front."""
    kind = STANDINGS.index(standing(entry))
    rates = -rate(entry.natural), -rate(entry.provoked)
    return entry.outcome != "failed", kind, *rates, not entry.gone


def only_warns(entry: Entry, finding: Finding) -> bool:
    """Whether the finding is shown, but is no failure and enters no rate."""
    is_timing = finding.kind == "timing" and not finding.is_target
    return is_timing and is_tolerated(entry.settings.get("timing"), finding.shortest_ms)


def is_let_through(entry: Entry, finding: Finding) -> bool:
    """Whether --race-fail=new keeps it from failing the test."""
    return entry.settings.get("fail") == "new" and finding.history == "known"


def has_surely_failed(entry: Entry) -> bool:
    """Whether a test fails, though the history has yet to say which of its findings are known."""
    may_be_known = entry.settings.get("fail") == "new" and not defects(entry)
    return not may_be_known and judge(entry).outcome == "failed"


def needs_long_lateness(entry: Entry, finding: Finding) -> bool:
    """Whether it came in no trial, but only with an actor later than `max_pause` allows."""
    is_beyond = (finding.shortest_ms or 0) > 1000 * (entry.settings.get("max_pause") or 0)
    return finding.kind == "timing" and not finding.count and is_beyond


def is_tolerated(timing: object, shortest_ms: float | None) -> bool:
    """Whether a timing finding that needs this much lateness only warns, under this setting."""
    return timing != "fail" and (shortest_ms is None or shortest_ms >= failing_lateness(timing))


def defects(entry: Entry) -> list[str]:
    """What makes the tally untrustworthy. Any of it fails the test, whatever its xfail."""
    found = [] if entry.error is None else [entry.error.strip() or "the test couldn't be probed"]
    found += [f"no trial reached the pinned pause {pause}" for pause in entry.unreached]
    if entry.missing:
        found.append(f"{words.count(entry.missing, 'trial')} missing, lost with a worker or shard")
    elif entry.lost:
        found.append("trials are missing: a worker or shard never reported")
    return found


def allowance(entry: Entry) -> str | None:
    """How the natural rate stands against `max_rate`, for a test that has one."""
    max_rate = entry.settings.get("max_rate")
    if max_rate is None:
        return None
    limit = f"max_rate {words.percent(max_rate)}"
    if not entry.natural.trials:
        return f"no natural trial ran to hold against {limit}"
    if _always_fails(entry):
        return f"{limit} excuses no test that never passes"
    verb = "lies" if _failing(entry) else "doesn't lie"
    return (
        f"the natural rate's interval, {words.interval_text(entry.natural)}, {verb} above {limit}"
    )


def _fails_outside_trials(entry: Entry) -> bool:
    return any(one.uncounted and not only_warns(entry, one) for one in entry.findings)


def _always_fails(entry: Entry) -> bool:
    return entry.failures == entry.trials > 0


def _failing(entry: Entry) -> bool:
    max_rate = entry.settings.get("max_rate")
    if max_rate is None:
        return entry.failures > 0 or _fails_outside_trials(entry)
    bounds = interval(entry.natural.failures, entry.natural.trials)
    return _always_fails(entry) or (bounds is not None and bounds[0] > max_rate)


def _still_fails(recheck: Recheck) -> str:
    return f"an earlier finding {words.recheck_text(recheck).splitlines()[0]}"


def _decide(entry: Entry) -> tuple[Outcome, str]:
    if found := defects(entry):
        return "failed", found[0].splitlines()[0]
    tally = words.tally(entry)
    if entry.trials and (against_max_rate := allowance(entry)):
        tally += f"; {against_max_rate}"
    xfail_reason = f": {entry.xfail.reason}" if entry.xfail and entry.xfail.reason else ""
    # max_rate is for living with a flake, so it excuses a replay as it does a provoked trial.
    is_tolerant = entry.settings.get("max_rate") is not None
    replays = [one for one in entry.rechecks if one.fails and not is_tolerant]
    known = [one for one in entry.findings if is_let_through(entry, one)]
    surprises = [
        one
        for one in replays
        if not (entry.xfail and one.expected)
        if one.shows_as or not any(is_same(one, finding) for finding in known)
    ]
    excuse = xfail_reason if entry.xfail or not known else ": known to --race-history"

    if _failing(entry):
        counted = [finding for finding in entry.findings if not only_warns(entry, finding)]
        if entry.xfail or known:
            counted = [one for one in counted if one not in known]
            counted = [one for one in counted if not (entry.xfail and one.expected)]
            if not counted and not surprises:
                return "xfailed", tally + excuse
            tally += ", not all as xfail expects" if entry.xfail else ", not all in a known way"
        commonest = max(counted, key=lambda one: (one.is_target, one.count), default=None)
        return "failed", f"{tally}: {commonest.summary}" if commonest else tally
    if surprises:
        return "failed", _still_fails(surprises[0])
    if replays:
        return "xfailed", _still_fails(replays[0]) + excuse
    if entry.skipped is not None:
        return "skipped", entry.skipped or "a trial called pytest.skip"
    if entry.gave_up is not None:
        return "xfailed", entry.gave_up or "a trial called pytest.xfail"
    if entry.stopped_by == "interrupt":
        return "interrupted", f"interrupted; {tally}"
    if not entry.trials:
        return "skipped", "time ran out before any trial" if entry.stopped_by == "time" else tally
    if entry.xfail and entry.xfail.strict:
        return "failed", f"[XPASS(strict)] {tally}{xfail_reason}"
    return "xpassed" if entry.xfail else "passed", tally + xfail_reason
