"""A process apart: it keeps each trial's time, and cleans up after a pytest that has died.

It also follows a trial's native threads, which only another process can.
"""

import contextlib
import importlib.util
import shutil
import sys
from io import FileIO

from pytest_raceprobe.agent.session.postmortem import STACK_SIGNAL
from pytest_raceprobe.agent.session.shared_state import CREDIT, EPOCH, STOPPED_UNTIL, SharedState
from pytest_raceprobe.processes import by_id, long_output, stuck_report, waits
from pytest_raceprobe.processes.alarm import (
    EXIT_SIGNAL,
    INTERRUPT_SIGNAL,
    NUDGE_SIGNAL,
    Alarm,
    limit_clock,
)
from pytest_raceprobe.processes.native.requests import Requests
from pytest_raceprobe.processes.own_psutil import psutil
from pytest_raceprobe.system import kernel
from pytest_raceprobe.system.clock import now
from pytest_raceprobe.system.source import PACKAGE_DIR
from pytest_raceprobe.system.unpatched import os, time

OWN_DUMP = "supervisor.dump"
ISOLATE_ADVICE = (
    "Run it with isolate=True (--race-isolate): each trial then has a process of its own, "
    "and a hang like this costs one trial"
)

_POLL_SECONDS = 0.05
# A shorter wait may be one round of a loop that polls for ever.
_POLLING_SECONDS = 0.25
# A main thread that runs Python answers the alarm well within this.
_ANSWER_SECONDS = 0.3
# Past the last of its time: until one that's busy in native code is broken into, and given up on.
_BREAK_IN_SECONDS, _GIVE_UP_SECONDS = 4.0, 10.0
# A trial is looked at for a deadlock this often, and pytest is told once so many looks agree.
_LOOK_SECONDS, _AGREEING_LOOKS = 0.3, 4
# It forks at once, so that a test which looks at pytest's children finds none of ours. A session of
# its own keeps signals to pytest's group from it. conda's and uv's posix_spawn can't make one.
_PROGRAM = """
import os, sys
os.setsid()
if pid := os.fork():
    with open(sys.argv[3] + "/janitor", "w") as file:
        file.write(str(pid))
    os._exit(0)
os.closerange(3, 4096)
sys.path[:0] = sys.argv[4:]
from pytest_raceprobe.processes.janitor import serve
serve(*map(int, sys.argv[1:3]), sys.argv[3])
"""
# How execnet starts a worker, which takes over five seconds to notice that its controller died.
_WORKER_BOOT = "exec(eval(sys.stdin.readline()))"


class Janitor:
    """pytest's handle on the janitor's process."""

    def __init__(self, root: str) -> None:
        found = importlib.util.find_spec("psutil")
        assert found is not None
        homes = [os.path.dirname(os.path.dirname(str(one))) for one in (PACKAGE_DIR, found.origin)]
        controller = os.getppid() if any(_WORKER_BOOT in word for word in sys.orig_argv) else 0
        arguments = [str(os.getpid()), str(controller), root, *homes]
        starter = os.posix_spawn(
            sys.executable,
            [sys.executable, "-I", "-S", "-c", _PROGRAM, *arguments],
            os.environ,
            file_actions=[(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1)],
        )
        with contextlib.suppress(ChildProcessError):  # the program reaps all children itself
            os.waitpid(starter, 0)
        with FileIO(f"{root}/janitor") as file:
            self.pid = int(file.readall())
        self._process = psutil.Process(self.pid)

    def dismiss(self) -> None:
        by_id.kill([self._process])
        # As pid 1 or a subreaper, pytest has become its parent after all.
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self.pid, os.WNOHANG)


def serve(owner_pid: int, controller_pid: int, root: str) -> None:
    with contextlib.suppress(psutil.Error, OSError):
        owner = psutil.Process(owner_pid)
        timekeeper, requests = _Timekeeper(owner, root), Requests(root)
        while by_id.is_running(owner):
            if controller_pid and owner.ppid() != controller_pid:
                controller_pid = 0
                owner.terminate()
            long_output.free_the_middle(root, owner_pid)
            seconds = _POLL_SECONDS
            with contextlib.suppress(psutil.Error):  # a copy has just ended
                seconds = timekeeper.check()
            requests.serve_for(seconds)
    by_id.sweep(root)
    time.sleep(0.3)  # a child that was just starting has registered by now
    by_id.sweep(root)
    shutil.rmtree(root, ignore_errors=True)


class _Timekeeper:
    """Rings the alarm, and goes further for as long as nobody answers by moving it.

    It rings in the process that supervises the trial: pytest, or a copy of it.
    """

    def __init__(self, owner: psutil.Process, root: str) -> None:
        self._owner, self._shared, self._alarm = owner, SharedState(root), Alarm(root)
        self._pytest = owner
        self._epoch, self._next_look, self._stuck_looks = 0, 0.0, 0
        self._checked = now()
        self._rung_for = self._rung_at = self._spared_for = self._first_wait_ends = 0.0
        self._has_nudged = False
        self._switches = -1

    def check(self) -> float:
        """Returns the time until the next check."""
        shared, due = self._shared, self._alarm.due
        earlier, self._checked = self._checked, now()
        if not due or shared.times[STOPPED_UNTIL] > now():
            return _POLL_SECONDS
        if shared.supervisor() != self._owner.pid:
            self._owner = psutil.Process(shared.supervisor())
        owner = self._owner
        if self._pytest.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            shared.times[CREDIT] += self._checked - earlier  # Ctrl-Z is no hang
            return _POLL_SECONDS
        clock = limit_clock(shared)
        if clock < due:
            if self._alarm.is_learned and self._seems_stuck():
                self._alarm.seems_stuck = True
                owner.send_signal(INTERRUPT_SIGNAL)
            return min(_POLL_SECONDS, due - clock + 0.001)
        if due != self._rung_for:
            if self._sleeps_at_most(self._alarm.last - clock):
                return _POLL_SECONDS
            self._rung_for, self._rung_at, self._has_nudged = due, clock, False
            self._switches = -1
            owner.send_signal(INTERRUPT_SIGNAL)
        elif clock > self._rung_at + _ANSWER_SECONDS:
            self._insist(clock - max(self._alarm.last, self._rung_at))
        return _POLL_SECONDS

    def _seems_stuck(self) -> bool:
        """We look from outside, so that a trial which is only waiting never gets our signal."""
        epoch = self._shared.counters[EPOCH]
        if epoch != self._epoch:
            self._epoch, self._next_look, self._stuck_looks = epoch, now() + _LOOK_SECONDS, 0
        if now() < self._next_look:
            return False
        self._next_look = now() + _LOOK_SECONDS
        is_stuck = False
        with contextlib.suppress(ValueError, EOFError, TypeError):  # the next plan is half written
            is_stuck = waits.of_trial(self._shared).are_deadlocked(at_most=waits.Waker.UNSEEN)
        self._stuck_looks = self._stuck_looks + 1 if is_stuck else 0
        return self._stuck_looks == _AGREEING_LOOKS

    def _sleeps_at_most(self, most: float) -> bool:
        """Whether the main thread is in a long timed wait, which our signal might cut short."""
        main = kernel.thread(self._owner.pid, self._owner.pid)
        if main is None or not self._alarm.is_learned:
            return False
        if self._spared_for != self._alarm.due:
            self._spared_for, self._first_wait_ends = self._alarm.due, main.wakes_at
        # The kernel shows the length of a `poll`, and not what is left of it, so a loop of them
        # would be spared for ever. Unlike a native sleep, one that is cut short is made again.
        wakes_at = main.wakes_at if main.is_sleep else min(main.wakes_at, self._first_wait_ends)
        return _POLLING_SECONDS < wakes_at - now() < most

    def _insist(self, overdue: float) -> None:
        if overdue > _GIVE_UP_SECONDS and self._owner == self._pytest:  # which ends a copy itself
            self._give_up()
        # Python run from a C handler is safe in a blocked thread. In a busy one it's a last resort.
        elif not self._has_nudged and (self._is_blocked() or overdue > _BREAK_IN_SECONDS):
            self._has_nudged = True
            self._owner.send_signal(NUDGE_SIGNAL)

    def _is_blocked(self) -> bool:
        """Whether the main thread has slept since the last call."""
        earlier, self._switches = self._switches, sum(self._owner.num_ctx_switches())
        return earlier == self._switches and self._owner.status() == psutil.STATUS_SLEEPING

    def _give_up(self) -> None:
        from pytest_raceprobe.diagnose import stacks  # here, since nearly no run gets this far

        try:
            self._owner.send_signal(STACK_SIGNAL)
            time.sleep(0.3)
            with open(f"{self._shared.root}/{OWN_DUMP}", errors="replace") as dump:
                threads = [
                    stacks.format_frames(one.frames) for one in stacks.parse_dump(dump.read())
                ]
            shown = "".join("\n".join(["A thread was at:", *one, ""]) for one in threads if one)
            stuck_report.execute(self._shared.root, shown)
            print(
                "\nraceprobe: a trial hangs in native code that holds the GIL, so this run can't "
                f"go on.\n\n{shown}\n{ISOLATE_ADVICE}.",
                file=sys.stderr,
                flush=True,
            )
        finally:
            self._owner.send_signal(EXIT_SIGNAL) if self._owner.pid == 1 else self._owner.kill()
