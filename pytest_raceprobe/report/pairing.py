"""Tells which findings of two runs are one failure, though edits have moved or reworded it."""

import itertools
import re
from collections.abc import Callable, Hashable, Sequence

from pytest_raceprobe.report.model import Entry, Finding, Recheck


def is_same(earlier: Finding | Recheck, now: Finding) -> bool:
    """Whether both are one error at one statement. Old reports have only a summary to go by."""
    if earlier.symptom and now.symptom:
        return earlier.symptom == now.symptom or is_same_hang(earlier, now)
    return earlier.summary == now.summary


def is_same_hang(one: Finding | Recheck, other: Finding) -> bool:
    """Whether both are hangs with an actor stuck at one statement, wherever the others stand."""
    if not (one.symptom and other.symptom and one.symptom.error == other.symptom.error == "hang"):
        return False
    stuck, stuck_too = (set(each.statement.splitlines()) for each in (one.symptom, other.symptom))
    return not stuck.isdisjoint(stuck_too)


def is_alike(earlier: Finding | Recheck, now: Finding) -> bool:
    """Whether both are one error, which an edit may have moved to another statement."""
    if earlier.symptom and now.symptom:
        return earlier.symptom.error == now.symptom.error
    return _blur(earlier.summary) == _blur(now.summary)


def recheck_of(finding: Finding, entry: Entry) -> Recheck | None:
    """Return what a later run of its test made of a finding's replay."""
    token = finding.replay and finding.replay.token
    return next((one for one in entry.rechecks if one.token == token), None)


def find_again(finding: Finding, entry: Entry, beside: Sequence[Finding] = ()) -> Finding | None:
    """Find the same failure in another run of its test. It may look like those `beside` it."""
    pairs = pair_up([finding, *(other for other in beside if other != finding)], entry)
    return next((entry.findings[index] for index, place in pairs.items() if place == 0), None)


def pair_up(earlier: Sequence[Finding], entry: Entry) -> dict[int, int]:
    """Say which of the earlier findings each of the entry's is. Both are given by their places.

    The surest likeness comes first. In old reports an id holds a line's number, which an edit may
    have given to another statement, so it counts only together with the symptom.
    """
    pairs: dict[int, int] = {}

    def pair_by(key: Callable[[Finding], Hashable], places: Sequence[int]) -> None:
        for index, finding in enumerate(entry.findings):
            alike = (place for place in places if key(earlier[place]) == key(finding))
            twin = next((place for place in alike if place not in pairs.values()), None)
            if twin is not None and key(finding) and index not in pairs:
                pairs[index] = twin

    everywhere = range(len(earlier))
    pair_by(lambda finding: (finding.id, finding.symptom), everywhere)
    pair_by(_cause, everywhere)
    pair_by(lambda finding: finding.symptom, everywhere)
    for place, index in itertools.product(everywhere, range(len(entry.findings))):
        then, now = earlier[place], entry.findings[index]
        is_one = is_same_hang(then, now) or (
            then.id == now.id and (now.kind == "hang" or not (then.symptom and now.symptom))
        )
        if is_one and index not in pairs and place not in pairs.values():
            pairs[index] = place
    # What merely looks like a finding whose replay now passes is another bug.
    unfixed = [place for place in everywhere if not _replay_passes(earlier[place], entry)]
    pair_by(lambda one: (one.kind, _blur(one.summary), _blur(one.message)), unfixed)
    pair_by(lambda one: (one.kind, _blur(one.summary)), unfixed)
    return pairs


def _replay_passes(finding: Finding, entry: Entry) -> bool:
    recheck = recheck_of(finding, entry)
    return bool(finding.confirmed and recheck and recheck.reached and not recheck.fails)


def _cause(finding: Finding) -> Hashable:
    steps = {f"{step.function}::{step.text}" for step in finding.order}
    places = steps or {pause.at for pause in finding.pauses}
    return (finding.kind, frozenset(places)) if places else None


def _blur(text: str) -> str:
    """Remove the numbers of lines and ranks."""
    return re.sub(r"\d+", "", text)
