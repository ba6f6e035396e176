"""A pytest plugin that measures raceprobe and its peers in the same way.

It doesn't import pytest, and has no per-test hook, so it adds to neither side's cost per trial.
"""

import itertools
import json
import mmap
import os
import resource
import time

_collected = time.perf_counter()  # xdist's controller collects nothing
_is_first_rank = os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0"
# In shared memory, since a trial may run in a copy of this process.
_COUNT, _SECOND, _LAST, _RECENT = range(4)
_KEPT = 100  # of the latest marks
_laps = memoryview(mmap.mmap(-1, (_RECENT + _KEPT) * 8)).cast("d")


def lap():
    """Mark the start of a trial."""
    _laps[_RECENT + int(_laps[_COUNT]) % _KEPT] = time.perf_counter()
    _laps[_COUNT] += 1
    _laps[_LAST] = time.perf_counter()
    # The first trial pays for one-off start-up, such as a fork server importing torch.
    if _laps[_COUNT] == 2:
        _laps[_SECOND] = _laps[_LAST]


def pytest_collection_finish():
    global _collected
    _collected = time.perf_counter()


def pytest_sessionfinish(session):
    if hasattr(session.config, "workerinput") or not _is_first_rank:
        return
    outcomes = session.config.pluginmanager.get_plugin("terminalreporter").stats
    count, second, last, *recent = _laps
    gaps = sorted(b - a for a, b in itertools.pairwise(sorted(filter(None, recent))))
    readings = {
        "test_seconds": time.perf_counter() - _collected,
        "lap_seconds": (last - second) / (count - 2) if count > 2 else None,
        "median_lap_seconds": gaps[len(gaps) // 2] if gaps else None,
        "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6,
        "passed": len(outcomes.get("passed", [])),
        "failed": session.testsfailed,
    }
    with open(os.environ["STOPWATCH_FILE"], "w") as file:
        json.dump(readings, file)
