"""pytest's side of running a trial in a copy: it keeps the snapshots, waits, and reads the rest."""

import contextlib
import inspect
import pickle
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from io import FileIO
from typing import Any

from pytest_raceprobe.agent.accesses import functions
from pytest_raceprobe.agent.session.shared_state import SPAWNED, STOPPED_UNTIL
from pytest_raceprobe.diagnose.evidence import Incident
from pytest_raceprobe.diagnose.outcome import Result
from pytest_raceprobe.diagnose.stacks import signal_name
from pytest_raceprobe.diagnose.symptom import Diagnostician, Failure, Hang
from pytest_raceprobe.execution.copies import inheritance
from pytest_raceprobe.execution.copies.inside import Copy, Job, Reply
from pytest_raceprobe.execution.copies.snapshot import Exit, Snapshot
from pytest_raceprobe.execution.in_process import Ending, Remains
from pytest_raceprobe.execution.native_frames import add_native_frames
from pytest_raceprobe.execution.subject import Copyable, Subject
from pytest_raceprobe.execution.time_limit import TimeLimit
from pytest_raceprobe.execution.trial_files import TrialFiles
from pytest_raceprobe.processes.alarm import limit_clock
from pytest_raceprobe.processes.warm import fork_safety, fork_server, preload
from pytest_raceprobe.processes.warm.launching import Offer
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.system import source
from pytest_raceprobe.system.attributes import stored
from pytest_raceprobe.system.clock import now, trace_time
from pytest_raceprobe.system.collector import collector_paused
from pytest_raceprobe.system.unpatched import os, time

_LOOK_SECONDS = 0.25
# Past the last of its time. A copy that can still run Python has moved the alarm by then.
_GIVE_UP_SECONDS = 3.0
# Fewer modules than this cost a copy little, and their import may be where the race is.
_IMPORTS_WORTH_SHARING = 20
# A snapshot that has made this many copies is worth moving into huge pages.
_COPIES_BEFORE_PACKING = 12


class Copies:
    """The copies of one test. They come from a snapshot, or from a warm branch of that which has
    made the imports that the test makes late."""

    def __init__(
        self,
        workspace: Workspace,
        subject: Subject,
        test: Copyable,
        limit: TimeLimit,
        diagnostician: Diagnostician,
    ) -> None:
        self._workspace, self._test, self._limit = workspace, test, limit
        self._work = Copy(workspace, subject, test, diagnostician)
        self._cold: Snapshot | None = None
        self._warm: Snapshot | None = None
        self._imports: dict[str, bool] = {}  # and whether the warm branch has been given each
        self._copies: dict[int, int] = {}  # by the pid of their snapshot
        self.may_warm = True

    @property
    def has_snapshot(self) -> bool:
        return self._cold is not None

    @property
    def has_warm_branch(self) -> bool:
        return self._warm is not None

    def take_snapshot(self, *, shares_connections: bool) -> None:
        self.close()
        inheritance.before_snapshot()
        kept = None if shares_connections else self._test.kept_descriptors()
        self._cold = Snapshot.take(self._workspace, self._work, inheritance.in_snapshot, kept)

    @contextlib.contextmanager
    def of_the_present(self) -> Iterator[None]:
        """Have the block's copies made from pytest's process as it is now."""
        older, self._cold, self._warm = (self._cold, self._warm), None, None
        imports = self._imports
        try:
            self.take_snapshot(shares_connections=False)
            yield
        finally:
            self.close()
            (self._cold, self._warm), self._imports = older, imports

    def share_imports(self, names: Iterable[str]) -> None:
        """Have later warm copies find these imported, unless they are the project's own."""
        for name in names:
            file = stored(sys.modules.get(name), "__file__")
            if type(file) is not str or source.is_installed(file) or source.is_harness(file):
                self._imports.setdefault(name, False)

    def end_warm_branch(self) -> None:
        warm, self._warm = self._warm, None
        self._imports = dict.fromkeys(self._imports, False)
        if warm is not None:
            warm.close()

    def close(self) -> None:
        self.end_warm_branch()
        cold, self._cold = self._cold, None
        if cold is not None:
            cold.close()

    def _snapshot(self, *, warm: bool) -> Snapshot:
        assert self._cold is not None
        is_dear = len(self._imports) >= _IMPORTS_WORTH_SHARING
        is_dear |= any(name.startswith("torch.") for name in self._imports)
        if not (warm and self.may_warm and is_dear):
            return self._cold
        self._warm = self._warm or self._cold.branch()
        if names := [name for name, is_given in self._imports.items() if not is_given]:
            self._imports = dict.fromkeys(self._imports, True)
            self._warm.call(_import_installed, names)
        return self._warm

    def run(
        self, plans: Sequence[dict[str, Any]], offer: Offer | None, *, warm: bool, is_counted: bool
    ) -> tuple[Ending, Remains, int]:
        """Run the plans in one copy, until one doesn't pass. Also return how many came before."""
        workspace, snapshot = self._workspace, self._snapshot(warm=warm)
        ours = [os.getpid(), *(one.pid for one in (self._cold, self._warm) if one)]
        plans = [plan | {"in_copy": True, "copied_from": ours} for plan in plans]
        epochs = range(workspace.epoch + 1, workspace.epoch + len(plans) + 1)
        path, briefing = workspace.scratch("reply"), self._test.briefing()
        servers, limit = fork_server.lend(), self._limit
        job = Job(plans, workspace.epoch, is_counted, limit, offer, servers, briefing, path)
        workspace.epoch, began = epochs[-1], (now(), time.time_ns())
        try:
            pid = snapshot.start_copy(job, inheritance.tracker_descriptors())
            exit_, hang, interrupt = self._wait(snapshot, pid, epochs, plans)
        except BaseException:
            self.close()
            raise
        finally:
            workspace.alarm.clear()
            workspace.shared.close_trial()
        reply = _read(path)
        number = self._latest(epochs)
        remains = self._clean_up(TrialFiles(workspace, epochs[number], plans[number]), exit_)
        if workspace.shared.counters[SPAWNED]:
            workspace.end_leftovers(epochs[number], {}, spare=False)
        workspace.clear(epochs[number])
        if reply is None:
            result = Result(None if hang or interrupt else death("main", pid, exit_.status))
            reply = Reply(Ending(result, began, now() - began[0], hang=hang))
        ending = reply.ending
        result = self._test.take_back(reply.left, ending.result, has_failed=ending.has_failed)
        if interrupt is None:
            self._learn(snapshot, reply)
        result = replace(result, interrupt=interrupt or result.interrupt)
        return replace(ending, result=result), remains, number

    def _latest(self, epochs: range) -> int:
        """Tell which of its runs the copy is in, or ended in. It clears the files of the others."""
        if len(epochs) == 1:
            return 0
        begun = {name.partition("-")[0] for name in os.listdir(self._workspace.root)}
        return max((number for number, one in enumerate(epochs) if str(one) in begun), default=0)

    def _wait(
        self, snapshot: Snapshot, pid: int, epochs: range, plans: Sequence[dict[str, Any]]
    ) -> tuple[Exit, Hang | None, KeyboardInterrupt | None]:
        """Wait for the copy, which keeps its own time limit unless native code holds the GIL."""
        alarm, shared = self._workspace.alarm, self._workspace.shared
        hang = interrupt = None
        while True:
            try:
                if (exit_ := snapshot.wait(_LOOK_SECONDS)) is not None:
                    return exit_, hang, interrupt
                is_timed = alarm.due and shared.times[STOPPED_UNTIL] < now()
                if is_timed and limit_clock(shared) > alarm.last + _GIVE_UP_SECONDS:
                    number = self._latest(epochs)
                    files = TrialFiles(self._workspace, epochs[number], plans[number])
                    hang = None if interrupt else self._hang(files)
                    _kill(pid)
                elif alarm.is_copy_overdue:
                    _kill(pid)
                elif interrupt is not None and not alarm.called_off_at:
                    alarm.call_off(shared)  # it hadn't begun its trial
            except KeyboardInterrupt as error:
                if interrupt is not None:
                    raise
                interrupt = error  # it's waited for, since it has fixtures to tear down
                alarm.call_off(shared)

    def _hang(self, files: TrialFiles) -> Hang:
        stacks = add_native_frames(files.stacks_of_others())
        return Hang(self._limit.seconds, stacks, incidents=files.evidence().incidents)

    @staticmethod
    def _clean_up(files: TrialFiles, exit_: Exit) -> Remains:
        with collector_paused():
            return Remains(files.evidence(), frozenset(exit_.left))

    def _learn(self, snapshot: Snapshot, reply: Reply) -> None:
        self._limit.known_hangs.update(reply.known_hangs)
        self.share_imports(reply.imports)
        for modules, env in reply.servers:
            fork_server.start(modules, env)
        if reply.functions:
            snapshot.call(functions.study, reply.functions)
        copies = self._copies[snapshot.pid] = self._copies.get(snapshot.pid, 0) + 1
        if copies == _COPIES_BEFORE_PACKING:
            snapshot.call(_get_ready_for_many)


def death(actor: str, pid: int, status: int) -> Failure:
    """Describe the end of a process that was to run a trial, and gave no answer."""
    origin, name = (
        ("crash", signal_name(-status)) if status < 0 else ("exit", f"os._exit({status})")
    )
    return Failure(Incident(origin, actor, name, time=trace_time(), pid=pid), rank_pids=[pid])


def _import_installed(names: list[str]) -> None:
    preload.import_shareable([name for name in names if not preload.is_the_projects(name)])
    inheritance.forget_exit_handlers()


def _get_ready_for_many() -> None:
    inspect.getmodule(_get_ready_for_many.__code__)  # it fills a cache for each first traceback
    fork_safety.get_ready_to_fork()


def _kill(pid: int) -> None:
    """Its snapshot hasn't said that it has ended, so the id is still the copy's."""
    with contextlib.suppress(OSError):
        os.kill(pid, signal.SIGKILL)


def _read(path: str) -> Reply | None:
    try:
        with FileIO(path) as file:
            os.unlink(path)
            reply: Reply = pickle.loads(file.readall())
    except (FileNotFoundError, EOFError, pickle.UnpicklingError):
        return None
    return reply
