"""Applies one trial's schedule in one process: at each site, whether to record and to wait.

Take Pause(actor="main/save", at=STORE, until=READ), where STORE and READ are two lines:

1. main/save arrives at STORE. The rule is due, so the thread is held before the line runs.
2. main arrives at READ, which is the rule's gate. It hasn't passed the gate until that statement
   is done, so the gate is only noted in its call.
3. main arrives at its next line, and passes the gate. That lets main/save go.
4. main gives way there, so that STORE really is the next thing to happen.

If main blocks before READ, as in a join, nobody can go on. `waiting` then ends the hold as "idle".
"""

from __future__ import annotations

import ctypes
from _thread import get_ident
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from types import CodeType, FrameType
from typing import Any

from pytest_raceprobe.agent.accesses.functions import INSIDE, LABEL, RETURN, Function
from pytest_raceprobe.agent.accesses.recording import ODD_OBJECT, Recorder
from pytest_raceprobe.agent.accesses.strands import Activation, Strand
from pytest_raceprobe.agent.accesses.tasks import Tasks
from pytest_raceprobe.agent.pausing.holding import Holding
from pytest_raceprobe.agent.pausing.native import Sighting
from pytest_raceprobe.agent.pausing.waiting import Waiting
from pytest_raceprobe.agent.pausing.watchlist import Watched, Watchlist
from pytest_raceprobe.agent.session.actors import Actor, matches
from pytest_raceprobe.agent.session.participant import Participant
from pytest_raceprobe.agent.timing.clock import TrialClock
from pytest_raceprobe.agent.timing.spinning import is_spinning
from pytest_raceprobe.agent.timing.timers import Timers
from pytest_raceprobe.model import sites, tasks
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.records import LeftOut, Spun
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.system.unpatched import os

# Tracing slows code tenfold, and that alone can outlast a test's timeouts. So it's bounded.
_EVENTS_PER_FUNCTION = 1_000
_EVENTS_PER_ACTOR = 40_000
_HOT_VISITS = 64
_RUNTIME = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))


class Drop(Enum):
    """What a tracer may stop reporting, for one thread."""

    LINE = auto()
    CALL = auto()  # all the lines of this call
    THREAD = auto()


class Scheduler:
    """Is told by a tracer where each thread is, and holds it there if the schedule says so."""

    def __init__(
        self, probe: Participant, schedule: Schedule, own: Sequence[str], focus: Sequence[str]
    ) -> None:
        self._probe, self._schedule = probe, schedule
        self.watchlist = Watchlist(schedule, own, focus, probe.catalog)
        self._pauses = schedule.pauses
        self._labels: dict[str, Watched] = {}
        self._matches: dict[tuple[str, str], bool] = {}
        self._calls: dict[int, Activation] = {}  # by the id of the frame
        self.acts: dict[int | None, Callable[[], None]] = {}  # by rule: done in place of its pause
        self._begin()

    def _begin(self) -> None:
        self._probe.shared.set_runtime(os.getpid(), _RUNTIME)
        self.sighting = Sighting(self._probe, is_on=self._schedule.records == "all")
        self.recorder = Recorder(self._probe, self._innermost)
        self.tasks = Tasks(self._probe, self.recorder, lambda frame: self._calls.get(id(frame)))
        self.clock = TrialClock(self._probe, is_real=self._schedule.real_time)
        self.timers = Timers(self._probe, self.clock, self.recorder.strand, self._schedule.eased)
        self.waiting = Waiting(self._probe, self.clock, self._schedule)
        self._holding = Holding(
            self._probe, self._schedule, self.recorder, self.clock, self.waiting, self.acts
        )

    def after_fork(self) -> None:
        parent = self.recorder
        self._begin()
        self.recorder.after_fork(parent, self._probe.actors[get_ident()])
        self.begin_recording()

    def begin_recording(self) -> None:
        if (actor := self._probe.actors.get(get_ident())) is not None:
            self.recorder.strand(actor)  # the first, whose number stands for the process
        self.recorder.listen(self._schedule.records != "nothing")

    def cares_for(self, actor: Actor) -> bool:
        """Whether there's anything left to record of this thread, or to do to it."""
        return (self.watchlist.is_broad and actor.events < _EVENTS_PER_ACTOR) or any(
            self._may_hold(actor, rule) or (pause.is_order and self._may_open(actor, rule))
            for rule, pause in enumerate(self._pauses)
        )

    def _may_hold(self, actor: Actor, rule: int) -> bool:
        pause = self._pauses[rule]
        if tasks.is_task(pause.actor):
            return True  # each task counts its own visits, and more tasks may come
        visits = actor.visits.get(self.watchlist.pause_keys.get(rule, -1), 0)
        is_armed = not self._schedule.disarmed and self.waiting.seconds_left() > 0
        is_ahead = visits < (pause.visit or 1) or (pause.visit is None and is_armed)
        return is_ahead and self._is(actor, pause.actor)

    def _may_open(self, actor: Actor, rule: int) -> bool:
        pause = self._pauses[rule]
        if tasks.is_task(pause.by or ""):
            return True
        visits = actor.visits.get(self.watchlist.gate_keys.get(rule, -1), 0)
        is_ahead = visits < (pause.until_visit or 1)
        is_ahead |= pause.until_visit is None and not self.waiting.has_passed(rule)
        return is_ahead and self._is(actor, pause.by or "*")

    def _is_awaited(self, actor: Actor, watched: Watched, at: int) -> bool:
        """Whether a rule may yet fire as this thread comes to this position."""
        return any(self._may_hold(actor, rule) for rule in watched.pauses.get(at, ())) or any(
            self._may_open(actor, rule) for rule in watched.gates.get(at, ())
        )

    def may_drop_for_all(self, hot: Actor, watched: Watched, at: int) -> bool:
        """Whether no thread's rule needs this line, or another of the loop that `hot` is in."""
        return not any(
            self._is_awaited(actor, watched, position)
            for position in (*watched.pauses, *watched.gates)
            if position == at or hot.visits.get(watched.function.key + position, 0) >= _HOT_VISITS
            for actor in list(self._probe.actors.values())
        )

    def _is(self, actor: Actor, pattern: str) -> bool:
        pair = (pattern, actor.name)
        if pair not in self._matches:
            self._matches[pair] = matches(pattern.removesuffix("#1"), actor.name)
        return self._matches[pair]

    def _means(
        self, pattern: str, visit: int | None, thread: Actor, strand: Strand, key: int
    ) -> bool:
        """A rule for a thread also applies within its tasks, and counts the visits of them all."""
        actor = strand.actor if tasks.is_task(pattern) else thread
        return visit in (None, actor.visits.get(key)) and self._is(actor, pattern)

    def _innermost(self, frame: FrameType | None) -> Activation | None:
        while frame is not None:
            if (call := self._calls.get(id(frame))) is not None:
                return call
            frame = frame.f_back
        return None

    def enter(self, watched: Watched, frame: FrameType) -> Activation | None:
        """Begin to follow a frame, at its first event. Returns None if there's no need."""
        call = self._calls.get(id(frame))
        if call is not None and call.function is watched.function:
            return call  # a generator goes on
        stopped = self.clock.stop()
        try:
            return self._enter(watched, frame)
        finally:
            self.clock.go_on(stopped)

    def inspect(self, code: CodeType) -> Watched | None:
        """Decide what is wanted of a function. Reading its source may take many milliseconds."""
        stopped, had_left_out = self.clock.stop(), self.watchlist.has_left_out
        try:
            return self.watchlist.inspect(code)
        finally:
            if self.watchlist.has_left_out and not had_left_out:
                self._probe.log.write(LeftOut())
            self.clock.go_on(stopped)

    def _enter(self, watched: Watched, frame: FrameType) -> Activation | None:
        actor = self._probe.actors.get(get_ident())
        watchlist = self.watchlist
        is_unwanted = watched.is_hot or watchlist.is_called_by_left_out(watched, frame)
        if actor is None or is_unwanted or not watchlist.is_the_tests(frame, self._calls):
            self._cool(watched)
            return None
        call = Activation(watched.function, self._innermost(frame.f_back), watched.records)
        call.is_waypoint = watched.is_waypoint
        call.is_operation = watched.primitive is not None and not call.is_waypoint
        if call.is_waypoint and call.caller is not None and call.caller.is_operation:
            return None  # an event's wait is one operation, though it waits on a condition
        if watched.primitive is not None:
            self._cool(watched)
            # What one primitive does through another is no more than itself.
            if call.caller is None or call.caller.on_return is None:
                with suppress(*ODD_OBJECT):
                    self.recorder.enter(self.recorder.strand(actor), call, frame, watched.primitive)
        self._calls[id(frame)] = call
        return call

    @staticmethod
    def _cool(watched: Watched) -> None:
        """Count an event, and give up on a function that's run too often to trace."""
        watched.events += 1
        if watched.events > _EVENTS_PER_FUNCTION and not watched.is_named:
            watched.is_wanted = watched.function.is_own
            watched.is_hot = not watched.scatters or watched.events > _EVENTS_PER_ACTOR

    def at_label(self, label: str) -> None:
        if label not in self._labels:
            self._labels[label] = self.watchlist.add_rules(Function(None, "", label, is_own=True))
            self._labels[label].scatters = self._schedule.scatter is not None
        watched = self._labels[label]
        actor = self._probe.actors.get(get_ident()) or self._probe.native_actor(None)
        call = Activation(watched.function, None, self._schedule.records != "nothing")
        self.arrive(actor, watched, call, LABEL, None)

    def arrive(
        self, actor: Actor, watched: Watched, call: Activation, at: int, frame: FrameType | None
    ) -> Drop | None:
        """Note a thread at a position in a function. Returns what needs no more tracing."""
        if not self._probe.is_current():
            return Drop.THREAD
        actor.events += 1
        if at > 0:
            tail, call.line = call.line, at
            if at <= tail and frame is not None:
                answers = self.timers.answers.get(get_ident(), 0)
                if is_spinning(call, frame, at, tail, answers):
                    self._spin(watched)
        is_spent = watched.events > _EVENTS_PER_FUNCTION and self._is_spent(
            actor, watched, call, at
        )
        if not is_spent:
            strand = self.recorder.strand(actor)
            was_ours, strand.is_ours, strand.stopped = strand.is_ours, True, self.clock.stop()
            try:
                self._arrive(actor, strand, watched, call, at, frame)
            finally:
                strand.is_ours, stopped, strand.stopped = was_ours, strand.stopped, 0.0
                self.clock.go_on(stopped)
            self._cool(watched)
        if actor.events < _EVENTS_PER_ACTOR or call.gates:
            return None
        if not self.cares_for(actor):
            return Drop.THREAD
        if not is_spent:
            return None
        named = (*watched.pauses, *watched.gates)
        is_needed = any(self._is_awaited(actor, watched, position) for position in named)
        return Drop.LINE if is_needed else Drop.CALL

    def _spin(self, watched: Watched) -> None:
        if not watched.spins:
            watched.spins = True
            self._probe.log.write(Spun(watched.function.name))
        watched.events = min(watched.events, _EVENTS_PER_FUNCTION // 2)  # so that it stays traced
        self.timers.spin()

    def _is_spent(self, actor: Actor, watched: Watched, call: Activation, at: int) -> bool:
        """In a hot function, only lines that a rule awaits or that are outside its loop matter."""
        if call.is_recorded or call.gates:
            return False
        visits = actor.visits.get(watched.function.key + at, 0)
        if visits < (_EVENTS_PER_FUNCTION if watched.scatters else _HOT_VISITS):
            return False
        return not (watched.is_named and self._is_awaited(actor, watched, at))

    def _arrive(
        self,
        thread: Actor,
        strand: Strand,
        watched: Watched,
        call: Activation,
        at: int,
        frame: FrameType | None,
    ) -> None:
        function, actor = watched.function, strand.actor
        self._holding.take_turn(strand)
        key = function.key + at
        visit = actor.visits[key] = actor.visits.get(key, 0) + 1
        if actor is not thread:
            thread.visits[key] = thread.visits.get(key, 0) + 1
        if visit == 1 and function.is_own:
            self.sighting.look()
        statement, moves_on, leaves_block = None, at > INSIDE, False
        if at > 0 and frame is not None and (watched.gates or self.recorder.looks_into(call)):
            # Python reports each line of a long statement, and a `with` again on the way out.
            statement, offset = function.statements.get(at), frame.f_lasti
            moves_on = statement is None or statement is not call.statement or offset <= call.offset
            call.offset = offset
            if moves_on and statement is not None and statement.is_with:
                leaves_block = statement in call.blocks
                (call.blocks.remove if leaves_block else call.blocks.append)(statement)
        if moves_on:
            if call.is_recorded and frame is not None:
                self.recorder.end_statement(strand, call, frame)
            if call.gates:
                rules, call.gates = call.gates, []
                self._pass_gates(strand, call, rules, at, visit)
            strand.drop_holds(call)
        due: list[tuple[Pause, int | None]] = [
            (pause, rule)
            for rule in watched.pauses.get(at, ())
            if self._means((pause := self._pauses[rule]).actor, pause.visit, thread, strand, key)
        ]
        if watched.scatters and at > INSIDE and (drawn := self._draw(actor, key, visit, at)):
            due.append((drawn, None))
        awaits = function.awaits_at(at)
        if awaits and not strand.is_task:
            self._probe.catalog.tell("foreign await")
        for pause, rule in due:
            is_for_task = strand.is_task and (rule is None or tasks.is_task(pause.actor))
            if not (awaits and is_for_task and pause.on == "host"):
                is_told = call.records and rule is not None
                intends = self.recorder.intentions(function, frame, at) if is_told else ()
                self._holding.hold(strand, function, at, visit, pause, rule, intends)
            elif moves_on:
                self.recorder.announce(function, at)
                hold = partial(self._holding.begin, strand, function, at, visit, pause, rule)
                strand.holds.append((call, hold))
                if strand.on_hold is not None:
                    strand.on_hold()
        if moves_on:
            if strand.locks:
                self.recorder.leave_blocks(strand, call, at)
            call.statement = None if leaves_block else statement
            call.position, call.visit = at, visit
            if call.records:
                self.recorder.begin_statement(strand, call, frame)
        if at in watched.gates:
            rules = [rule for rule in watched.gates[at] if self._opens(rule, thread, strand, key)]
            if at > 0:
                call.gates += rules
            else:
                self._pass_gates(strand, call, rules, at, visit)

    def _opens(self, rule: int, thread: Actor, strand: Strand, key: int) -> bool:
        pause = self._pauses[rule]
        return self._means(pause.by or "*", pause.until_visit, thread, strand, key)

    def _pass_gates(
        self, strand: Strand, call: Activation, rules: list[int], at: int, visit: int
    ) -> None:
        """The passer then gives way, so that the held actor's step really is the next."""
        passed = [rule for rule in rules if self.waiting.pass_gate(rule, strand.tid)]
        for rule in [rule for rule in passed if self._pauses[rule].ms is None][:1]:
            self._holding.hold(strand, call.function, at, visit, None, rule)

    def leave(self, watched: Watched, frame: FrameType, value: Any, *, returns: bool) -> None:
        """Stop following a frame, as it returns or an exception ends it."""
        call, actor = self._calls.get(id(frame)), self._probe.actors.get(get_ident())
        try:
            if call is None or actor is None:
                return
            strand = self.recorder.strand(actor)
            if call.on_return is not None:
                # It refers to the call and its frame, whose locals would live until a collection.
                on_return, call.on_return = call.on_return, None
                with suppress(*ODD_OBJECT):
                    on_return(value)
            is_site = watched.is_named or not (watched.primitive or watched.is_waypoint)
            if returns and watched.is_wanted and is_site:
                self.arrive(actor, watched, call, RETURN, frame)
            elif call.gates:
                self._pass_gates(strand, call, call.gates, call.position, call.visit)
            if strand.locks:
                self.recorder.leave_blocks(strand, call, RETURN)
            strand.drop_holds(call)
        finally:
            self._calls.pop(id(frame), None)

    def forget(self, frame: FrameType) -> None:
        self._calls.pop(id(frame), None)

    def _draw(self, actor: Actor, key: int, visit: int, at: int) -> Pause | None:
        """A function of the seed and the site alone, so no other thread's progress changes it."""
        assert self._schedule.scatter is not None
        chance, shortest, longest, pattern, seed = self._schedule.scatter
        bits = hash((seed, actor.key, key, visit)) * 0x9E3779B97F4A7C15
        chance = max(chance, 0.5) if at == LABEL else chance
        # Later visits get less, or a loop's first rounds would take the whole budget.
        is_drawn = (bits >> 40 & 0xFFFFFF) / 0x1000000 < chance * min(1.0, 4 / visit)
        if not (is_drawn and self._is(actor, pattern)):
            return None
        if not shortest:
            return _GIVE_WAY
        ms = shortest * (longest / shortest) ** ((bits >> 24 & 0xFFFF) / 0x10000)
        return Pause(actor=pattern, at="anywhere", ms=ms)


_GIVE_WAY = Pause(actor="*", at="anywhere", until=sites.IDLE)
