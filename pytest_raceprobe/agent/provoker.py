"""Does all that one process does in a provoked trial, and not in a natural one."""

from __future__ import annotations

import sys
from dataclasses import replace
from functools import partial
from typing import Any

from pytest_raceprobe.agent.accesses import audit
from pytest_raceprobe.agent.conditions.killed import Killed
from pytest_raceprobe.agent.pausing import native
from pytest_raceprobe.agent.pausing.exits import Exits
from pytest_raceprobe.agent.pausing.scheduler import Scheduler
from pytest_raceprobe.agent.pausing.switching import Switching
from pytest_raceprobe.agent.session.participant import Participant
from pytest_raceprobe.agent.timing import timekeeping
from pytest_raceprobe.model.kill import Kill
from pytest_raceprobe.model.schedule import Schedule, Tracing
from pytest_raceprobe.model.trace import Access

if sys.version_info >= (3, 12):
    from pytest_raceprobe.agent.tracing.monitoring import Tracer
else:
    from pytest_raceprobe.agent.tracing.settrace import Tracer


class Provoker:
    """Sets up what a schedule asks for, and takes it down again."""

    def __init__(self, probe: Participant, plan: dict[str, Any]) -> None:
        self._probe = probe
        self.schedule = Schedule.from_plain(plan["schedule"])
        killed = Killed(probe)
        kill = Kill.from_plain(killed.value) if killed.value else None
        pauses = (
            *map(native.as_python_sees_it, self.schedule.pauses),
            *([kill.trigger] if kill else ()),
        )
        self.scheduler = Scheduler(
            probe, replace(self.schedule, pauses=pauses), plan["own"], plan["focus"]
        )
        for rule, pause in enumerate(self.schedule.pauses):
            if pause.is_native:
                self.scheduler.acts[rule] = partial(native.arm, probe, rule)
        self.exits = Exits(probe, self.schedule, self.scheduler)
        if kill is not None:
            self.scheduler.acts[len(self.schedule.pauses)] = partial(killed.strike, kill.holding)
        self.tracer = Tracer(probe, self.scheduler)
        self._switching: Switching | None = None

    def start(self) -> None:
        schedule = self.schedule
        if schedule.switch_interval or schedule.one_cpu:
            self._switching = Switching(schedule.switch_interval, schedule.one_cpu)
        if self.scheduler.watchlist.traces:
            self.scheduler.begin_recording()
            self.tracer.start()
        self._have_native_threads_followed()

    def after_fork(self) -> None:
        self.scheduler.after_fork()
        self._have_native_threads_followed()

    def _have_native_threads_followed(self) -> None:
        if self.schedule.tracing is Tracing.NATIVE:
            if self.schedule.pauses and not self.schedule.disarmed:
                self.scheduler.clock.begin_pause()
            native.ask_to_be_followed(self._probe)

    def stop(self) -> None:
        self.tracer.stop()
        self.scheduler.sighting.look()
        self.scheduler.recorder.listen(False)
        timekeeping.restore()
        if self._switching is not None:
            self._switching.restore()
            self._switching = None

    def trace_this_thread(self) -> None:
        if self.scheduler.watchlist.traces:
            self.tracer.enter_running_thread()

    def record(self, accesses: list[Access]) -> None:
        if self.schedule.records != "nothing":
            self.scheduler.recorder.add(lambda: accesses, sys._getframe())

    def callbacks(self) -> list[Any]:
        return [*self.tracer.callbacks(), audit.hook]
