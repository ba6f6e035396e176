"""What to say of a cause that is no order, and how it's usually cured."""

import errno
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

from pytest_raceprobe.diagnose.evidence import Frames, Incident
from pytest_raceprobe.diagnose.stacks import Locator, test_frames
from pytest_raceprobe.model.schedule import ConditionValue
from pytest_raceprobe.model.trace import Fault, Trace
from pytest_raceprobe.model.wall_clock import UNITS
from pytest_raceprobe.report.model import Condition, ConditionKind, Finding, Step
from pytest_raceprobe.system import source


class _Words(NamedTuple):
    """Of one kind of condition. A fault's sentence names its `actor` and `resource`."""

    sentence: str
    cure: str


_WORDS = {
    "hash_seed": _Words(
        "the order of a set, which differs with each interpreter's hash seed, decides it",
        "walk sorted(...) where the order of a set matters. A fixed seed only hides it",
    ),
    "random_seed": _Words(
        "what it draws from a global generator (random, NumPy or torch) decides it",
        "seed the generator in the test, or make the test hold for every draw",
    ),
    "port_taken": _Words(
        "{actor} picks a free port and lets it go, so another process can take it before it's "
        "bound again",
        "keep the socket open and pass it on, have the server bind port 0 itself, or retry with "
        "another port",
    ),
    "wall_clock": _Words(
        "a new {resource} begins between two readings of the clock",
        "read the clock once, or freeze it in the test",
    ),
    "short_read": _Words(
        "a read in {actor} gives {resource}, as a socket or pipe may, and that is taken for all",
        "read in a loop until the whole message is there, or through a buffered file such as "
        "socket.makefile()",
    ),
    "killed": _Words(
        "{actor} is killed while it holds {resource}, and leaves it behind as it was",
        "use a lock that dies with its holder, such as fcntl.flock, and write a file under "
        "another name and rename it",
    ),
}
_IN_USE = os.strerror(errno.EADDRINUSE).lower()


def cures(conditions: Mapping[str, ConditionValue]) -> list[str]:
    return [_WORDS[kind].cure for kind in conditions]


def with_seeds(finding: Finding, conditions: Mapping[str, ConditionValue]) -> Finding:
    """Adds them to the order that the finding may have already."""
    sentences = [finding.cause, *(_WORDS[kind].sentence for kind in conditions)]
    added = [
        Condition(cast(ConditionKind, kind), cast(Any, one)) for kind, one in conditions.items()
    ]
    return replace(
        finding,
        cause=", and ".join(filter(None, sentences)),
        conditions=(*finding.conditions, *added),
    )


def with_fault(
    finding: Finding, trace: Trace, failure: Incident | None, locator: Locator
) -> Finding:
    """The line at which the fault struck, and the one that then failed."""
    faults = [fault for fault in trace.faults if fault.kind in _WORDS]
    if not faults:
        return finding
    if faults[0].kind == "wall_clock":
        return _with_turn(finding, trace, locator)
    if faults[0].kind == "short_read":
        return _with_short_read(finding, faults, failure, locator)
    refusals = {one.resource: one for one in reversed(trace.faults) if one.kind == "refused"}
    fault = next((one for one in faults if one.resource in refusals), faults[0])
    sides = (fault, refusals.get(fault.resource, failure))
    steps = [_step(one.actor, one.frames, locator) for one in sides if one is not None]
    value = fault.actor if fault.kind == "killed" else int(fault.resource.split()[-1])
    return replace(
        finding,
        cause=_WORDS[fault.kind].sentence.format(actor=fault.actor, resource=fault.resource),
        order=tuple(filter(None, steps)),
        resource=fault.resource if fault.kind == "killed" else None,
        conditions=(Condition(cast(ConditionKind, fault.kind), value),),
    )


def _with_turn(finding: Finding, trace: Trace, locator: Locator) -> Finding:
    """Name the last reading before the turn, and the first after it."""
    readings = [one for one in trace.faults if one.kind in ("before the turn", "wall_clock")]
    unit = UNITS[int(readings[-1].resource)]
    steps = [_step(one.actor, one.frames, locator) for one in readings]
    return replace(
        finding,
        cause=_WORDS["wall_clock"].sentence.format(resource=unit),
        order=tuple(filter(None, steps)),
        resource=None,
        conditions=(Condition("wall_clock", unit),),
    )


def _with_short_read(
    finding: Finding, cuts: Sequence[Fault], failure: Incident | None, locator: Locator
) -> Finding:
    """Name the read, and the line that then failed. The standard library's own reads loop."""

    def suspicion(cut: Fault) -> tuple[bool, bool, float]:
        is_bare = not any(source.is_standard(file) for file, _, _ in test_frames(cut.frames)[-1:])
        return is_bare, failure is not None and cut.actor == failure.actor, cut.time

    cut = max(cuts, key=suspicion)
    steps = [_step(one.actor, one.frames, locator) for one in (cut, failure) if one is not None]
    return replace(
        finding,
        cause=_WORDS["short_read"].sentence.format(actor=cut.actor, resource=cut.resource),
        order=tuple(dict.fromkeys(filter(None, steps))),
        resource=None,
        conditions=(Condition("short_read", cut.resource),),
    )


def _step(actor: str, frames: Frames, locator: Locator) -> Step | None:
    if (frame := locator.blame(frames)) is None:
        return None
    file, line, function = frame
    return Step(actor, locator.short(file), line, function, source.line_text(file, line))


def with_port_advice(finding: Finding, *, is_natural: bool, has_tried: bool) -> Finding:
    """For "Address already in use" with no other cause. torch gives only the words, not errno."""
    if finding.cause or not is_natural or _IN_USE not in finding.message.lower():
        return finding
    advice = [_WORDS["port_taken"].cure]
    advice += [] if has_tried else ["--race-faults=ports shows where it's let go"]
    return replace(
        finding,
        cause="the port was taken before it was bound: one that is picked and let go, or fixed, "
        "is free for any process to take",
        conditions=(Condition("port_taken"),),
        explanation=". ".join(advice),
    )
