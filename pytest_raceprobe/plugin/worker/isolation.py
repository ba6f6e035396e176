"""Runs a trial in a fork, so that a crash or a deadlock takes only that process with it."""

import contextlib
import threading
from collections.abc import Callable

from pytest_raceprobe.diagnose.symptom import Failure
from pytest_raceprobe.execution.live import Trial
from pytest_raceprobe.plugin.worker import item_worker, mailbox
from pytest_raceprobe.plugin.worker.item_worker import Reply
from pytest_raceprobe.processes.child import Child
from pytest_raceprobe.ranks import group
from pytest_raceprobe.system import unpatched


def run_in_fork(trial: Trial, run: Callable[[], Reply], *, expected: bool) -> Reply | Failure:
    """Return the fork's reply, or else how it died. `expected` is whether it may fail."""
    path = trial.workspace.scratch("isolated-result")

    def work() -> None:
        group.limit_threads()
        packed = item_worker.answer(run)
        item_worker.save_coverage()
        mailbox.post(path, packed)

    trial.probe.forking[threading.get_ident()] = ("main", True)
    with Child.fork(work) as child:
        try:
            child.wait()
        except BaseException:
            if trial.hang is None:
                raise
    with contextlib.suppress(FileNotFoundError):
        packed = mailbox.read(path)
        unpatched.os.unlink(path)
        return item_worker.unpack(packed)
    return item_worker.death("main", child.pid, child.wait(), expected=expected)
