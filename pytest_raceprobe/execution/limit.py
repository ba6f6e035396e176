"""How long a trial may run, and whether one that overran is stuck or only slow."""

import contextlib
import re
from collections.abc import Collection, Sequence

from pytest_raceprobe.agent import source
from pytest_raceprobe.agent.unpatched import time
from pytest_raceprobe.diagnose.stacks import Locator, ThreadStack
from pytest_raceprobe.diagnose.symptom import loop_head
from pytest_raceprobe.diagnose.timers import TIMED_WAIT
from pytest_raceprobe.execution.own_psutil import psutil

FIRST_LIMIT = 300.0
_LEAST_LEARNED = 5.0
_TIMES_SLOWEST = 10
_LEAST_PATIENCE = 30.0
_SAMPLES, _SAMPLE_SECONDS = 5, 0.04
_LITERAL_WAIT = re.compile(r"(?:\(|timeout=)(\d[\d_.e]*)\)")


class TimeLimit:
    """A limit that was given, or else is learned from the trials that passed."""

    def __init__(self, fixed: float | None) -> None:
        self.fixed = fixed
        self._slowest: float | None = None

    def learn(self, seconds: float) -> None:
        self._slowest = max(seconds, self._slowest or 0.0)

    @property
    def seconds(self) -> float:
        if self.fixed is not None:
            return self.fixed
        if self._slowest is None:
            return FIRST_LIMIT
        return max(_LEAST_LEARNED, _TIMES_SLOWEST * self._slowest)

    def patience(self, *, traced: bool) -> float:
        """How long a trial that shows signs of life may run. Tracing isn't the test's doing."""
        if self.fixed is not None:
            return self.fixed * (3 if traced else 1)
        return FIRST_LIMIT if self._slowest is None else max(_LEAST_PATIENCE, 3 * self.seconds)


def is_working(running: Collection[psutil.Process]) -> bool:
    """Whether any is using the CPU, waiting for its turn on it, or waiting for a disk."""

    def sample() -> tuple[float, bool]:
        cpu, runnable = 0.0, False
        for process in running:
            with contextlib.suppress(psutil.Error):
                cpu += sum(process.cpu_times()[:2])
                runnable |= process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
        return cpu, runnable

    samples = []
    for _ in range(_SAMPLES):
        time.sleep(_SAMPLE_SECONDS)
        samples.append(sample())
    return samples[-1][0] - samples[0][0] > 0.035 or sum(state for _, state in samples) >= 3


def will_wake(stacks: Sequence[ThreadStack], locator: Locator, patience: float) -> bool:
    """Whether any actor is in a sleep or a timed wait that should end within `patience`."""
    for stack in stacks:
        frame = None if stack.is_older else locator.blame(stack.frames)
        if frame is None:
            continue
        innermost = source.line_text(*stack.frames[-1][:2])
        text = innermost if "sleep(" in innermost else source.line_text(*frame[:2])
        literal = _LITERAL_WAIT.search(text)
        with contextlib.suppress(ValueError):
            if literal and float(literal[1]) > patience:
                continue
        head = source.line_text(*loop_head(frame)[:2])
        polls_for_ever = head.startswith("while ") and not re.search(r"time|deadline|<|>", head)
        is_telling = locator.is_own(frame[0]) or text is innermost
        if is_telling and TIMED_WAIT.search(text) and not polls_for_ever:
            return True
    return False
