"""Brings processes that are older than a trial into it, and replaces them when they're broken."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NoReturn

import pytest

from pytest_raceprobe.agent.session import environ
from pytest_raceprobe.agent.session.actors import is_rank
from pytest_raceprobe.diagnose.outcome import Outcome, Result
from pytest_raceprobe.engine.executor import TrialsMustStop
from pytest_raceprobe.execution.live import Trial
from pytest_raceprobe.plugin import internals
from pytest_raceprobe.plugin.kept import rebuilding, registry
from pytest_raceprobe.plugin.kept.echoes import Echoes
from pytest_raceprobe.plugin.kept.registry import STARTUP, Resident
from pytest_raceprobe.processes import by_id
from pytest_raceprobe.processes.own_psutil import psutil
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.report.model import Entry
from pytest_raceprobe.system import kernel, source
from pytest_raceprobe.system.unpatched import os, time

# Our signals and gloo's idle threads cost a dormant process less than this share of a CPU.
_IDLE_SHARE = 0.02


class OlderProcesses:
    """Wraps the body of one item's trials."""

    def __init__(
        self, item: pytest.Item, body: Callable[[Trial], Result], *, may_rebuild: bool
    ) -> None:
        self._item, self._body, self._may_rebuild = item, body, may_rebuild
        self._residents = registry.of(item.config)
        self._fixtures = internals.wide_fixtures(item)
        self._owners = {"", STARTUP, *self._fixtures}
        self._trial: Trial | None = None
        self._workspace: Workspace | None = None
        self._called: dict[int, Resident] = {}
        self._suspects: list[Resident] = []  # those that took part in the last failure
        self._gone: list[Resident] = []  # the suspects before the last rebuild
        self._awaits_new = False  # it isn't yet known whether a rebuild has replaced them
        self._echoes = Echoes()
        self._has_stopped = self._has_new_process = False
        self._rebuilds = 0
        self._reached: set[int] = set()
        self._reached_names: set[str] = set()
        self._started_names: dict[str, None] = {}
        self._cpu_before = _cpu_of_children()
        self._left_alone: dict[int, tuple[str, str]] = {}  # each one's name, and what it has read
        if self._residents is not None:
            self._residents.after_fixture = self._after_fixture
            self._residents.after_start = self._after_start

    def __call__(self, trial: Trial) -> Result:
        self._trial, self._workspace = trial, trial.workspace
        if self._residents is not None:
            self._residents.trial_under_way = (trial.epoch, self._owners)
        if not trial.earlier_in_epoch:
            self._called = {}
        if not trial.earlier_in_epoch or self._has_new_process:
            self._call()
        try:
            return self._body(trial)
        finally:
            self._trial = None
            if self._residents is not None:
                self._residents.trial_under_way = (0, ())
            if self._residents is not None and self._called:
                # Or a worker that a pool starts just now would pass for the trial's leftover.
                environ.unmark(os.environ)
                if not trial.earlier_in_epoch:
                    self._residents.refresh()

    def _after_fixture(self, name: str) -> None:
        self._owners.add(name)  # it may have been asked for by getfixturevalue
        self._cpu_before = _cpu_of_children() | self._cpu_before
        self._call()

    def _after_start(self) -> None:
        self._has_new_process = True
        if self._residents is not None and not self._residents.owner:  # not in a fixture's setup
            self._call()

    def _call(self) -> None:
        trial = self._trial
        if self._residents is None or trial is None or os.getpid() != trial.probe.pid:
            return
        self._has_new_process = False
        with trial.probe.unobserved():
            running = [one for one in self._residents.refresh() if one.owner in self._owners]
            running = [one for one in running if one.process.pid not in self._left_alone]
            # Of those that trials keep leaving behind under one name, only the last is in use.
            newest = {one.name: one for one in running if one.is_from_trial}
            for one in running:
                if not one.is_from_trial or newest[one.name] is one:
                    self._called[one.process.pid] = one
                    trial.shared.enrol(one.process.pid)  # so that it counts as able to go on
                    self._residents.call(one, trial.epoch)
            trial.workspace.irreplaceable = {
                pid
                for pid, one in self._called.items()
                if one.owner == STARTUP or (one.owner and not self._may_rebuild)
            }

    def are_running(self) -> bool:
        running = self._residents.refresh() if self._residents else []
        return any(one.owner in self._owners for one in running)

    def leave_strangers_alone(self) -> None:
        """Call none that other tests have left. Our signal would make an idle one seem to work."""
        running = self._residents.refresh() if self._residents else []
        self._left_alone = {
            one.process.pid: (one.name, _bytes_read(one.process.pid))
            for one in running
            if not one.owner
        }

    def call_strangers(self) -> None:
        self._left_alone = {}

    def one_at_work(self) -> str | None:
        """Name one that has joined the latest trial, or that was left alone and has had input."""
        workspace = self._workspace
        joined = [pid for pid in self._called if workspace and workspace.shared.is_actor(pid)]
        names = [self._called[pid].name for pid in joined]
        names += [
            name for pid, (name, read) in self._left_alone.items() if read != _bytes_read(pid)
        ]
        return next(iter(names), None)

    def may_be_echo(self, outcome: Outcome) -> bool:
        """Raises TrialsMustStop if a failure has broken processes that can't be replaced."""
        if self._residents is None or outcome.result.interrupt:
            return False
        took_part = self._note_processes(outcome)
        if outcome.is_in_copy and not took_part:
            return False
        has_failed = outcome.finding is not None
        if has_failed:
            rebuilding.let_class_go_on(self._item)
        if self._awaits_new and has_failed and not took_part:
            self._stop()
        self._awaits_new = False
        if not took_part and not self._suspects:
            return False
        if self._may_replace():
            if self._echoes.may_be_echo(outcome):
                self._rebuild()
                return True
        elif self._is_new_failure(outcome):
            self._stop()
        self._suspects = took_part if has_failed else []
        is_broken = self._echoes.count(outcome)
        has_lost_one = not all(by_id.is_running(one.process) for one in self._suspects)
        if self._suspects and (is_broken or has_lost_one):
            if self._may_replace():
                self._echoes.last_failure = None
                self._rebuild()
            elif has_lost_one and not any(one.is_from_trial for one in self._suspects):
                self._stop(outcome)
        return False

    def _note_processes(self, outcome: Outcome) -> list[Resident]:
        """Returns the residents that took part, those that it started and left running too."""
        assert self._residents is not None
        evidence = outcome.evidence
        self._started_names |= {
            name: None for name, is_python in evidence.children.values() if is_python
        }
        joined = {
            pid: process.name for pid, process in evidence.processes.items() if pid != os.getpid()
        }
        self._reached_names.update(
            evidence.children[pid][0] for pid in joined if pid in evidence.children
        )
        self._reached.update(pid for pid in joined if pid in self._cpu_before)
        took_part = []
        for pid, name in joined.items():
            if pid in self._called:
                took_part.append(replace(self._called[pid], name=name))
            elif outcome.is_in_copy:  # what that has started ends with it
                took_part += [one for one in self._residents.refresh() if one.process.pid == pid]
            elif not evidence.processes[pid].supervised:
                took_part += filter(None, [self._residents.adopt(pid, name)])
        return took_part

    def _is_new_failure(self, outcome: Outcome) -> bool:
        last, finding = self._echoes.last_failure, outcome.finding
        return bool(self._suspects and finding and (outcome.hung or finding.id != last))

    def _fixtures_to_rebuild(self) -> list[object]:
        assert self._residents is not None
        owners = {one.owner for one in self._suspects}
        if STARTUP in owners or not self._may_rebuild:
            return []
        found = [self._residents.definitions[owner] for owner in sorted(owners - {""})]
        if "" in owners:  # started on first use, so any of the test's fixtures may hold it
            found += [
                one
                for one in self._fixtures.values()
                if one.scope != "session" or not _is_a_plugins(one.func)
            ]
        return found

    def _may_replace(self) -> bool:
        return bool(self._fixtures_to_rebuild())

    def _rebuild(self) -> None:
        assert self._residents is not None
        definitions = self._fixtures_to_rebuild()
        owners = {one.owner for one in self._suspects} - {""}
        doomed = [one for one in self._residents.refresh() if one.owner in owners]
        if rebuilding.is_continuous(self._item):
            doomed += self._suspects

        def kill() -> None:
            by_id.kill([one.process for one in doomed])
            self._end_pools(owners)

        # A rank that waits for a peer that has failed heeds no polite request to stop.
        are_stuck = rebuilding.is_continuous(self._item)
        are_stuck |= any(
            is_rank(one.name) or not by_id.is_running(one.process) for one in self._suspects
        )
        are_stuck |= any(pool._cache for pool, owner in self._residents.pools() if owner in owners)
        rebuilding.tear_down(definitions, self._item, kill, are_stuck=are_stuck)
        self._rebuilds += 1
        self._awaits_new = len(doomed) < len(self._suspects)
        self._gone, self._suspects = self._suspects, []

    def _end_pools(self, owners: set[str], *, only_busy: bool = False) -> None:
        """A pool that waits for a task that will never end would keep the run from exiting."""
        assert self._residents is not None
        for pool, owner in self._residents.pools():
            if owner in owners and (pool._cache or not only_busy):
                rebuilding.end_pool(pool)

    def _stop(self, culprit: Outcome | None = None) -> NoReturn:
        """`culprit` is the failure that broke them, if that's the latest run and so must count."""
        assert self._residents is not None
        suspects = self._suspects or self._gone
        self._end_pools({one.owner for one in suspects} - {""}, only_busy=True)
        names = ", ".join(sorted({one.name for one in suspects}))
        self._residents.broken.append(f"{self._item.name} left {names} broken")
        why = "isolate can't" if not self._may_rebuild else "no fixture owns them, so nothing can"
        self._has_stopped, self._suspects = True, []
        raise TrialsMustStop(
            f"trials stopped: a failure left {names} broken, and {why} start them again. "
            "Start them in a fixture, without isolate, to go on past such a failure",
            culprit,
        )

    def complete(self, entry: Entry, *, is_paused: bool) -> Entry:
        """Adds what wasn't reached, and what was done about broken processes."""
        notes = list(entry.notes)
        if self._rebuilds:
            times = "once" if self._rebuilds == 1 else f"{self._rebuilds} times"
            notes.append(
                f"wider fixtures were set up anew {times}, after a failure in their processes"
            )
        if self._residents is not None and entry.failures and not self._has_stopped:
            notes += [f"earlier, {broken}" for broken in self._residents.broken]
        unprobed = self._unprobed(entry.seconds) if is_paused and entry.trials else []
        return replace(
            entry, notes=tuple(notes), unprobed=tuple(dict.fromkeys([*entry.unprobed, *unprobed]))
        )

    def _unprobed(self, seconds: float) -> Sequence[str]:
        """Python children that never joined, and older processes that used the CPU meanwhile."""
        names = [name for name in self._started_names if name not in self._reached_names]
        dormant = (
            {one.process.pid: one for one in self._residents.refresh()} if self._residents else {}
        )
        for pid, cpu in _cpu_of_children().items():
            if cpu > self._cpu_before.get(pid, cpu) and pid not in self._reached:
                with contextlib.suppress(psutil.Error):
                    process = psutil.Process(pid)
                    if pid not in dormant and not self._is_a_helper(process):
                        names.append(f"process {process.name()}")
                    elif pid in dormant and cpu - self._cpu_before[pid] > _IDLE_SHARE * seconds:
                        names.append(dormant[pid].name)
        return names

    def _is_a_helper(self, process: psutil.Process) -> bool:
        is_ours = self._workspace is not None and self._workspace.is_ours(process.pid)
        return is_ours or by_id.is_helper(process)

    def close(self) -> None:
        if self._residents is None:
            return
        self._residents.after_fixture = self._residents.after_start = None
        if self._suspects and self._may_replace():
            self._rebuild()  # the next test mustn't inherit them
        elif self._suspects:
            self._end_pools({one.owner for one in self._suspects} - {""}, only_busy=True)
        for one in self._residents.refresh():
            self._residents.call(one, 0)


def _bytes_read(pid: int) -> str:
    return kernel.read_all(f"/proc/{pid}/io").partition("\n")[0]


def _is_a_plugins(function: object) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and source.is_harness(code.co_filename)


def _cpu_of_children() -> dict[int, float]:
    times = {}
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError):
            times[child.pid] = time.clock_gettime(~child.pid << 3 | 2)  # clock_getcpuclockid
    return times
