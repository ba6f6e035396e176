"""The running trial's time limit, kept by the janitor so that pytest needs no thread for it."""

import signal
from io import FileIO
from mmap import mmap

from pytest_raceprobe.agent.session.shared_state import CREDIT, SKIPPED_IN_PAUSES, SharedState
from pytest_raceprobe.system.clock import now

# Programs don't use these. The first has a Python handler, which can raise in the main thread. The
# second has a C handler, for a main thread that native code never lets go of. The third ends a
# pytest that is pid 1, which SIGKILL from inside its container can't.
if hasattr(signal, "SIGRTMAX"):
    INTERRUPT_SIGNAL, NUDGE_SIGNAL, EXIT_SIGNAL = (signal.SIGRTMAX - down for down in (2, 3, 4))
else:
    # macOS has no real-time signals. Not SIGXFSZ or SIGPIPE, which CPython sets to be ignored.
    INTERRUPT_SIGNAL, NUDGE_SIGNAL, EXIT_SIGNAL = signal.SIGXCPU, signal.SIGVTALRM, signal.SIGTTOU

_DUE, _LAST, _PATIENT = range(3)


def limit_clock(shared: SharedState) -> float:
    """Read real time, less the pauses and whatever else doesn't count against the time limit."""
    return now() - shared.times[CREDIT] - shared.spent() + shared.times[SKIPPED_IN_PAUSES]


class Alarm:
    """Times by `limit_clock`, in memory that pytest and the janitor share."""

    def __init__(self, root: str, *, create: bool = False) -> None:
        with FileIO(f"{root}/alarm", "w+" if create else "r+") as file:
            if create:
                file.write(bytes(3 * 8))
            self._times = memoryview(mmap(file.fileno(), 0)).cast("d")

    def set(self, due: float, last: float, *, waits_for_sleep: bool = False) -> None:
        """It rings at `due`. By `last`, no sign of life excuses the trial any more."""
        self._times[_LAST], self._times[_PATIENT] = last, waits_for_sleep
        self._times[_DUE] = due

    def clear(self) -> None:
        self._times[_DUE] = 0.0

    @property
    def due(self) -> float:
        return self._times[_DUE]

    @property
    def last(self) -> float:
        return max(self._times[_LAST], self.due)

    @property
    def waits_for_sleep(self) -> bool:
        """Whether a main thread that will soon wake should be left to sleep."""
        return bool(self._times[_PATIENT])
