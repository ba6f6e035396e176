"""All that one process does in a provoked trial, and not in a natural one."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from pytest_raceprobe.agent import hurry, older_threads, torch_hooks
from pytest_raceprobe.agent.conditions.killed import Killed
from pytest_raceprobe.agent.knobs import Knobs
from pytest_raceprobe.agent.participant import Participant
from pytest_raceprobe.agent.scheduler import Scheduler
from pytest_raceprobe.model.kill import Kill
from pytest_raceprobe.model.schedule import Schedule

if sys.version_info >= (3, 12):
    from pytest_raceprobe.agent.monitoring import Tracer
else:
    from pytest_raceprobe.agent.settrace import Tracer


class Provoker:
    """Sets up what a schedule asks for, and takes it down again."""

    def __init__(self, probe: Participant, orders: dict[str, Any]) -> None:
        self._probe = probe
        self.schedule = Schedule.from_plain(orders["schedule"])
        killed = Killed(probe)
        kill = Kill.from_plain(killed.value) if killed.value else None
        rules = (
            replace(self.schedule, pauses=(*self.schedule.pauses, kill.trigger))
            if kill
            else self.schedule
        )
        self.scheduler = Scheduler(probe, rules, orders["own"], orders["focus"])
        if kill is not None:
            self.scheduler.acts[len(self.schedule.pauses)] = partial(killed.strike, kill.holding)
        self.tracer = Tracer(probe, self.scheduler)
        self._knobs: Knobs | None = None
        self._close_doors: Callable[[], None] = lambda: None

    def start(self) -> None:
        schedule = self.schedule
        if schedule.switch_interval or schedule.one_cpu:
            self._knobs = Knobs(schedule.switch_interval, schedule.one_cpu)
        if schedule.hurried:
            hurry.install(self._probe)
        if self.scheduler.watchlist.traces:
            self.scheduler.tasks.install(is_hurried=schedule.hurried)
            enter = self.tracer.enter_running_thread
            self._close_doors = older_threads.open_doors(self._probe, enter)
            self.scheduler.begin_recording()
            self.tracer.start()

    def stop(self) -> None:
        self.tracer.stop()
        self._close_doors()
        self.scheduler.recorder.listen(False)
        if self._knobs is not None:
            self._knobs.restore()
            self._knobs = None

    def after_fork(self) -> None:
        self.scheduler.after_fork()
        if self.scheduler.watchlist.traces:
            self.tracer.enter_running_thread()

    def finish(self) -> None:
        if torch_hooks.cuda_in_use():
            self._probe.log.write(("cuda", self._probe.process))
