"""Gives every test that failed an answer, also one that got no turn, and sums them up."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pytest_raceprobe.plugin.on_failure.failed_run import FailedTest, in_turn
from pytest_raceprobe.report import words
from pytest_raceprobe.report.model import Entry, Finding, Target
from pytest_raceprobe.report.verdict import judge

_MOST_NAMED = 3
_LONGEST_TARGET = 200
_MORE_TIME = "give --race-on-failure more time"
_YET_IT_PASSED = (
    "it failed in every run here, yet a rerun passed it. So it needs something that the plain run "
    "had by then, such as what its first attempt or another test left"
)


def completed(
    tests: Sequence[FailedTest], answered: Mapping[FailedTest, Entry], trouble: str
) -> dict[FailedTest, Entry]:
    """`trouble` is what ended the probing early, if anything did."""
    firsts = {test.group: test for test in in_turn(tests)[0]}
    sizes, entries = Counter(test.group for test in tests), {}
    for test in tests:
        first = firsts[test.group]
        entry = answered.get(test) or Entry(test.nodeid, stopped_by="time")
        entry = replace(entry, target=_target(test, entry), requested=None, planned=None)
        if not entry.trials and entry.skipped is None and entry.error is None:
            like = answered.get(first) if first is not test else None
            entry = _without_trials(entry, like, trouble)
        if test.passed_on_rerun:
            entry = replace(entry, findings=tuple(map(_as_a_flake, entry.findings)))
        if test is first and (twins := sizes[test.group] - 1):
            note = f"{words.count(twins, 'other test')} failed in the same way"
            entry = replace(entry, notes=(*entry.notes, note))
        entry = replace(entry, plain_run="passed on a rerun" if test.passed_on_rerun else "failed")
        entries[test] = judge(entry)
    return entries


def _target(test: FailedTest, entry: Entry) -> Target:
    """A failure that names no exception can't be told from another, so any counts."""
    first_line = words.shorten(words.one_line(test.message.partition("\n")[0]), _LONGEST_TARGET)
    text = test.target.text if test.target else first_line
    target = entry.target or Target(text, reproduced=entry.failures > 0)
    if target.reproduced:
        return target
    match = [f"--race-match={test.target.name}"] if test.target and test.target.name else []
    command = shlex.join(["pytest", entry.nodeid, "--race-duration=10m", "-x", *match])
    steps = [_MORE_TIME] * (entry.stopped_by == "time") + [f"search for longer: {command}"]
    return replace(target, next_steps=tuple(steps))


def _without_trials(entry: Entry, like: Entry | None, trouble: str) -> Entry:
    assert entry.target is not None
    tried = f"nothing: {trouble.partition(chr(10))[0] or 'the time ran out before its first trial'}"
    steps = () if trouble else entry.target.next_steps
    if like is not None and (finding := _sought(like)) is not None:
        answer = "fails every time" if finding.fails_always else "was reproduced"
        tried = f"nothing of its own: it failed in the same way as {like.nodeid}, which {answer}"
        steps = ()
    return replace(entry, target=replace(entry.target, tried=(tried,), next_steps=steps))


def _as_a_flake(finding: Finding) -> Finding:
    if not finding.fails_always:
        return finding
    return replace(finding, fails_always=False, explanation=_YET_IT_PASSED)


def _sought(entry: Entry) -> Finding | None:
    return max(entry.findings, key=lambda finding: finding.is_target, default=None)


def worth_a_block(entries: Mapping[FailedTest, Entry]) -> list[Entry]:
    """Choose one test of each group that had a turn, and any other with a cause of its own."""
    firsts = set(in_turn(list(entries))[0])
    return [
        entry
        for test, entry in entries.items()
        if (test in firsts and (entry.trials or entry.error or entry.skipped is not None))
        or any(finding.confirmed for finding in entry.findings)
    ]


def folded_lines(entries: Sequence[Entry]) -> list[str]:
    if not entries:
        return []
    names = ", ".join(words.one_line(entry.nodeid) for entry in entries[:_MOST_NAMED])
    more = f" and {len(entries) - _MOST_NAMED} more" if len(entries) > _MOST_NAMED else ""
    return [f"not shown, since they failed as a test above did or got no turn: {names}{more} (-v)"]


def verdict(entries: Mapping[FailedTest, Entry]) -> str:
    """Such as `3 tests failed in the run above: 1 has a cause and a replay, 2 fail every time`."""
    states = list(map(_state, entries.values()))
    counts = ", ".join(f"{states.count(state)} {state}" for state in dict.fromkeys(states))
    failed = words.count(len(entries), "test")
    return f"raceprobe: {failed} failed in the run above: {counts}. That run's result stands"


def _state(entry: Entry) -> str:
    finding = _sought(entry) if entry.target and entry.target.reproduced else None
    if finding is None:
        return "not reproduced" if entry.trials else "not probed"
    if finding.fails_always:
        return "failing every time"
    return "with a cause and a replay" if finding.confirmed else "reproduced with no replay"
