"""What runs in sequence, and the calls that it's in."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from pytest_raceprobe.agent.accesses.functions import Function
from pytest_raceprobe.agent.accesses.statements import Statement
from pytest_raceprobe.agent.session.actors import Actor
from pytest_raceprobe.system.unpatched import thread

Wait = Callable[[], object]  # blocks its caller for as long as a pause lasts
Hold = Callable[[], Wait]  # notes that the pause begins


class Strand:
    """A thread, one job of a pool's thread, or a task."""

    def __init__(self, actor: Actor, number: int) -> None:
        self.actor, self.number, self.tid = actor, number, thread.get_native_id()
        self.is_task = False
        self.is_new = False  # its thread has just been started
        # Each lock's identity, where it was taken, and the frame and lines of its `with`, if any.
        self.locks: list[tuple[Hashable, tuple[str, int], Activation | None, int, int]] = []
        self.last_time = 0.0
        self.is_ours = False  # the agent itself is at work in it
        self.stopped = 0.0  # when the trial clock was stopped for that work
        # For a task: the pauses of the statements that it's in, which delay what it awaits there.
        self.holds: list[tuple[Activation, Hold]] = []
        self.on_hold: Callable[[], object] | None = None

    def drop_holds(self, call: Activation) -> None:
        """Forget the pauses of a call's statement, which is done."""
        if self.holds:
            self.holds = [hold for hold in self.holds if hold[0] is not call]


class Activation:
    """One call of a traced function."""

    __slots__ = (
        *(
            "blocks",
            "caller",
            "frame_number",
            "function",
            "gates",
            "is_recorded",
            "is_waypoint",
            "is_operation",
            "offset",
        ),
        *("on_return", "position", "records", "rounds", "line", "statement", "visit"),
    )

    def __init__(self, function: Function, caller: Activation | None, records: bool) -> None:
        self.function, self.caller, self.records = function, caller, records
        self.frame_number = self.position = self.visit = self.offset = 0
        self.statement: Statement | None = None
        self.line = 0  # the latest that it has come to
        # By a loop's first line: its rounds, its variables, and for how many those were the same.
        self.rounds: dict[int, tuple[int, list[int] | None, int]] | None = None
        self.is_recorded = False  # its current statement is
        self.is_waypoint = self.is_operation = False
        self.blocks: list[Statement] = []  # the `with` statements that it's inside
        self.gates: list[int] = []  # that it passes by finishing its current statement
        self.on_return: Callable[[Any], None] | None = None

    def site_holder(self) -> Activation | None:
        """Find the innermost recorded call. A waypoint will do only if there is no other."""
        call: Activation | None = self
        waypoint = None
        while call is not None and (call.is_waypoint or not (call.records and call.visit)):
            if call.is_waypoint and call.visit:
                waypoint = waypoint or call
            call = call.caller
        return call or waypoint

    def via(self) -> tuple[str, int] | None:
        caller = None if self.function.is_by_user else self.caller
        while caller is not None and not (caller.function.is_by_user and caller.visit):
            caller = caller.caller
        return (caller.function.site(caller.position), caller.visit) if caller else None
