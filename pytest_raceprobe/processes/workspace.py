"""What all the trials of one process share: a private folder, the shared state and the janitor."""

import contextlib
import errno
import gc
import shutil
import sys
import tempfile
from collections.abc import Callable, Container, Iterable, Mapping
from io import FileIO
from types import FrameType
from typing import Any

from pytest_raceprobe.agent.session import postmortem
from pytest_raceprobe.agent.session.shared_state import SharedState
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.processes import by_id, handlers
from pytest_raceprobe.processes.alarm import EXIT_SIGNAL, INTERRUPT_SIGNAL, NUDGE_SIGNAL, Alarm
from pytest_raceprobe.processes.janitor import OWN_DUMP, Janitor
from pytest_raceprobe.processes.own_psutil import psutil
from pytest_raceprobe.system.patches import Patches
from pytest_raceprobe.system.unpatched import os, thread

_MOST_SPARED = 64
_FINALIZERS_JOIN_SECONDS = 0.1
# With less than this left, the next few processes of a trial may find no room for their logs.
_LEAST_ROOM = 256 << 10
# LLVM's OpenMP, which conda's torch uses, leaves it behind in each process that ends by os._exit.
_OPENMP_FILE = "/dev/shm/__KMP_REGISTERED_LIB_{pid}_{uid}"


class Workspace:
    """Made for the first test that needs it, and closed with the run."""

    def __init__(self) -> None:
        self.root = _make_folder()
        self.epoch = 0  # of the latest trial
        self._spared: set[psutil.Process] = set()
        self._kept: set[int] = set()
        # Older than the trial, and nothing could start them again, so a hang doesn't end them.
        self.irreplaceable: set[int] = set()
        self._seen_pids = set(psutil.pids())
        self._grace = 0.1
        self.on_alarm: Callable[[FrameType | None], None] | None = None
        self._is_nudged = False
        try:
            os.mkdir(f"{self.root}/scratch")
            self.alarm = Alarm(self.root, create=True)
            self.shared = SharedState(self.root, create=True)
            self._take_up_room()
            self.check_room()
            postmortem.dump_to(f"{self.root}/{OWN_DUMP}", crashes=False)
            self._janitor = Janitor(self.root)
        except (OSError, UsageError) as error:
            shutil.rmtree(self.root, ignore_errors=True)
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise _no_room(os.path.dirname(self.root), "is full") from None
            raise
        self.claim_signals()

    def claim_signals(self) -> None:
        """At first, and again in a copy of this process, since a fork gives them up."""
        handlers.claim(INTERRUPT_SIGNAL, self._on_interrupt, keep_open=True)
        handlers.claim(NUDGE_SIGNAL, handlers.C_HANDLER(self._on_nudge), keep_open=True)
        if os.getpid() == 1:
            handlers.claim(EXIT_SIGNAL, handlers.libc._exit, keep_open=True)

    def close(self) -> None:
        try:
            by_id.sweep(self.root)
            for process in self._spared:
                reap(process.pid, None)
        finally:
            postmortem.stop_dumping()
            self._janitor.dismiss()
            for number in (INTERRUPT_SIGNAL, NUDGE_SIGNAL, EXIT_SIGNAL):
                if handlers.is_main_thread():
                    handlers.release(number)
            shutil.rmtree(self.root, ignore_errors=True)

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        # Python runs a pending handler as soon as the C handler calls into it.
        is_in_c = self._is_nudged or (frame and frame.f_code is self._on_nudge.__code__)
        if self.on_alarm is not None and not is_in_c:
            self.on_alarm(frame)

    def _on_nudge(self, number: int) -> None:
        self._is_nudged = True
        try:
            with contextlib.suppress(BaseException):  # there's no caller to take it
                if self.on_alarm is not None:
                    self.on_alarm(None)
        finally:
            self._is_nudged = False

    def _take_up_room(self) -> None:
        """To touch a hole in a mapped file, once the disk is full, is to die of SIGBUS."""
        for name in os.listdir(self.root) if hasattr(os, "posix_fallocate") else ():
            if name != "scratch":
                with FileIO(f"{self.root}/{name}", "r+") as file:
                    os.posix_fallocate(file.fileno(), 0, os.fstat(file.fileno()).st_size or 1)

    def check_room(self) -> None:
        disk = os.statvfs(self.root)
        free = disk.f_bavail if os.geteuid() else disk.f_bfree
        if disk.f_blocks and free * disk.f_frsize < _LEAST_ROOM:
            raise _no_room(os.path.dirname(self.root), "is full")

    def next_epoch(self) -> int:
        self.epoch += 1
        return self.epoch

    def scratch(self, name: str) -> str:
        """A path in a folder of its own, since the names of files in the root stand for pids."""
        return f"{self.root}/scratch/{name}"

    def files(self, epoch: int) -> list[str]:
        prefix = f"{epoch}-"
        return sorted(name for name in os.listdir(self.root) if name.startswith(prefix))

    def remove_files(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                os.unlink(f"{self.root}/{name}")

    def clear(self, epoch: int) -> None:
        """Remove what one trial's processes wrote."""
        names = self.files(epoch)
        self.remove_files(names)
        for pid in {int(name.split("-")[1]) for name in names} - self._kept:
            with contextlib.suppress(OSError):
                os.unlink(_OPENMP_FILE.format(pid=pid, uid=os.getuid()))

    def running(self, epoch: int, pids: set[int] | None = None) -> set[psutil.Process]:
        """The processes of one trial. `pids` are all of this host's, if they were just listed."""
        pids = set(psutil.pids()) if pids is None else pids
        names = [name for name in self.files(epoch) if int(name.split("-")[1]) in pids]
        marked = by_id.marked(self.root, pids - self._seen_pids, epoch)
        return by_id.registered(self.root, names) | marked

    def keep(self, pid: int) -> None:
        """Let a process outlive its trial, but not the run."""
        self._kept.add(pid)
        self._register(pid)

    def is_ours(self, pid: int) -> bool:
        """Whether that process is here for our sake, and not the test's."""
        return pid in self._kept or pid == self._janitor.pid

    def release(self, pid: int) -> None:
        self._kept.discard(pid)
        self.remove_files([f"0-{pid}-0.pid"])

    def _register(self, pid: int) -> None:
        os.close(os.open(f"{self.root}/0-{pid}-0.pid", os.O_CREAT, 0o600))

    def has_only_kept_processes(self, epoch: int) -> bool:
        pids = {int(name.split("-")[1]) for name in self.files(epoch)}
        return bool(pids) and pids <= self._kept

    def end_leftovers(
        self,
        epoch: int,
        handles: Mapping[int, Callable[[], Any]],
        *,
        spare: bool,
        unwanted: Container[int] = (),
    ) -> tuple[set[int], set[int]]:
        """The ids of the processes that the trial left: those ended, and those spared.

        One is spared if the program still holds its handle, as it does for a pool made on first
        use, or a pipe that it reads. Ending that one would make every later trial of a correct
        test fail.
        """
        if self.has_only_kept_processes(epoch):
            return set(), set()
        current = set(psutil.pids())
        left = self.running(epoch, current)
        self._seen_pids = current
        kept = {process for process in left if process.pid in self._kept}
        left -= by_id.with_descendants(kept) if left > kept else kept
        if not left:
            return set(), set()
        left = by_id.wait_gone(left, self._grace if spare else 0)
        # One that has just gone may have left a child behind, as a daemon's first fork does.
        left |= by_id.marked(self.root, set(psutil.pids()) - current, epoch)
        if not left:
            return set(), set()
        self._grace = 0.02  # they weren't just about to exit, so don't wait as long next time
        self._spared = set(filter(by_id.is_running, self._spared))
        spared: set[psutil.Process] = set()
        if spare and len(self._spared) < _MOST_SPARED:
            held = _still_held({one.pid: handles[one.pid] for one in left if one.pid in handles})
            held |= {o.pid for o in left if o.pid not in handles and by_id.has_lifeline(o.pid)}
            wanted = {one for one in left if one.pid in held and one.pid not in unwanted}
            spared = by_id.with_descendants(wanted)
        for process in spared:
            self._register(process.pid)
        self._spared |= spared
        by_id.kill(left - spared)
        for process in left - spared:
            reap(process.pid, handles[process.pid]() if process.pid in handles else None)
        return {one.pid for one in left - spared}, {one.pid for one in spared}


def _make_folder() -> str:
    """Not by `tempfile.mkdtemp`, which may be looking at a fake file system."""
    parent = os.environ.get("TMPDIR", "/tmp")
    with contextlib.suppress(OSError):  # it found none that it could write to
        parent = tempfile.gettempdir()
    root = f"{os.path.realpath(parent)}/raceprobe-{os.urandom(4).hex()}"
    try:
        os.mkdir(root, 0o700)
    except OSError as error:
        raise _no_room(parent, f"can't be written ({error.strerror})") from None
    return root


def _no_room(folder: str, trouble: str) -> UsageError:
    return UsageError(
        f"the temporary folder {folder} {trouble}, so trials can't be recorded. "
        "Make room there, or set TMPDIR to another folder"
    )


def _still_held(handles: Mapping[int, Callable[[], Any]]) -> set[int]:
    if not handles:
        return set()
    # These lists hold every child that's running, wanted or not.
    children: set[Any] = getattr(sys.modules.get("multiprocessing.process"), "_children", set())
    abandoned = getattr(sys.modules.get("subprocess"), "_active", None) or []
    listed = [pid for pid, handle in handles.items() if handle() in children]
    children.difference_update(handles[pid]() for pid in listed)
    _collect_garbage()
    held = {pid for pid, handle in handles.items() if handle() not in (None, *abandoned)}
    children.update(handles[pid]() for pid in listed if pid in held)
    return held


def _collect_garbage() -> None:
    """A finalizer that joins a worker may find its queues finalized already, and wait in vain."""

    def join_briefly(join: Callable[..., None], process: Any, timeout: float | None = None) -> None:
        if thread.get_ident() != collecting:
            return join(process, timeout)
        join(process, _FINALIZERS_JOIN_SECONDS)
        process.kill()
        return join(process, timeout)

    patches, collecting = Patches(), thread.get_ident()
    if (module := sys.modules.get("multiprocessing.process")) is not None:
        patches.wrap(module.BaseProcess, "join", join_briefly)
    try:
        gc.collect()
    finally:
        patches.undo()


def reap(pid: int, handle: Any) -> None:
    """Through its handle if there is one, or that would never learn that the process is gone."""
    with contextlib.suppress(OSError, ValueError, AssertionError):
        if handle is None:
            os.waitpid(pid, os.WNOHANG)
        elif hasattr(handle, "join"):
            handle.join(1)
        else:
            handle.poll()
