"""Follows the threads of one trial's processes, and tells `Holder` of the native ones' moments.

Python's threads stop only for a signal, and to start another thread. Native ones stop at each
system call. Nothing here lets a thread go at the end: see `system.ptrace`.
"""

import contextlib
import signal
from dataclasses import dataclass
from marshal import loads

from pytest_raceprobe.agent.pausing import native
from pytest_raceprobe.agent.session.shared_state import EPOCH, SharedState
from pytest_raceprobe.model.sites import UNNAMED
from pytest_raceprobe.model.trace import STRAND_BITS
from pytest_raceprobe.processes.native import moments
from pytest_raceprobe.processes.native.holder import Holder, NativeThread
from pytest_raceprobe.system import kernel, ptrace
from pytest_raceprobe.system.unpatched import os

_POLL_SECONDS = 0.005
_JOB_CONTROL = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_SPINS_TO_PARK = 8


@dataclass
class _Thread:
    """One that is followed."""

    pid: int
    is_native: bool
    process_title: bytes  # which is its name too, until it gives itself one
    strand: int
    is_new: bool
    call: ptrace.Call | None = None  # that it's in
    is_woken_natively: bool = False  # by another native thread, during that call
    spins: int = 0  # calls in a row that `may_be_spin`
    latest: NativeThread | None = None


def follow(root: str) -> None:
    """Serve the running trial until it's over."""
    shared = SharedState(root)
    epoch = shared.counters[EPOCH]
    try:
        plan = shared.plan()
        is_wanted = plan["follows_native"] and epoch and shared.counters[EPOCH] == epoch
        holder = Holder(shared, plan) if is_wanted else None
    except (OSError, ValueError, EOFError, TypeError):
        return  # the trial is over, and the next one's plan is half written
    if holder is not None and holder.epoch == epoch:
        _Tracer(shared, holder).run()


class _Tracer:
    """The thread that has seized all of the trial's."""

    def __init__(self, shared: SharedState, holder: Holder) -> None:
        self._shared, self._holder = shared, holder
        self._threads: dict[int, _Thread] = {}
        self._processes: dict[int, str] = {}
        self._unclaimed: dict[int, int] = {}  # new threads whose starter has yet to stop for them
        self._strands = 0

    def run(self) -> None:
        while self._holder.is_current():
            for tid in self._holder.released():
                self._resume(tid)
            if (stop := ptrace.next_stop()) is not None:
                with contextlib.suppress(ProcessLookupError):  # it has been killed meanwhile
                    self._on_stop(*stop)
                if native.REQUEST_SIGNAL not in signal.sigpending():
                    continue
            sent = signal.sigtimedwait({signal.SIGCHLD, native.REQUEST_SIGNAL}, _POLL_SECONDS)
            if sent is not None and sent.si_signo == native.REQUEST_SIGNAL:
                with contextlib.suppress(OSError, EOFError):  # the trial is being cleared away
                    self._answer_requests()

    def _answer_requests(self) -> None:
        root = self._shared.root
        for name in os.listdir(root):
            if name.startswith(f"{self._holder.epoch}-") and name.endswith(native.REQUEST_ENDING):
                pid = int(name.split("-")[1])
                self._processes[pid], native_ids = loads(kernel.read(f"{root}/{name}", 1 << 20))
                self._seize(pid, native_ids)
                os.unlink(f"{root}/{name}")

    def _seize(self, pid: int, native_ids: set[int]) -> None:
        if not moments.ARE_KNOWN:
            self._holder.give_up(f"raceprobe doesn't know the system calls of {os.uname().machine}")
            return
        for tid in kernel.thread_ids(pid):
            try:
                if tid not in self._threads:
                    ptrace.seize(tid)
                    self._add(tid, pid, is_native=tid in native_ids)
                    if tid in native_ids:
                        ptrace.interrupt(tid)
            except OSError as error:
                if tid == pid and not isinstance(error, ProcessLookupError):
                    self._holder.give_up(_why_refused(pid))
                    return

    def _add(self, tid: int, pid: int, *, is_native: bool, is_new: bool = False) -> None:
        self._strands += 1
        strand = (pid + 1 << STRAND_BITS) - self._strands  # Python's are counted from the other end
        self._threads[tid] = _Thread(pid, is_native, kernel.thread_name(pid, pid), strand, is_new)

    def _on_stop(self, tid: int, status: int) -> None:
        thread = self._threads.get(tid)
        if not os.WIFSTOPPED(status):
            self._unclaimed.pop(tid, None)
            if self._threads.pop(tid, None) and thread and thread.latest:
                self._holder.note(thread.latest, "end", is_new_work=False)
            return
        if thread is None:
            self._unclaimed[tid] = status
            return
        number, event = os.WSTOPSIG(status), status >> 16
        if number == ptrace.AT_CALL:
            if not self._is_held_at_call(tid, thread):
                self._resume(tid)
        elif event == ptrace.PLAIN_STOP and number in _JOB_CONTROL:
            ptrace.leave_stopped(tid)
        elif event == ptrace.NEW_THREAD:
            new = ptrace.new_thread(tid)
            is_in_process = new in kernel.thread_ids(thread.pid)
            is_native = is_in_process and not self._shared.is_starter(tid)
            self._add(new, thread.pid, is_native=is_native, is_new=True)
            self._resume(tid)
            if new in self._unclaimed:
                self._on_stop(new, self._unclaimed.pop(new))
        elif thread.is_new and thread.is_native and event == ptrace.PLAIN_STOP:
            thread.is_new = False
            if not self._is_held(tid, thread, "start", is_new_work=True):
                self._resume(tid)
        else:
            self._resume(tid, 0 if event else number)

    def _resume(self, tid: int, number: int = 0) -> None:
        if (thread := self._threads.get(tid)) is not None:
            with contextlib.suppress(ProcessLookupError):
                ptrace.resume(tid, stops_at_calls=thread.is_native, signal=number)

    def _is_held_at_call(self, tid: int, thread: _Thread) -> bool:
        try:
            seen = ptrace.call_or_result(tid)
        except ProcessLookupError:
            raise
        except OSError:
            thread.is_native = False
            self._holder.give_up("that needs Linux 5.3")
            return False
        if isinstance(seen, ptrace.Call):
            thread.call, thread.is_woken_natively = seen, False
            if moments.is_wake(seen):
                self._note_wake(thread.pid, moments.futex_of(seen))
            return False
        call, thread.call = thread.call, None
        if call is None or seen is None or self._shared.is_gil(thread.pid, moments.futex_of(call)):
            return False
        thread.spins = thread.spins + 1 if moments.may_be_spin(call, seen) else 0
        if thread.spins > 1:
            return thread.spins % _SPINS_TO_PARK == 0 and self._holder.parks(tid)
        if (moment := moments.after(call, seen, tid)) is None:
            return False
        is_called = moment == "woken" and moments.futex_of(call) and not thread.is_woken_natively
        return self._is_held(tid, thread, moment, is_new_work=moment == "start" or bool(is_called))

    def _is_held(self, tid: int, thread: _Thread, moment: str, *, is_new_work: bool) -> bool:
        name = kernel.thread_name(thread.pid, tid)
        # One that has come into Python through an adapter's entry is paused there.
        if name.strip() == kernel.OUR_THREADS_NAME or self._shared.is_actor(tid):
            thread.is_native = False
            return False
        own = "" if name == thread.process_title else name.decode(errors="replace").strip()
        actor = f"{self._processes[thread.pid]}/{own or UNNAMED}"
        thread.latest = NativeThread(tid, thread.pid, actor, thread.strand)
        self._holder.note(thread.latest, moment, is_new_work=is_new_work)
        return self._holder.holds(thread.latest, moment)

    def _note_wake(self, pid: int, futex: int) -> None:
        for other in self._threads.values():
            if other.pid == pid and other.call and moments.futex_of(other.call) == futex:
                other.is_woken_natively = True


def _why_refused(pid: int) -> str:
    is_free = "TracerPid:\t0\n" in kernel.read_all(f"/proc/{pid}/status")
    return "this system forbids ptrace" if is_free else "a debugger or profiler is attached"
