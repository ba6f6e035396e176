"""Runs an item's trial in another process, and brings back all that it would have left here.

A copy of pytest's process and a torchrun stand-in are both workers. Each has its own way to carry
the bytes.
"""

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
from pytest_raceprobe.diagnose.outcome import Result
from pytest_raceprobe.processes.carrying import flat_warnings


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
    packed: bytes = cloudpickle.dumps((result, pack_traces(traces)))
    return packed


def unpack(packed: bytes) -> Reply:
    result, traces = pickle.loads(packed)
    return Reply(result, unpack_traces(traces))


class PackedTraces(NamedTuple):
    """Traces that are sure to survive pickling, and the lines that coverage.py saw run."""

    traces: Traces
    warned: list[flat_warnings.FlatWarning]
    covered: dict[str, set[Any]]
    file_tracers: dict[str, str]  # the plugins of coverage.py that measured some of those files


def pack_traces(traces: Traces) -> PackedTraces:
    properties = [(name, str(value)) for name, value in traces.properties]
    collector = _coverage_collector()
    measured = dict(collector.data) if collector else {}
    return PackedTraces(
        replace(traces, properties=properties, warned=[]),
        list(map(flat_warnings.flatten, traces.warned)),
        {file: set(lines) for file, lines in measured.items() if lines},
        dict(collector.file_tracers) if collector else {},
    )


def unpack_traces(packed: PackedTraces) -> Traces:
    """A worker leaves by os._exit, so its coverage is added to this process's."""
    if (collector := _coverage_collector()) is not None:
        for file, lines in packed.covered.items():
            collector.data.setdefault(file, set()).update(lines)
        collector.file_tracers.update(packed.file_tracers)
    return replace(packed.traces, warned=list(map(flat_warnings.rebuild, packed.warned)))


def forget_coverage() -> None:
    """In a fork, whose parent has all that was measured so far."""
    if (collector := _coverage_collector()) is not None:
        for lines in collector.data.values():
            lines.clear()


def _coverage_collector() -> Any:
    """No public call gives the measurements without writing the data file, which is pytest's."""
    coverage = getattr(sys.modules.get("coverage"), "Coverage", None)
    return getattr(coverage and coverage.current(), "_collector", None)
