"""Numbers and model values in words, the same in every renderer."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from pytest_raceprobe.report.model import (
    BlamedPause,
    Condition,
    Counts,
    Entry,
    Finding,
    Margin,
    Outcome,
    OutlastedTimer,
    Pairs,
    Recheck,
    Replay,
    Report,
    Step,
    Target,
    Verdict,
)
from pytest_raceprobe.report.stats import interval, rate

OUTCOMES: tuple[Outcome, ...] = ("failed", "interrupted", "xfailed", "xpassed", "passed", "skipped")

_MOST_NAMED = 10
_TRIALS_PER_CONFLICT = 5  # by then the search has tried each of its ways to turn one round

# Of a message, so that the cause below it stays on the screen.
_FIRST_LINES, _LAST_LINES, _LONGEST_LINE = 4, 2, 400

# The conditions that a finding's cause tells in full, and whose steps are no race.
TOLD_BY_CAUSE = ("wall_clock", "short_read")
_CONDITIONS = {
    "hash_seed": "hash seed",
    "random_seed": "random seed",
    "port_taken": "port taken by another process",
    "killed": "killed",
    "wall_clock": "the clock turns",
    "earlier_trial": "state left by an earlier trial",
    "earlier_test": "it runs after",
    "short_read": "a read gives fewer bytes than it could",
}

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
# Controls other than tab and newline, lone surrogates, and the marks that reorder or break lines.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """A test's text without colour codes, and with its control characters spelled out."""
    text = _COLOUR_CODE.sub("", text).replace("\r\n", "\n")
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    return printable(text).strip("\n").replace("\n", " ")


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def gist(message: str) -> list[str]:
    """A message's informative lines. A long one tends to have them at its start and its end."""
    lines = [
        shorten(line.rstrip(), _LONGEST_LINE)
        for line in printable(message).strip().split("\n")
        if any(character.isalnum() for character in line)
    ]
    if not lines:  # it's all signs, such as "[]"
        return [shorten(one_line(message), _LONGEST_LINE)] if message.strip() else []
    left_out = len(lines) - _FIRST_LINES - _LAST_LINES
    if left_out < 2:
        return lines
    return [*lines[:_FIRST_LINES], f"... {left_out} more lines ...", *lines[-_LAST_LINES:]]


def count(number: int, noun: str, ending: str = "s") -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}{ending}"


def percent(fraction: float) -> str:
    """About two significant digits; only 0 shows as 0%, and only 1 as 100%."""
    value = fraction * 100
    if value <= 0 or value >= 100:
        return f"{value:.0f}%"
    if value > 99.9:
        return ">99.9%"
    if value >= 1:
        return f"{value:.1f}".removesuffix(".0") + "%"
    return f"{float(f'{value:.2g}'):.10f}".rstrip("0").rstrip(".") + "%"


def milliseconds(ms: float) -> str:
    if ms >= 60_000:
        return f"{ms / 60_000:.1f}".removesuffix(".0") + " min"
    if ms >= 999.5:
        return f"{ms / 1000:.3g} s"
    return f"{ms:.3g} ms"


def ratio(counts: Counts | Replay | Recheck) -> str:
    return f"{counts.failures}/{counts.trials}"


def interval_text(counts: Counts) -> str:
    bounds = interval(counts.failures, counts.trials)
    return f"{percent(bounds[0])} to {percent(bounds[1])}" if bounds else ""


def rate_text(counts: Counts) -> str:
    return f"{ratio(counts)} ({percent(rate(counts))})"


def how_children_started(entry: Entry) -> str:
    """Say it if warm="all" was asked for, since that bears on the natural rate."""
    if entry.warm_natural:
        return "children started warm"
    return f'run cold, despite warm="all": {entry.why_cold}' if entry.why_cold else ""


def option_time(seconds: float) -> str:
    """As an option takes it, rounded up."""
    if seconds < 10:
        return f"{math.ceil(10 * seconds) / 10:g}s"
    return f"{math.ceil(seconds)}s" if seconds < 120 else f"{math.ceil(seconds / 60)}m"


def tally(entry: Entry) -> str:
    """Sum a test up for its first line: its target, if it has one, and then its counts."""
    if entry.target is None:
        return _trial_counts(entry)
    if entry.trials and not (entry.target.reproduced or entry.failures or entry.findings):
        unprovoked = ", none of them provoked" if entry.not_probed else ""
        tried = f"{count(entry.trials, 'trial')}{unprovoked}"
        return f"{target_state(entry.target)} in {tried}, which doesn't clear the test"
    others = " in other ways" if entry.failures and not entry.target.reproduced else ""
    return f"{target_state(entry.target)}; {_trial_counts(entry)}{others}"


def target_state(target: Target) -> str:
    return "target reproduced" if target.reproduced else "target not reproduced"


def targets(entries: Iterable[Entry]) -> str:
    """Such as `1 of 3 targets reproduced`. Empty if no test has one."""
    aims = [entry.target.reproduced for entry in entries if entry.target]
    return f"{sum(aims)} of {count(len(aims), 'target')} reproduced" if aims else ""


def _trial_counts(entry: Entry) -> str:
    if not entry.trials:
        return "no trials ran"
    if not entry.failures:
        clean = f"no failures in {count(entry.trials, 'trial')}"
        if any(recheck.fails for recheck in entry.rechecks):
            return f"{clean}, but an earlier finding still fails"
        if any(one.uncounted and (one.is_target or one.kind != "timing") for one in entry.findings):
            return f"{clean}, but one in a further run"
        if entry.not_probed:
            return f"not probed: {clean}, but none of them was provoked"
        return clean + (", but only partly probed" if entry.unprobed else "")
    return f"{entry.failures} of {count(entry.trials, 'trial')} failed"


def outcomes(entries: Iterable[Entry]) -> str:
    """Such as `3 tests: 1 failed, 2 passed`."""
    tests = Counter(entry.outcome for entry in entries)
    parts = ", ".join(f"{tests[outcome]} {outcome}" for outcome in OUTCOMES if tests[outcome])
    return f"{count(tests.total(), 'test')}: {parts}" if tests else "no tests were probed"


def unfinished(report: Report) -> str:
    if not (absent := report.not_started):
        return "pytest died or was stopped before the end of this run, so it may lack later tests"
    more = f" and {len(absent) - _MOST_NAMED} more" if len(absent) > _MOST_NAMED else ""
    names = ", ".join(map(one_line, absent[:_MOST_NAMED])) + more
    return f"this run was stopped, and {count(len(absent), 'test')} never started: {names}"


def cause(pause: BlamedPause) -> str:
    """Such as `rank0 paused 40 ms before test_ckpt.py:5  torch.save(...)`."""
    held = {"cuda": "'s CUDA stream stalled", "collective": "'s collective delayed"}
    who = pause.actor + held.get(pause.on, " paused")
    length = ("up to " if pause.until else "") + milliseconds(pause.ms)
    parts = pause.at.split("::", 2)
    place = f"{pause.file}:{pause.line}" if pause.file and pause.line else pause.file
    source = pause.text
    if len(parts) < 3:
        where = f"at {pause.at!r}" + (f" in {place}" if place else "")
    elif parts[2] == "<return>":
        where = f"on return from {parts[1]} in {place or parts[0]}"
    else:
        where, source = f"before {place or f'{parts[0]}.{parts[1]}'}", source or parts[2]
    if pause.visit is not None:
        where += f" (visit {pause.visit})"
    until = f"  until {pause.until} is passed" if pause.until else ""
    return f"{who} {length} {where}" + (f"  {source}" if source else "") + until


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def margin_text(margin: Margin) -> str:
    place = f"{margin.file}:{margin.line}  " if margin.file else ""
    return f"it fails if {margin.actor} is {milliseconds(margin.ms)} late at {place}{margin.text}"


def order_lines(order: Sequence[Step], timer: OutlastedTimer | None = None) -> list[str]:
    """Number the steps, first to last. Below a step in a library is the user's line behind it."""
    steps: list[tuple[str, Step | OutlastedTimer]] = [(timer.kind, timer)] if timer else []
    rows = []
    for label, step in steps + [(str(number), step) for number, step in enumerate(order, 1)]:
        place = f"{step.file}:{step.line}" if step.file else ""
        rows.append([label, step.actor, place, step.text.strip()])
        if via := step.via:
            rows.append(["", "  via", f"{via.file}:{via.line}", via.text.strip()])
    return aligned([[one_line(cell) for cell in row] for row in rows])


def condition_text(condition: Condition) -> str:
    """Such as `hash seed: rank0 = 1, rank1 = 2`."""
    name, value = _CONDITIONS[condition.kind], condition.value
    if isinstance(value, dict):
        value = ", ".join(f"{actor} = {number}" for actor, number in value.items())
    elif isinstance(value, tuple):
        value = ", ".join(value)
    return name if value is None else f"{name}: {value}"


def reach_text(entry: Entry) -> str:
    """Say what it would take to try all of a passing test's conflicts."""
    pairs = entry.pairs
    reached = pairs.both_ways + pairs.ordered
    if entry.findings or entry.outcome != "passed" or reached >= pairs.seen:
        return ""
    shared = count(pairs.seen, "shared access", "es")
    text = f"{count(entry.trials, 'trial')} got round to {reached} of {shared}"
    # Some conflicts can neither be turned round nor proved ordered, however long it's tried.
    if entry.provoked.trials >= _TRIALS_PER_CONFLICT * pairs.seen:
        return ""
    per_conflict = entry.trials / reached if reached else max(entry.trials, _TRIALS_PER_CONFLICT)
    seconds = (
        entry.seconds / max(1, entry.trials) * min(per_conflict, _TRIALS_PER_CONFLICT) * pairs.seen
    )
    about = (
        count(round(seconds / 60), "minute")
        if seconds > 90
        else count(max(1, round(seconds)), "second")
    )
    return f"{text}; all would take about {about}"


def pairs_text(pairs: Pairs) -> str:
    text = f"tried both orders of {pairs.both_ways} of {count(pairs.seen, 'shared access', 'es')}"
    return text + (f", and {pairs.ordered} can come in one order only" if pairs.ordered else "")


def replay_counts(finding: Finding, replay: Replay) -> str:
    if finding.timer:
        how, otherwise = "when it's that late", "left alone"
    elif finding.order and all(one.kind not in TOLD_BY_CAUSE for one in finding.conditions):
        how, otherwise = "in this order", "left alone"
    elif finding.conditions:
        how, otherwise = "under these conditions", "left alone"
    else:
        pauses = {0: "this schedule", 1: "that pause"}.get(len(finding.pauses), "those pauses")
        how, otherwise = f"with {pauses}", "without"
    control = f", {ratio(replay.control)} {otherwise}" if replay.control.trials else ""
    return f"fails {ratio(replay)} {how}{control}"


def finding_count(finding: Finding) -> str:
    natural = f" ({finding.natural} natural)" if finding.natural else ""
    marks = f", {finding.history}" if finding.history else ""
    marks += ", the target" if finding.is_target else ""
    if finding.uncounted:
        purpose = "outside the trials" if finding.is_target else "made to explain another failure"
        return f"{count(finding.uncounted, 'run')} {purpose}{marks}"
    return count(finding.count, "trial") + natural + marks


def verdict_text(verdict: Verdict) -> str:
    return verdict.replace("_", " ")


def recheck_text(recheck: Recheck) -> str:
    """Give the verdict, and on a second line its grounds."""
    if recheck.failures:
        return f"still fails ({ratio(recheck)}): {recheck.summary}\n{recheck.reason}".rstrip()
    return f"{verdict_text(recheck.verdict)}: {recheck.summary}\n{recheck_grounds(recheck)}"


def recheck_grounds(recheck: Recheck) -> str:
    grounds = [_replay_result(recheck), recheck.reason, margin_change(recheck)]
    return "; ".join(filter(None, grounds)) or "it wasn't replayed"


def _replay_result(recheck: Recheck) -> str:
    if recheck.failures:
        return f"its replay fails {ratio(recheck)}"
    if not recheck.reached:
        return "no trial reached its pause"
    if recheck.trials and recheck.verdict == "fixed":
        return f"its replay no longer fails ({ratio(recheck)})"
    return "its replay passes, which alone proves nothing" if recheck.trials else ""


def margin_change(recheck: Recheck) -> str:
    before, now = recheck.margin_before_ms, recheck.margin_ms
    if now is None:
        return ""
    was = f"was {milliseconds(before)}, and " if before else ""
    return f"the least lateness that fails {was}is now {milliseconds(now)}"
