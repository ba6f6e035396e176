"""The running trial's time limit, kept by the janitor so that pytest needs no thread for it."""

import signal
from io import FileIO
from mmap import mmap

from pytest_raceprobe.agent.session.shared_state import CREDIT, SKIPPED_IN_PAUSES, SharedState
from pytest_raceprobe.system.clock import now, trace_time

# Programs don't use these. The first has a Python handler, which can raise in the main thread. The
# second has a C handler, for a main thread that native code never lets go of. The third ends a
# pytest that is pid 1, which SIGKILL from inside its container can't.
if hasattr(signal, "SIGRTMAX"):
    INTERRUPT_SIGNAL, NUDGE_SIGNAL, EXIT_SIGNAL = (signal.SIGRTMAX - down for down in (2, 3, 4))
else:
    # macOS has no real-time signals. Not SIGXFSZ or SIGPIPE, which CPython sets to be ignored.
    INTERRUPT_SIGNAL, NUDGE_SIGNAL, EXIT_SIGNAL = signal.SIGXCPU, signal.SIGVTALRM, signal.SIGTTOU

_DUE, _LAST, _PATIENT, _SEEMS_STUCK, _CALLED_OFF_AT, _COPY_ENDS = range(6)
# For a trial that has been told to stop, before it's made to.
_CALL_OFF_SECONDS = 0.5


def limit_clock(shared: SharedState) -> float:
    """Read real time, less the pauses and whatever else doesn't count against the time limit."""
    return now() - shared.times[CREDIT] - shared.spent() + shared.times[SKIPPED_IN_PAUSES]


class Alarm:
    """Times by `limit_clock`, in memory that pytest and the janitor share."""

    def __init__(self, root: str, *, create: bool = False) -> None:
        with FileIO(f"{root}/alarm", "w+" if create else "r+") as file:
            if create:
                file.write(bytes(6 * 8))
            self._times = memoryview(mmap(file.fileno(), 0)).cast("d")

    def set(self, due: float, last: float, *, is_learned: bool = False) -> None:
        """It rings at `due`. By `last`, no sign of life excuses the trial any more."""
        self._times[_LAST], self._times[_PATIENT] = last, is_learned
        self._times[_DUE] = due

    def clear(self) -> None:
        times = self._times
        times[_DUE] = times[_SEEMS_STUCK] = times[_CALLED_OFF_AT] = times[_COPY_ENDS] = 0.0

    def end_copy_after(self, seconds: float) -> None:
        """For a copy whose trial is over: have pytest kill it, unless it has ended by then."""
        self._times[_DUE], self._times[_COPY_ENDS] = 0.0, now() + seconds

    @property
    def is_copy_overdue(self) -> bool:
        return 0 < self._times[_COPY_ENDS] < now()

    def call_off(self, shared: SharedState) -> None:
        """The run is ending, so have the trial ended, and not judged."""
        self._times[_CALLED_OFF_AT] = self.called_off_at or trace_time()
        if self.due:
            self.set(limit_clock(shared) + _CALL_OFF_SECONDS, 0.0)

    @property
    def called_off_at(self) -> float:
        return self._times[_CALLED_OFF_AT]

    @property
    def seems_stuck(self) -> bool:
        """Whether it has rung early, as the janitor can see nothing that would wake the trial."""
        return bool(self._times[_SEEMS_STUCK])

    @seems_stuck.setter
    def seems_stuck(self, seems_so: bool) -> None:
        self._times[_SEEMS_STUCK] = seems_so

    @property
    def due(self) -> float:
        return self._times[_DUE]

    @property
    def last(self) -> float:
        return max(self._times[_LAST], self.due)

    @property
    def is_learned(self) -> bool:
        """Whether the limit is ours, so that a sleep may outlast it, and a deadlock needn't."""
        return bool(self._times[_PATIENT])
