"""A test's outcome, as a pure function of its tally and settings."""

from dataclasses import replace

from pytest_raceprobe.report import words
from pytest_raceprobe.report.model import Entry, Finding, Outcome
from pytest_raceprobe.report.stats import interval


def judge(entry: Entry) -> Entry:
    return replace(entry, outcome=_decide(entry)[0])


def reason(entry: Entry) -> str:
    """Why `judge` gives the outcome that it does, in one line."""
    return words.one_line(_decide(entry)[1])


def only_warns(entry: Entry, finding: Finding) -> bool:
    """Whether the finding is shown, but is no failure and enters no rate."""
    return finding.kind == "timing" and entry.settings.get("timing") != "fail"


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
    verb = "lies" if _failing(entry) else "doesn't lie"
    return (
        f"the natural rate's interval, {words.interval_text(entry.natural)}, {verb} above {limit}"
    )


def _failing(entry: Entry) -> bool:
    max_rate = entry.settings.get("max_rate")
    if max_rate is None:
        return entry.failures > 0
    bounds = interval(entry.natural.failures, entry.natural.trials)
    return bounds is not None and bounds[0] > max_rate


def _decide(entry: Entry) -> tuple[Outcome, str]:
    if found := defects(entry):
        return "failed", found[0].splitlines()[0]
    tally = words.tally(entry)
    if entry.trials and (against_max_rate := allowance(entry)):
        tally += f"; {against_max_rate}"
    xfail_reason = f": {entry.xfail.reason}" if entry.xfail and entry.xfail.reason else ""

    if _failing(entry):
        counted = [finding for finding in entry.findings if not only_warns(entry, finding)]
        if entry.xfail:
            counted = [finding for finding in counted if not finding.expected]
            if not counted:
                return "xfailed", tally + xfail_reason
            tally += ", not all as xfail expects"
        commonest = max(counted, key=lambda finding: finding.count, default=None)
        return "failed", f"{tally}: {commonest.summary}" if commonest else tally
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
