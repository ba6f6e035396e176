"""Runs an item's trial in another process, and brings back all that it would have left here.

An isolated trial's fork and a torchrun stand-in are both workers. Each has its own way to carry
the bytes.
"""

import contextlib
import os
import pickle
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from pytest_raceprobe.agent.session import state
from pytest_raceprobe.agent.session.postmortem import error_message
from pytest_raceprobe.diagnose.evidence import Incident
from pytest_raceprobe.diagnose.outcome import Result
from pytest_raceprobe.diagnose.stacks import signal_name
from pytest_raceprobe.diagnose.symptom import Failure
from pytest_raceprobe.system.clock import trace_time


@dataclass
class Traces:
    """What the latest trial leaves for the test's one report."""

    sections: list[tuple[str, str]] = field(default_factory=list)
    properties: list[tuple[str, Any]] = field(default_factory=list)
    phase: str = "call"  # in which a skip or an error ended the trials
    skipped_at: tuple[str, int] | None = None
    warned: list[warnings.WarningMessage] = field(default_factory=list)
    folder: Path | None = None


class Reply(NamedTuple):
    """A worker's answer."""

    result: Result
    traces: Traces


def answer(run: Callable[[], Reply]) -> bytes:
    """In the worker: run something as the test's work, and pack what came of it."""
    pid, probe = os.getpid(), state.probe
    if probe is not None:
        probe.at_work = True
    try:
        result, traces = run()
    finally:
        if os.getpid() != pid:
            os._exit(0)  # a child that the test forked has come back here
        if probe is not None:
            probe.at_work = False
    properties = [(name, str(value)) for name, value in traces.properties]
    warned = list(map(_flatten, traces.warned))
    packed: bytes = cloudpickle.dumps(
        (result, replace(traces, properties=properties, warned=[]), warned)
    )
    return packed


def unpack(packed: bytes) -> Reply:
    result, traces, warned = pickle.loads(packed)
    return Reply(result, replace(traces, warned=list(map(_rebuild, warned))))


def death(actor: str, pid: int, status: int, *, expected: bool) -> Failure:
    """Describe the end of a worker that gave no answer."""
    origin, name = (
        ("crash", signal_name(-status)) if status < 0 else ("exit", f"os._exit({status})")
    )
    incident = Incident(origin, actor, name, time=trace_time(), pid=pid)
    return Failure(incident, expected=expected, rank_pids=[pid])


def save_coverage() -> None:
    """Write what coverage.py has measured, since a worker leaves by os._exit."""
    coverage = sys.modules.get("coverage")
    measuring = coverage.Coverage.current() if coverage else None
    if measuring is not None:
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            measuring.stop()
            measuring.save()


class _FlatWarning(NamedTuple):
    """A warning as text alone, since its object or class may not survive pickling."""

    text: str
    classes: list[tuple[str, str]]  # module and name: its own, and then its bases
    file: str
    line: int


def _flatten(warned: warnings.WarningMessage) -> _FlatWarning:
    classes = [(one.__module__, one.__qualname__) for one in warned.category.__mro__]
    message = warned.message
    text = message if isinstance(message, str) else error_message(message)
    return _FlatWarning(text, classes, warned.filename, warned.lineno)


def _rebuild(flat: _FlatWarning) -> warnings.WarningMessage:
    known = (getattr(sys.modules.get(module), name, None) for module, name in flat.classes)
    category = next((one for one in known if isinstance(one, type)), Warning)
    return warnings.WarningMessage(flat.text, category, flat.file, flat.line)
