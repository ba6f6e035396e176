"""This process's part in holding its native threads. The janitor does the rest, from outside."""

from __future__ import annotations

import sys
from _signal import SIGURG  # type: ignore[import-not-found]
from dataclasses import replace
from io import FileIO
from itertools import chain, starmap
from marshal import dumps

from pytest_raceprobe.agent.session.participant import Participant
from pytest_raceprobe.agent.session.shared_state import SPAWNED
from pytest_raceprobe.model import sites
from pytest_raceprobe.model.pause import Pause
from pytest_raceprobe.model.records import HasNativeThread, Unprobed
from pytest_raceprobe.system import IS_FREE_THREADED, kernel
from pytest_raceprobe.system.clock import now
from pytest_raceprobe.system.unpatched import os, time

# A request is a file, and this signal to the janitor. A process that doesn't expect it ignores it.
REQUEST_SIGNAL, REQUEST_ENDING = SIGURG, ".follow"
_ANSWER_SECONDS, _POLL_SECONDS = 5.0, 0.0005
_LONGEST_SETTLING = 0.05
_CALM_LOOKS = 2


def unprobed(reason: str) -> Unprobed:
    return Unprobed(f"native threads ({reason})")


def as_python_sees_it(pause: Pause) -> Pause:
    """Make a native thread's rule one for whoever comes to its line, where `arm` is then called."""
    moment, line = sites.split_native(pause.at)
    return replace(pause, actor="*", at=line or pause.at) if moment else pause


def arm(probe: Participant, rule: int) -> None:
    """Let a rule hold this process's native threads, once they have taken up all earlier work."""
    deadline, calm = now() + _LONGEST_SETTLING, 0
    while not probe.shared.is_armed(probe.pid, rule) and calm < _CALM_LOOKS and now() < deadline:
        held = {tid for _, tid, _ in probe.shared.waiters()}
        states = (
            kernel.thread(probe.pid, tid, timed=False, traced=True)
            for tid in _native_threads(probe) - held
        )
        calm = 0 if any(state and state.is_running for state in states) else calm + 1
        time.sleep(_POLL_SECONDS)
    probe.shared.arm(probe.pid, rule)


def ask_to_be_followed(probe: Participant) -> None:
    """Return once the janitor follows this process's threads, or has logged why it can't."""
    if not kernel.IS_AVAILABLE:
        probe.log.write(unprobed("that needs Linux"))
        return
    root = probe.shared.root
    path, deadline = f"{root}/{probe.epoch}-{probe.pid}-0{REQUEST_ENDING}", now() + _ANSWER_SECONDS
    probe.shared.counters[SPAWNED] = 1  # so that the janitor's log is read
    try:
        janitor = int(kernel.read(f"{root}/janitor"))
        kernel.show_calls_to(janitor)
        with FileIO(f"{path}.new", "w") as file:
            file.write(dumps((probe.process, _native_threads(probe))))
        os.rename(f"{path}.new", path)
        while os.access(path, os.F_OK) and probe.is_current():
            if now() > deadline:
                probe.log.write(unprobed("raceprobe's helper process didn't answer"))
                return
            os.kill(janitor, REQUEST_SIGNAL)
            time.sleep(_POLL_SECONDS)
    except (OSError, ValueError):
        probe.log.write(unprobed("a process couldn't reach raceprobe's helper process"))
    finally:
        kernel.show_calls_to(probe.shared.supervisor() if probe.is_new else 0)


def _python_threads() -> set[int]:
    """Return the kernel's ids of the threads that are in Python. `threading` doesn't know all."""
    if IS_FREE_THREADED:
        # Without the GIL nothing keeps a thread from ending, and its handle from being freed.
        known = list(getattr(sys.modules.get("threading"), "_active", {}).values())
        return {one._native_id for one in known}
    # All within one call, so that no thread can end between its listing and the use of its handle.
    handles = chain.from_iterable(starmap(sys._current_frames, [()]))
    clocks = list(map(time.pthread_getcpuclockid, handles))
    return {~(clock >> 3) for clock in clocks}  # a thread's CPU clock is numbered after its id


def _native_threads(probe: Participant) -> set[int]:
    in_python = _python_threads()
    return {
        tid
        for tid in kernel.thread_ids(probe.pid)
        if tid != probe.pid and tid not in in_python and not probe.shared.is_actor(tid)
        if kernel.thread_name(probe.pid, tid).strip() not in (b"", kernel.OUR_THREADS_NAME)
    }


class Sighting:
    """Notes that this process has a native thread, so that no other test pays for following."""

    def __init__(self, probe: Participant, *, is_on: bool) -> None:
        self._probe, self._is_on = probe, is_on and kernel.IS_AVAILABLE

    def look(self) -> None:
        probe = self._probe
        if not self._is_on or probe.starting:
            return
        try:
            threads = os.stat("/proc/self/task").st_nlink - 2
        except OSError:
            return
        if threads > len(probe.actors) and _native_threads(probe):
            self._is_on = False
            probe.log.write(HasNativeThread())
