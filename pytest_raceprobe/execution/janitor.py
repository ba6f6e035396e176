"""A process apart, for what the supervisor can't do once it's dead or has lost the GIL."""

import contextlib
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import time

import psutil

from pytest_raceprobe.agent.postmortem import STACK_SIGNAL
from pytest_raceprobe.agent.shared_state import ALARM, CREDIT, STOPPED_UNTIL, SharedState, now
from pytest_raceprobe.agent.source import PACKAGE_DIR
from pytest_raceprobe.execution import processes

# One that programs don't use. It raises in the main thread, to get a hung trial out of its wait.
INTERRUPT_SIGNAL: int = getattr(signal, "SIGRTMAX", signal.SIGXCPU + 2) - 2
OWN_DUMP = "supervisor.dump"
ISOLATE_ADVICE = (
    "Run it with isolate=True (--race-isolate): each trial then has a process of its own, "
    "and a hang like this costs one trial"
)

_POLL_SECONDS = 0.2
_GIVE_UP_SECONDS = 8.0
# It forks at once, so that a test which looks at pytest's children finds none of ours.
_PROGRAM = """
import os, sys
if os.fork():
    os._exit(0)
sys.path[:0] = sys.argv[5:]
from pytest_raceprobe.execution.janitor import serve
serve(*map(int, sys.argv[1:4]), sys.argv[4])
"""
# How execnet starts a worker, which takes over five seconds to notice that its controller died.
_WORKER_BOOT = "exec(eval(sys.stdin.readline()))"


class Janitor:
    def __init__(self, root: str) -> None:
        self._line, theirs = socket.socketpair()
        homes = [os.path.dirname(os.path.dirname(file)) for file in (PACKAGE_DIR, psutil.__file__)]
        controller = os.getppid() if any(_WORKER_BOOT in word for word in sys.orig_argv) else 0
        arguments = [*map(str, (theirs.fileno(), os.getpid(), controller)), root, *homes]
        with theirs:
            subprocess.run(
                [sys.executable, "-I", "-S", "-c", _PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # out of reach of a signal to pytest's process group
                check=True,
            )

    def dismiss(self) -> None:
        with self._line, contextlib.suppress(OSError):
            self._line.settimeout(10)
            self._line.sendall(b".")
            self._line.recv(1)  # ends as its process does


def serve(line: int, owner_pid: int, controller_pid: int, root: str) -> None:
    with contextlib.suppress(psutil.Error, OSError):
        owner, shared = psutil.Process(owner_pid), SharedState(root)
        # Forked children hold the line open too, so its closing can't be relied on.
        while processes.is_running(owner):
            if select.select([line], [], [], _POLL_SECONDS)[0]:
                if os.read(line, 1):
                    os._exit(0)
                break
            if controller_pid and owner.ppid() != controller_pid:
                controller_pid = 0
                owner.terminate()
            _check_alarm(owner, shared)
    processes.sweep(root)
    time.sleep(0.3)  # a child that was just starting has registered by now
    processes.sweep(root)
    shutil.rmtree(root, ignore_errors=True)


def _describe(dump: str) -> str:
    from pytest_raceprobe.diagnose import stacks  # here, since nearly no run gets this far

    threads = [stacks.test_frames(thread.frames) for thread in stacks.parse_dump(dump)]
    return "".join(
        "\n".join(["A thread was at:", *stacks.format_frames(frames), ""])
        for frames in threads
        if frames
    )


def _check_alarm(owner: psutil.Process, shared: SharedState) -> None:
    """The watchdog keeps the alarm in the future for as long as it can get the GIL."""
    alarm = shared.times[ALARM]
    if not alarm or shared.times[STOPPED_UNTIL] > now():
        return
    if owner.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
        shared.times[CREDIT] += _POLL_SECONDS * 1.1  # Ctrl-Z is no hang
        shared.times[ALARM] += _POLL_SECONDS * 1.1
    elif now() > alarm + _GIVE_UP_SECONDS:
        owner.send_signal(STACK_SIGNAL)
        time.sleep(0.3)
        with open(f"{shared.root}/{OWN_DUMP}", errors="replace") as dump:
            stacks = _describe(dump.read())
        try:
            print(
                "\nraceprobe: a trial hangs in native code that holds the GIL, so this run can't "
                f"go on.\n\n{stacks}\n{ISOLATE_ADVICE}.",
                file=sys.stderr,
                flush=True,
            )
        finally:
            owner.kill()
    elif now() > alarm:
        owner.send_signal(INTERRUPT_SIGNAL)
