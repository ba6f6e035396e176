"""What a copy does: it takes its job, runs the trial as pytest's own process would, and replies."""

import contextlib
import itertools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from io import BufferedWriter, FileIO
from multiprocessing.forkserver import ForkServer
from typing import Any, NoReturn

import cloudpickle

from pytest_raceprobe.agent.accesses import functions
from pytest_raceprobe.diagnose.symptom import Diagnostician
from pytest_raceprobe.execution.copies import inheritance
from pytest_raceprobe.execution.in_process import Ending, InProcess
from pytest_raceprobe.execution.live import Trial
from pytest_raceprobe.execution.subject import Copyable, Subject
from pytest_raceprobe.execution.time_limit import FIRST_LIMIT, TimeLimit
from pytest_raceprobe.processes import forking, shutdown
from pytest_raceprobe.processes.warm import fork_server
from pytest_raceprobe.processes.warm.launching import Offer
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.system.unpatched import os

# For exit handlers. After a failure they may be waiting for a thread that is stuck.
_EXIT_SECONDS, _EXIT_SECONDS_AFTER_FAILURE = 60.0, 5.0


@dataclass(frozen=True)
class Job:
    """One copy's runs, and all that has changed in pytest since the snapshot and bears on them."""

    plans: Sequence[dict[str, Any]]  # it stops at the first that doesn't pass
    last_epoch: int
    is_counted: bool
    limit: TimeLimit
    offer: Offer | None
    servers: Sequence[ForkServer]
    briefing: Any
    reply_to: str  # a path


@dataclass(frozen=True)
class Reply:
    """How the last of those runs ended, and what later copies needn't work out again."""

    ending: Ending
    left: Any = None  # by `Copyable.leave_copy`
    known_hangs: Mapping[str, bool] = field(default_factory=dict)
    functions: bytes = b""
    imports: Sequence[str] = ()
    servers: Sequence[tuple[Mapping[str, str], Mapping[str, str]]] = ()


class Copy:
    """Made in pytest before the snapshot, and called once in each copy."""

    def __init__(
        self, workspace: Workspace, subject: Subject, test: Copyable, diagnostician: Diagnostician
    ) -> None:
        self._workspace, self._subject, self._test = workspace, subject, test
        self._diagnostician = diagnostician

    def __call__(self, job: Job, tracker: list[int]) -> None:
        self._job, self._pid = job, os.getpid()
        self._functions_known, self._modules_known = functions.count(), len(sys.modules)
        inheritance.in_copy(tracker)
        fork_server.borrow(job.servers)
        self._workspace.epoch = job.last_epoch
        self._workspace.claim_signals()
        shutdown.install()
        self._test.enter_copy(job.briefing)
        trials = InProcess(
            self._workspace, self._subject, job.limit, self._diagnostician, self._wedged
        )
        for plan in job.plans:
            seed = plan["conditions"].get("random_seed")
            if seed is not None and not plan["keeps_seeds"]:
                inheritance.seed_private_generators(seed)
            trial, ending = trials.run(
                self._subject.body, plan, job.offer, is_counted=job.is_counted
            )
            if os.getpid() != self._pid:
                return  # a child that the test forked has come back here
            if plan is job.plans[-1] or ending.has_failed or ending.result.is_cut_short:
                break
            trials.clean_up(trial, ending)
        trials.let_go(trial)
        self._finish(ending, is_torn_down=ending.result.interrupt is None)

    def _wedged(self, trial: Trial, ending: Ending) -> NoReturn:
        """The test's own thread is stuck for good, so this one does what is left."""
        try:
            self._workspace.shared.close_trial()
            self._finish(ending, is_torn_down=False)
        finally:
            os._exit(0)

    def _finish(self, ending: Ending, *, is_torn_down: bool) -> None:
        job, alarm = self._job, self._workspace.alarm
        added = max(0, len(sys.modules) - self._modules_known)
        reply = Reply(
            ending,
            self._test.leave_copy(),
            job.limit.known_hangs,
            functions.export(self._functions_known),
            list(itertools.islice(reversed(sys.modules.copy()), added))[::-1] if added else (),
            fork_server.started_here(),
        )
        with BufferedWriter(FileIO(job.reply_to, "w")) as file:
            file.write(cloudpickle.dumps(reply))
        seconds = _EXIT_SECONDS_AFTER_FAILURE if ending.has_failed else _EXIT_SECONDS
        if not is_torn_down:
            alarm.end_copy_after(job.limit.seconds if ending.has_failed else FIRST_LIMIT)
            with contextlib.suppress(Exception):
                self._test.tear_down_copy()
        alarm.end_copy_after(seconds)
        fork_server.stop()
        inheritance.run_exit_handlers()
        forking.flush()
