"""Finds the processes that trials started, and ends them. Always by id, never by name."""

import contextlib
import signal
from collections.abc import Collection, Iterable
from stat import S_IRUSR, S_IWUSR

from pytest_raceprobe.agent.session.environ import VARIABLE
from pytest_raceprobe.model.address import parse
from pytest_raceprobe.processes.own_psutil import psutil
from pytest_raceprobe.system import marking
from pytest_raceprobe.system.clock import now
from pytest_raceprobe.system.unpatched import os, time

_CLOCK_SLACK_SECONDS = 2.0
_DEATH_WAIT_SECONDS = 5.0
_EXEC_SECONDS = 0.2
_TRACKER = ".resource_tracker import main"  # multiprocessing's, or a library's copy of it
_HELPERS = (_TRACKER, "multiprocessing.forkserver", "torch_shm_manager")


def is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def has_pid(pid: int) -> bool:
    try:
        return is_running(psutil.Process(pid))
    except psutil.Error:
        return False


def is_helper(process: psutil.Process, kinds: Collection[str] = _HELPERS) -> bool:
    """A server that outlives whichever test first needed it, and ends with its parent."""
    try:
        return any(helper in word for word in process.cmdline() for helper in kinds)
    except psutil.Error:
        return False


def is_tracker(process: psutil.Process) -> bool:
    return is_helper(process, [_TRACKER])


def has_lifeline(pid: int) -> bool:
    """Whether it reads a pipe that we hold open, as a library's server does to end when we do."""
    return bool((pipes(pid, S_IRUSR) - pipes(pid, S_IWUSR)) & pipes(os.getpid(), S_IWUSR))


def pipes(pid: int, mode: int = S_IRUSR | S_IWUSR) -> set[str]:
    found = set()
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if os.lstat(f"/proc/{pid}/fd/{fd}").st_mode & mode:
                    found.add(os.readlink(f"/proc/{pid}/fd/{fd}"))
    return {target for target in found if target.startswith("pipe:")}


def registered(root: str, names: Iterable[str]) -> set[psutil.Process]:
    """The other running processes behind files called EPOCH-PID-*, unless a stranger has the id."""
    found = set()
    for name in names:
        with contextlib.suppress(psutil.Error, OSError, ValueError, IndexError):
            process = psutil.Process(int(name.split("-")[1]))
            written = os.stat(f"{root}/{name}").st_mtime
            is_same = process.create_time() <= written + _CLOCK_SLACK_SECONDS
            # The children of a forkserver have its command line.
            if is_same and is_running(process) and not is_tracker(process):
                found.add(process)
    return {process for process in found if process.pid != os.getpid()}


def marked(root: str, pids: Iterable[int], epoch: int | None = None) -> set[psutil.Process]:
    """Those that carry a trial's mark, whoever their parent is by now. Never this process."""
    found = set()
    deadline = now() + _EXEC_SECONDS
    for pid in set(pids) - {os.getpid()}:
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            # It has no environment and no command line for a moment in the middle of an exec.
            while not process.cmdline() and _is_busy(process) and now() < deadline:
                time.sleep(0.001)
            is_ours = marking.is_marked(pid, root, epoch) or _has_address(process, root, epoch)
            if is_ours and is_running(process) and not is_helper(process):
                found.add(process)
    return found


def _has_address(process: psutil.Process, root: str, epoch: int | None) -> bool:
    """The only mark where the system refuses the other."""
    address = parse(process.environ().get(VARIABLE, ""))
    return address is not None and address.root == root and epoch in (None, address.epoch)


def _is_busy(process: psutil.Process) -> bool:
    return process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)


def with_descendants(processes: Collection[psutil.Process]) -> set[psutil.Process]:
    family = set(processes)
    if family:
        children: dict[int, list[psutil.Process]] = {}
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                children.setdefault(process.ppid(), []).append(process)
        waiting = list(family)
        while waiting:
            born = children.pop(waiting.pop().pid, [])
            family.update(born)
            waiting += born
    return family


def kill(processes: Collection[psutil.Process]) -> None:
    """SIGKILL at once: a process that hangs, is stopped or ignores SIGTERM heeds nothing else."""
    # A resource tracker ends by itself once its clients have, and unlinks what they leave.
    doomed = {one for one in with_descendants(processes) if one in processes or not is_helper(one)}
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            process.send_signal(signal.SIGKILL)
    wait_gone(doomed, _DEATH_WAIT_SECONDS)


def wait_gone(processes: Collection[psutil.Process], seconds: float) -> set[psutil.Process]:
    """Those still running after that. Reaps none, since that would rob their owners."""
    deadline = now() + seconds
    while (running := set(filter(is_running, processes))) and now() < deadline:
        time.sleep(0.002)
    return running


def sweep(root: str) -> None:
    """End all that any trial of this run started."""
    for _ in range(5):  # one may have been forking as it was killed
        names = os.listdir(root) if os.path.isdir(root) else []
        found = registered(root, names) | marked(root, psutil.pids())
        if not found:
            return
        kill(found)
