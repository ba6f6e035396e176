"""Records the test's sleeps, timed waits and readings of the clock, and runs them on its clock."""

from __future__ import annotations

import sys
from _thread import get_ident
from collections.abc import Callable, Sequence
from enum import Enum, auto
from math import inf
from types import FrameType
from typing import NamedTuple

from pytest_raceprobe.agent.accesses.strands import Strand
from pytest_raceprobe.agent.session.actors import Actor
from pytest_raceprobe.agent.session.participant import Participant, call_as_test
from pytest_raceprobe.agent.timing.clock import APART, LONG_SLEEP, LONGEST_SLEEP, TrialClock
from pytest_raceprobe.model.records import TimerEnded, TimerSet
from pytest_raceprobe.model.trace import Line, TimerKind
from pytest_raceprobe.system import source
from pytest_raceprobe.system.clock import now, trace_time
from pytest_raceprobe.system.unpatched import time

_MOST_PER_LINE, _FIRST_READINGS, _MOST_READINGS = 300, 10, 40
# A longer wait would outlast any trial, so it's left as it is, and is seen to be a hang.
_ENDLESS_SECONDS = 300.0
# During a pause, an actor that has gone round so often goes round ever more seldom: each round is
# longer by this share of all so far. Otherwise a long pause would cost thousands of rounds.
_STEADY_ROUNDS, _SLOWING = 100, 0.1
_LEAST_SPIN, _SPIN_SLOWING = 0.0002, 0.5
_LEAST_EASING, _SAME_DEADLINE = 0.0005, 0.005
_LEAST_TICK = 0.000001  # of an eased clock, so that no interval is 0


class _Role(Enum):
    """What a file is to a timer whose call goes through it."""

    HELPER = auto()  # it passes on what its caller asks
    LOOP = auto()  # an event loop, whose own waits serve its tasks' timers
    OURS = auto()
    HARNESS = auto()
    LIBRARY = auto()
    OWN = auto()
    TEST = auto()  # the test's own file


class _Caller(NamedTuple):
    """On whose behalf a call is made."""

    role: _Role
    where: Line | None = None
    via: Line | None = None
    key: str = ""


class Running:
    """A timer that has been set."""

    def __init__(self, timers: Timers, began: float, deadline: float, is_eased: bool) -> None:
        """`began` is 0 for one that isn't recorded."""
        self._timers, self._began, self.deadline = timers, began, deadline
        self.is_eased, self._ours = is_eased, timers.clock.ours() if is_eased else inf

    def extension(self) -> float:
        """As it falls due: return how much more time it's to have, if the schedule eases it."""
        ours = self._timers.clock.ours()
        if (seconds := ours - self._ours) < _LEAST_EASING:
            return 0.0
        self._ours = ours
        return seconds

    def will_expire_at(self, time: float) -> None:
        """Record that beforehand. A later `end` takes it back."""
        if self._began:
            self._timers.probe.log.write(TimerEnded(self._began, time, True))

    def end(self, *, has_expired: bool) -> None:
        began, self._began = self._began, 0.0
        self._timers.sleeps.pop(id(self), None)
        if began:
            self._timers.probe.log.write(TimerEnded(began, trace_time(), has_expired))


class Timers:
    """The timers of one process in one trial."""

    def __init__(
        self,
        probe: Participant,
        clock: TrialClock,
        strand_of: Callable[[Actor], Strand],
        eased: Sequence[str],
    ) -> None:
        self.probe, self.clock, self._strand_of, self._eased = probe, clock, strand_of, eased
        self.sleeps: dict[int, tuple[float, float]] = {}  # pending: deadline, and a pin's patience
        self._eased_time = 0.0  # the latest reading of an eased clock
        self._roles: dict[str, _Role] = {}
        self._counts: dict[tuple[str, str], int] = {}  # by actor and key
        self._read_after: dict[tuple[str, str], float] = {}  # how much of our time, likewise
        self.answers: dict[int, int] = {}  # by thread: its waits that ended before their limits
        self._spins: dict[
            int, tuple[object, float]
        ] = {}  # by thread: beside which wait, since when
        self._rounds: dict[int, tuple[int, float]] = {}  # by thread, in this pause, and since when

    def read(self) -> float:
        """Return the time that this process's code sees."""
        return now() if self.clock.is_apart else self.clock.read()

    def _role(self, filename: str) -> _Role:
        file, plan = source.real_file(filename), self.probe.plan
        kind = source.classify(file, plan["own"], ())
        if file in plan["own"]:
            return _Role.TEST
        if source.module_name(file).partition(".")[0] in self.probe.catalog.event_loops:
            return _Role.LOOP
        if kind == source.OWN:
            return _Role.OWN
        if file.startswith(source.PACKAGE_DIR) and kind != source.AGENT:
            return _Role.OURS
        if kind == source.AGENT or source.is_standard(file):
            return _Role.HELPER
        return _Role.HARNESS if kind == source.HARNESS else _Role.LIBRARY

    def _role_of(self, frame: FrameType) -> _Role:
        filename = source.filename_of(frame.f_code)
        if (role := self._roles.get(filename)) is None:
            role = self._roles[filename] = self._role(filename)
        return role

    def _caller(self, frame: FrameType | None, *, through_loops: bool) -> _Caller:
        own: list[Line] = []
        library = standard = test = None
        is_the_tests = False  # though our own code may have started it
        while frame is not None:
            role, code = self._role_of(frame), frame.f_code
            is_the_tests |= code is call_as_test.__code__
            if role is _Role.OWN or role is _Role.TEST:
                own.append(_line(frame))
                test = test or (own[-1] if role is _Role.TEST else None)
            elif role is _Role.LIBRARY:
                library = library or (None if own else _line(frame))
            elif role is _Role.HELPER:
                is_start = code.co_name.startswith("_bootstrap")
                standard = (
                    standard if is_start or code.co_filename.startswith(source.OUR_FILES) else frame
                )
            elif own or library or (is_the_tests and role is not _Role.LOOP):
                if role is not _Role.LOOP:
                    break
            elif role is not _Role.LOOP or not through_loops:
                return _Caller(role)
            frame = frame.f_back
        where = library or next(iter(own), None) or (standard and _line(standard))
        key = f"{where} {[line for _, line in own]}"
        via = test or next(iter(own), None)
        return _Caller(_Role.OWN, where, None if via == where else via, key)

    def begin(self, kind: TimerKind, seconds: float) -> Running:
        """Record a timer that the running task sets, which its loop will keep."""
        stopped = self.clock.stop()
        try:
            return self._begin(kind, seconds, self._caller(sys._getframe(), through_loops=True))
        finally:
            self.clock.go_on(stopped)

    def _begin(self, kind: TimerKind, seconds: float, caller: _Caller) -> Running:
        actor, deadline = self.probe.actors.get(get_ident()), self.read() + seconds
        if actor is None or caller.where is None or seconds >= _ENDLESS_SECONDS:
            return Running(self, 0.0, deadline, is_eased=False)
        strand, key = self._strand_of(actor), caller.key
        line = (strand.actor.name, key)
        count = self._counts[line] = self._counts.get(line, 0) + 1
        # The rounds of such a loop wait for nothing in the test, so they explain no failure.
        is_mere_pace = kind == "sleep" and get_ident() in self.probe.older_pollers
        began = trace_time() if count <= _MOST_PER_LINE and not is_mere_pace else 0.0
        if began:
            place = (strand.actor.name, strand.number, kind, float(seconds))
            self.probe.log.write(TimerSet(began, *place, caller.where, caller.via, key))
        running = Running(self, began, deadline, key in self._eased)
        if kind == "sleep" and (count == 1 or seconds > LONG_SLEEP):
            self.sleeps[id(running)] = (deadline, inf if count == 1 else LONGEST_SLEEP)
        return running

    def wait(self, kind: TimerKind, seconds: float, attempt: Callable[[float], bool]) -> None:
        """Make a timed wait of this thread's. `attempt` waits so long, and says if it's over."""
        clock, stopped = self.clock, self.clock.stop()
        caller = self._caller(sys._getframe(), through_loops=False)
        running = self._begin(kind, seconds, caller)
        clock.go_on(stopped)
        if caller.role is _Role.OURS:
            clock.wait(lambda _: attempt(seconds), inf)  # our polling is nobody's chance to go on
            return
        if (owner := self.probe.catalog.clock_owner()) is not None:
            clock.keep_real(owner)
        has_expired = False
        try:
            if seconds >= _ENDLESS_SECONDS:
                attempt(seconds)
                return
            left = seconds + self._slowing()
            while left and (has_expired := not self._wait(attempt, left, running)):
                left = running.extension()
        finally:
            running.end(has_expired=has_expired)
        if not has_expired:
            self._rounds.pop(get_ident(), None)
            self.answers[get_ident()] = self.answers.get(get_ident(), 0) + 1

    def _wait(self, attempt: Callable[[float], bool], seconds: float, running: Running) -> bool:
        if not self.clock.is_apart:
            return self.clock.wait(attempt, seconds, self._patience(running))
        self.clock.keep_real(APART, is_lasting=False)
        return attempt(seconds)

    def _patience(self, running: Running) -> float:
        """A loop's wait is a sleep if it ends with one of its tasks' sleeps."""
        sleeps = list(self.sleeps.values())
        near = (one for when, one in sleeps if abs(when - running.deadline) < _SAME_DEADLINE)
        return max(near, default=0.0)

    def _slowing(self) -> float:
        """Count a round of polling, and return by how much it's to be longer."""
        if self.clock.is_real or self.clock.is_apart or not self.clock.is_pausing():
            self._rounds.pop(get_ident(), None)
            return 0.0
        rounds, since = self._rounds.get(get_ident()) or (0, self.clock.read())
        self._rounds[get_ident()] = (rounds + 1, since)
        time = self.clock.read()
        slower = _SLOWING * (time - since) if rounds > _STEADY_ROUNDS else 0.0
        return min(slower, self.probe.shared.prepaid(time) or inf)

    def spin(self) -> None:
        """Make a round of a loop that changes nothing take a while, so that time can be skipped."""
        clock, thread = self.clock, get_ident()
        first = min((one for one, _ in self.probe.shared.deadlines().values()), default=inf)
        if self.clock.is_apart or clock.is_real or (first == inf and not clock.is_pausing()):
            return
        time = clock.read()
        cause = (first, self.probe.shared.first_turn())
        earlier, since = self._spins.get(thread, (cause, time))
        since = since if earlier == cause else time
        self._spins[thread] = (cause, since)
        clock.wait(_doze, max(_LEAST_SPIN, min(_SPIN_SLOWING * (time - since), first - time)))

    def offset(self, kind: TimerKind, frame: FrameType, real: float) -> tuple[float, bool]:
        """Return what to add to a real clock that `frame` reads, and whether the test asked.

        `real` is the monotonic reading that is to be shifted, or 0 for one made now.
        """
        clock, actor = self.clock, self.probe.actors[get_ident()]
        # A loop's own reading is the test's only if the test has asked the loop for the time.
        while self._role_of(frame) is _Role.LOOP and frame.f_code.co_name.endswith("time"):
            frame = frame.f_back or sys._getframe()
        role = self._role_of(frame)
        is_direct = role in (_Role.TEST, _Role.OWN, _Role.LIBRARY)
        if role is _Role.OURS or (role is _Role.HELPER and self._is_for_us(frame)):
            return 0.0, False
        if is_direct:
            self._note_reading(kind, actor, frame)
        is_eased = role is not _Role.LOOP and actor.name in self._eased
        is_real = clock.is_real or clock.is_apart
        fresh = (real or now()) if is_real else now()
        time = fresh if is_real else clock.read(fresh)
        return (self._ease(time) if is_eased else time) - (real or fresh), is_direct

    def _ease(self, time: float) -> float:
        """Return a time without our part of it. That is booked in lumps, and a clock that went
        back by one would turn `acquire(timeout=0)` into a wait for the pause."""
        self._eased_time = max(time - self.clock.ours(), self._eased_time + _LEAST_TICK)
        return self._eased_time

    def _is_for_us(self, frame: FrameType | None) -> bool:
        while frame is not None and (role := self._role_of(frame)) is _Role.HELPER:
            frame = None if frame.f_code is call_as_test.__code__ else frame.f_back
        return frame is not None and role is _Role.OURS

    def _note_reading(self, kind: TimerKind, actor: Actor, frame: FrameType) -> None:
        line = (actor.name, f"{id(frame.f_code)} {frame.f_lasti}")
        count = self._counts[line] = self._counts.get(line, 0) + 1
        if count > _STEADY_ROUNDS and (seconds := self._slowing()):
            self.clock.wait(_doze, seconds)  # it spins, and so would never let time be skipped
        recorded, spent = self._counts.get((line[1], ""), 0), self.probe.shared.spent()
        if recorded < _MOST_READINGS and (
            count <= _FIRST_READINGS or spent != self._read_after[line]
        ):
            self._counts[line[1], ""], self._read_after[line] = recorded + 1, spent
            stopped = self.clock.stop()
            self._begin(kind, 0.0, self._caller(frame, through_loops=True))
            self.clock.go_on(stopped)


def _line(frame: FrameType) -> Line:
    return source.real_file(source.filename_of(frame.f_code)), frame.f_lineno


def _doze(seconds: float) -> bool:
    time.sleep(seconds)
    return False
