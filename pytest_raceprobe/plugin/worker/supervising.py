"""Waits for the process of an assignment, and stops it without cutting a fixture short."""

from collections.abc import Callable
from typing import Protocol

from pytest_raceprobe.plugin.worker.assignment import Assignment, Phase
from pytest_raceprobe.system.clock import now

_LOOK_SECONDS, _ENDING_LOOK_SECONDS = 0.2, 0.02
# Once its time is up, for the body of the test that is running to end by itself.
_BODY_SECONDS = 5.0
# For it to leave a body that has been interrupted, or to exit once it has nothing left to run.
_EXIT_SECONDS = 5.0
_FIXTURES_SECONDS = 120.0


class Process(Protocol):
    """A new interpreter, or a fork of the session."""

    def ends_within(self, seconds: float) -> bool: ...

    def ask_to_stop(self) -> None: ...

    def stop(self) -> int: ...


def supervise(
    job: Assignment,
    process: Process,
    meanwhile: Callable[[], None],
    on_cut_short: Callable[[], None],
) -> int:
    """Return the process's status. If `meanwhile` raises, the process is wound down first."""
    body_seconds = _BODY_SECONDS
    try:
        while not process.ends_within(_LOOK_SECONDS) and job.phase() is not Phase.DONE:
            meanwhile()
    except KeyboardInterrupt:
        body_seconds = 0.0
        raise
    finally:
        try:
            if not _wind_down(job, process, body_seconds):
                on_cut_short()
        finally:
            status = process.stop()
    return status


def _wind_down(job: Assignment, process: Process, body_seconds: float) -> bool:
    """Wait until the process may be killed. Return False if its fixtures are still up by then.

    It stops by itself before its next test or trial, and tears everything down. Only the body of a
    test is interrupted, as Ctrl-C would.
    """
    job.ask_to_stop()
    phase, since, was_interrupted = job.phase(), now(), False
    while phase is not Phase.STARTING and not process.ends_within(_ENDING_LOOK_SECONDS):
        if (latest := job.phase()) is not phase:
            phase, since = latest, now()
        waited = now() - since
        if phase is Phase.BODY and waited >= body_seconds and not was_interrupted:
            was_interrupted = True
            process.ask_to_stop()
        limits = {Phase.BODY: body_seconds + _EXIT_SECONDS, Phase.FIXTURES: _FIXTURES_SECONDS}
        if waited > limits.get(phase, _EXIT_SECONDS):
            return phase is Phase.DONE
    return not was_interrupted or job.phase() is Phase.DONE
