"""Tells a failure that is only one of the test's own timers, which our pauses used up.

The failure itself must be the timer: a timeout's exception, a check that a timed wait has worked,
or a comparison of a measured duration. A wrong value or a crash after an expired timer is a bug.
"""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from pytest_raceprobe.agent.accesses import statements
from pytest_raceprobe.diagnose.evidence import Incident
from pytest_raceprobe.diagnose.stacks import Locator
from pytest_raceprobe.model.tasks import thread_of
from pytest_raceprobe.model.trace import Event, Trace
from pytest_raceprobe.system import source

_TIMEOUT_TYPES = ("Empty", "Full", "BrokenBarrierError")  # besides those with Timeout in their name
_CHECK_TYPES = ("AssertionError", "Failed")
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_ORDERING_CALLS = ("assertLess", "assertGreater", "assertAlmost", "approx", "isclose")
_TRUTH_CALLS = ("assertTrue", "assertFalse", "assertIsNone", "assertIsNotNone", "any", "all")
_SCOPE_FLAGS = ("cancelled_caught", "cancel_called", "expired")
# Recording an event takes about this long, and that is our time too.
_EVENT_SECONDS = 4e-5
# The pauses must have taken this share of the timer, and have gone on into its last part.
_LEAST_SHARE, _LAST_PART = 0.1, 0.25


class _Timer(NamedTuple):
    """A stretch of time that the failing check was about."""

    began: float
    ended: float
    is_wait: bool  # and not a measured duration
    is_block: bool = False  # the actor went on working meanwhile


def outlasted_timer(
    incident: Incident, trace: Trace, locator: Locator, runtime: float
) -> str | None:
    """In words, or None if `incident` is a real failure. `runtime` is a natural trial's."""
    frame = locator.blame(incident.frames)
    if frame is None or incident.origin not in ("test", "thread", "process"):
        return None
    file, line, _ = frame
    timer = _find_timer(incident, trace, file, line)
    if timer is None or not _is_our_doing(timer, trace, incident.actor, runtime):
        return None
    where = f"{locator.short(file)}:{line}  {source.line_text(file, line)}"
    return f"the wait of {incident.actor} at {where}" if timer.is_wait else f"the limit at {where}"


def _is_our_doing(timer: _Timer, trace: Trace, actor: str, runtime: float) -> bool:
    span = timer.ended - timer.began
    events = [event for event in trace.events if timer.began <= event.time <= timer.ended]
    ours = trace.paused_seconds(timer.began, timer.ended) + len(events) * _EVENT_SECONDS
    if ours < _LEAST_SHARE * span:
        return False
    if not timer.is_wait:
        return True
    # After a lost wake-up the others have long been idle when the time runs out.
    last_part = timer.ended - _LAST_PART * span
    is_at_work = any(
        thread_of(one.actor) != actor
        or ((one.actor != actor or timer.is_block) and one.time < timer.ended)
        for one in trace.events
        if one.site and one.time > last_part
    )
    is_held = trace.paused_seconds(last_part, timer.ended) > 0
    return is_held or (is_at_work and span - ours <= 1.5 * runtime)


def _find_timer(incident: Incident, trace: Trace, file: str, line: int) -> _Timer | None:
    check, function = _failing_check(file, line)
    events = [
        event
        for event in trace.events
        if thread_of(event.actor) == incident.actor and event.time <= incident.time
        if trace.point(event.site).file == file
    ]

    def latest(nodes: list[ast.AST]) -> Iterator[Event]:
        """The events of the last time that each of these ran."""
        for node in nodes:
            lines = range(getattr(node, "lineno", 0), (getattr(node, "end_lineno", 0) or 0) + 1)
            found = [event for event in events if trace.point(event.site).line in lines]
            starts = [
                one.time for one in found if one.phase == "start" and one.site == found[0].site
            ]
            yield from (event for event in found if event.time >= max(starts, default=0.0))

    if not check or function is None:
        return None
    own = list(latest(check))
    is_timeout = "Timeout" in incident.name or incident.name in _TIMEOUT_TYPES
    if not is_timeout and incident.name not in _CHECK_TYPES:
        return None
    sources = list(latest(_sources(check, function)))
    for event in reversed([*sources, *own] if all(map(_asks_for_truth, check)) else own):
        for access in event.accesses:
            if access.mode == "expire" and isinstance(access.resource, float):
                return _Timer(access.resource, event.time, is_wait=True)
    if is_timeout and (timer := _timeout_of_task(own, trace, incident)) is not None:
        return timer
    nodes = [node for part in check for node in ast.walk(part)]
    asks_scope = any(getattr(node, "attr", None) in _SCOPE_FLAGS for node in nodes)
    if asks_scope and sources and (timer := _timeout_of_scope(sources, trace)) is not None:
        return timer
    clocks = [one.time for one in (*sources, *own) for use in one.accesses if use.mode == "clock"]
    if clocks and any(map(_is_ordering, nodes)):
        # A loop with a deadline is a wait like any other.
        is_loop = any(event.visit > 1 for event in own)
        return _Timer(min(clocks), incident.time if is_loop else max(clocks), is_loop)
    has_timeout = any(isinstance(node, ast.keyword) and node.arg == "timeout" for node in nodes)
    if own and (is_timeout or (has_timeout and all(map(_asks_for_truth, check)))):
        after = [one for one in trace.events if one.strand == own[0].strand and one.via is None]
        ended = next((one.time for one in after if one.time > own[-1].time), incident.time)
        return _Timer(own[0].time, ended, is_wait=True)
    return None


def _timeout_of_task(own: list[Event], trace: Trace, incident: Incident) -> _Timer | None:
    """`async with timeout(...)` raises at its head, and expires at an `await` in its block."""
    strands = {event.strand for event in own if event.actor != incident.actor}
    for event in reversed(trace.events):
        for access in event.accesses if event.strand in strands else ():
            is_expiry = access.mode == "expire" and event.time <= own[-1].time
            if is_expiry and isinstance(access.resource, float):
                return _Timer(access.resource, event.time, is_wait=True)
    return None


def _timeout_of_scope(sources: list[Event], trace: Trace) -> _Timer | None:
    """`with move_on_after(...) as scope` raises nothing, and is asked afterwards."""
    leaving = sources[0]
    before = [
        event
        for event in trace.events
        if event.strand == leaving.strand and event.time < leaving.time
    ]
    expiry = None
    # Python comes to the head of a `with` twice: to enter the block, and to leave it.
    for event in reversed(before):
        if any(access.mode == "expire" for access in event.accesses):
            expiry = expiry or event
        elif event.site == leaving.site and event.phase == "start":
            return expiry and _Timer(event.time, expiry.time, is_wait=True, is_block=True)
    return None


def _failing_check(file: str, line: int) -> tuple[list[ast.AST], ast.AST | None]:
    """The expressions that decided on the failure at this line, and the function they are in."""
    node: ast.AST | None = statements.parse_file(file)
    function, guard = node, None
    while node is not None:
        parts = [part for part in ast.iter_child_nodes(node) if hasattr(part, "end_lineno")]
        inner = [
            part
            for part in parts
            if isinstance(part, ast.stmt | ast.ExceptHandler)
            if part.lineno <= line <= (part.end_lineno or 0)
        ]
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            function, guard = node, None
        if not inner:
            break
        guard = node.test if isinstance(node, ast.If | ast.While) else guard
        node = inner[0]
    if isinstance(node, ast.Assert):
        return [node.test], function
    call = getattr(node, "value", None)
    is_verdict = isinstance(node, ast.Raise) or _called(call) == "fail"
    if is_verdict:
        return [guard] if guard else [], function
    expressions = ast.iter_child_nodes(node) if node else ()
    parts = [getattr(part, "context_expr", part) for part in expressions]
    return [part for part in parts if isinstance(part, ast.expr)], function


def _sources(check: list[ast.AST], function: ast.AST) -> list[ast.AST]:
    """The expressions of the function whose values flow, through its variables, into the check."""
    bindings: dict[str, list[ast.AST]] = {}
    for node in ast.walk(function):
        targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
        value = getattr(node, "value", None)
        if isinstance(node, ast.withitem):
            targets, value = [node.optional_vars], node.context_expr
        for name in _names([target for target in targets if target]) if value else ():
            bindings.setdefault(name, []).append(value)  # type: ignore[arg-type]
    found: list[ast.AST] = []
    pending = _names(check)
    while pending:
        values = bindings.pop(pending.pop(), [])
        found += values
        pending += _names(values)
    return found


def _names(nodes: list[ast.AST]) -> list[str]:
    return [name.id for node in nodes for name in ast.walk(node) if isinstance(name, ast.Name)]


def _called(node: object) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return str(getattr(function, "attr", None) or getattr(function, "id", ""))


def _is_ordering(node: ast.AST) -> bool:
    if isinstance(node, ast.Compare):
        return any(isinstance(operator, _ORDERINGS) for operator in node.ops)
    return _called(node).startswith(_ORDERING_CALLS)


def _asks_for_truth(node: ast.AST) -> bool:
    """Whether it only asks if something is so, and compares no value with another."""
    for part in ast.walk(node):
        if isinstance(part, ast.Compare):
            others = [getattr(other, "value", part) for other in part.comparators]
            if not all(other is None or isinstance(other, bool) for other in others):
                return False
        elif _called(part).startswith("assert") and _called(part) not in _TRUTH_CALLS:
            return False
    return True
