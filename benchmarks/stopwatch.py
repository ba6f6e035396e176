"""A pytest plugin that measures raceprobe and its peers in the same way.

It doesn't import pytest, and has no per-test hook, so it adds to neither side's cost per trial.
"""

import json
import os
import resource
import time

_collected = time.perf_counter()  # xdist's controller collects nothing
_is_first_rank = os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0"
_laps = 0
_second_lap = _last_lap = 0.0


def lap():
    """Mark the start of a trial."""
    global _laps, _second_lap, _last_lap
    _laps += 1
    _last_lap = time.perf_counter()
    # The first trial pays for one-off start-up, such as a fork server importing torch.
    if _laps == 2:
        _second_lap = _last_lap


def pytest_collection_finish():
    global _collected
    _collected = time.perf_counter()


def pytest_sessionfinish(session):
    if hasattr(session.config, "workerinput") or not _is_first_rank:
        return
    outcomes = session.config.pluginmanager.get_plugin("terminalreporter").stats
    readings = {
        "test_seconds": time.perf_counter() - _collected,
        "lap_seconds": (_last_lap - _second_lap) / (_laps - 2) if _laps > 2 else None,
        "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6,
        "passed": len(outcomes.get("passed", [])),
        "failed": session.testsfailed,
    }
    with open(os.environ["STOPWATCH_FILE"], "w") as file:
        json.dump(readings, file)
