"""Runs a trial in a fork, so that a crash or a deadlock takes only that process with it."""

import contextlib
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from io import BufferedWriter, FileIO
from typing import NoReturn, TypeVar

import cloudpickle

from pytest_raceprobe.agent import unpatched
from pytest_raceprobe.agent.shared_state import now
from pytest_raceprobe.diagnose.evidence import Incident
from pytest_raceprobe.diagnose.stacks import signal_name
from pytest_raceprobe.diagnose.symptom import Failure
from pytest_raceprobe.execution import forking
from pytest_raceprobe.execution.live import Trial
from pytest_raceprobe.ranks import group

T = TypeVar("T")


def run_in_fork(trial: Trial, work: Callable[[], T]) -> tuple[T | None, Failure | None]:
    """What `work` returned, or else how its process died."""
    # A file and not a pipe, which the trial's own children would hold open.
    path = trial.workspace.scratch("isolated-result")
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    trial.probe.forking[threading.get_ident()] = ("main", True)
    pid = forking.fork()
    if pid == 0:
        _child(trial, work, path)
    code = -signal.SIGKILL
    try:
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except BaseException:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        if trial.hang is None:
            raise
    with contextlib.suppress(FileNotFoundError):
        try:
            with FileIO(path) as file:
                return pickle.loads(file.readall()), None
        finally:
            unpatched.os.unlink(path)
    origin, name = ("crash", signal_name(-code)) if code < 0 else ("exit", f"os._exit({code})")
    death = Incident(origin, "main", name, time=now(), pid=pid)
    return None, Failure(death, rank_pids=[pid])


def _child(trial: Trial, work: Callable[[], object], path: str) -> NoReturn:
    status = 1
    try:
        group.limit_threads()
        trial.probe.at_work = True
        returned = work()
        trial.probe.at_work = False
        if os.getpid() == trial.probe.pid:
            with BufferedWriter(FileIO(f"{path}.part", "w")) as file:
                cloudpickle.dump(returned, file)
            unpatched.os.rename(f"{path}.part", path)
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        status = 0
    except KeyboardInterrupt:
        pass  # the parent has had it too
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)  # never back into pytest, which would go on to run the other tests
