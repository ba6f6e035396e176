"""Carries out a pause that is due, and logs how it began and ended."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from pytest_raceprobe.agent.accesses.functions import Function
from pytest_raceprobe.agent.accesses.recording import Recorder
from pytest_raceprobe.agent.accesses.strands import Strand
from pytest_raceprobe.agent.pausing.turns import Turns
from pytest_raceprobe.agent.pausing.waiting import Waiting
from pytest_raceprobe.agent.session.participant import Participant
from pytest_raceprobe.agent.timing.clock import TrialClock
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.records import WaitBegan, WaitEnded
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.trace import Ending
from pytest_raceprobe.system.clock import trace_time

_MOST_WAITS = 2_000


class Holding:
    """Holds the threads of one process, and has them take turns if the schedule says so."""

    def __init__(
        self,
        probe: Participant,
        schedule: Schedule,
        recorder: Recorder,
        clock: TrialClock,
        waiting: Waiting,
        acts: Mapping[int | None, Callable[[], None]],
    ) -> None:
        self._probe, self._schedule, self._recorder = probe, schedule, recorder
        self._clock, self._waiting, self._acts = clock, waiting, acts
        self._turns = Turns(waiting) if schedule.takes_turns else None
        self._waits = 0

    def take_turn(self, strand: Strand) -> None:
        turns = self._turns
        if turns is not None and turns.holder != strand.tid:
            if strand.is_new:
                turns.holder = 0  # a new thread runs first, as it usually does
            turns.take(strand.tid)
        strand.is_new = False

    def hold(
        self,
        strand: Strand,
        function: Function,
        at: int,
        visit: int,
        pause: Pause | None,
        rule: int | None,
        intends: tuple[Any, ...] = (),
    ) -> None:
        """Hold this thread. With no `pause`, it hands over to those who waited under `rule`."""
        wait = self.begin(strand, function, at, visit, pause, rule, intends)
        if strand.stopped:
            self._clock.go_on(strand.stopped)
        ending = wait()
        strand.stopped = strand.stopped and self._clock.stop()
        if self._turns is not None and ending == "passed":
            self._turns.holder = strand.tid
        elif ending is not None:
            self.take_turn(strand)

    def begin(
        self,
        strand: Strand,
        function: Function,
        at: int,
        visit: int,
        pause: Pause | None,
        rule: int | None,
        intends: tuple[Any, ...] = (),
    ) -> Callable[[], Ending | None]:
        """Begin a pause, and return the wait itself, which says how it ended.

        For a task at an `await` another thread makes that call, and it may be slow to start.
        """
        if self._schedule.disarmed:
            return lambda: None
        if rule in self._acts:
            return self._acts[rule]
        waiting, began = self._waiting, trace_time()
        kind = "hand over" if pause is None else pause.kind
        is_first = pause is not None and rule is not None and visit == (pause.visit or 1)
        if not (is_first or waiting.seconds_left()):
            return lambda: None
        seconds = None if pause is None or pause.ms is None else pause.ms / 1000
        is_delay = pause is not None and pause.on != "host"
        if is_delay and not self._start_delay(kind, seconds or 0.0):
            return lambda: None
        self._clock.begin_pause()
        is_logged = is_first or self._waits < _MOST_WAITS
        log = self._probe.log
        self._waits += 1
        if is_logged:  # now, since the process may not live to see the wait end
            site = self._recorder.announce(function, at)
            place = (strand.actor.name, strand.number, site, visit)
            log.write(WaitBegan(began, *place, rule, kind, intends))

        def wait() -> Ending:
            if is_delay:
                ending: Ending = "time"
            else:
                ending = waiting.hand_over() if pause is None else waiting.sit_out(pause, rule)
            if is_logged:
                log.write(WaitEnded(began, trace_time() - began, ending))
            return ending

        return wait

    def _start_delay(self, on: str, seconds: float) -> bool:
        """Make something that the thread has issued late, and let the thread go on."""
        start = self._probe.catalog.delays.get(on)
        # A stalled stream holds up whoever waits for it, so it has to fit the budget.
        seconds = min(seconds, self._waiting.seconds_left()) if on == "cuda" else seconds
        return bool(start and start(seconds)) or on != "cuda"
