"""Notices a loop that goes round with nothing changed, as one that waits for a flag does."""

from __future__ import annotations

from types import FrameType

from pytest_raceprobe.agent.accesses import peek
from pytest_raceprobe.agent.accesses.functions import Function
from pytest_raceprobe.agent.accesses.strands import Activation

_FIRST_ROUNDS, _SAME_ROUNDS = 8, 32  # a loop that makes progress may look the same for a while
_MOST_CHANGING_ROUNDS = 200  # after which a loop is looked at no more
_BY_VALUE = (int, float, str)


def is_spinning(call: Activation, frame: FrameType, head: int, tail: int, answers: int) -> bool:
    """Count a round that has gone back from one line to another, and compare the variables.

    `answers` counts the thread's waits that got what they waited for. A worker that takes a job in
    each round, and then deletes it, would otherwise look the same each time.
    """
    call.rounds = call.rounds or {}
    rounds, variables, same = call.rounds.get(head, (0, None, 0))
    if rounds < 0:
        return False
    seen = None
    if rounds >= _FIRST_ROUNDS:
        places = call.function.variables.items()
        values = [peek.local(frame, name, *place)[0] for name, place in places]
        seen = [answers, *(hash(one) if type(one) in _BY_VALUE else id(one) for one in values)]
    same = same + 1 if seen is not None and seen == variables else 0
    is_working = rounds > _MOST_CHANGING_ROUNDS
    is_working |= rounds == _FIRST_ROUNDS and _stores(call.function, head, tail)
    call.rounds[head] = (-1 if is_working else rounds + (not same), seen, same)
    return same >= _SAME_ROUNDS


def _stores(function: Function, first: int, last: int) -> bool:
    """Whether these lines store into anything but the frame's own variables."""
    statements = (function.statements.get(line) for line in range(first, last + 1))
    return any(
        len(touch.path) > 1 or touch.path[0] not in function.variables
        for statement in statements
        for touch in (statement.stores if statement else ())
    )
