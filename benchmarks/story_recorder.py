"""A pytest plugin that saves what each confirmed cause is told from, in the folder $STORIES."""

import os
import pickle
from pathlib import Path

from pytest_raceprobe.engine import findings

_of_replay, _test = findings.of_replay, [""]


def pytest_runtest_logstart(nodeid):
    _test[0] = nodeid


def _recording(finding, schedule, attempt, failure, locator, passing):
    for trace in (attempt.trace, *passing):
        vars(trace).pop("_derived", None)
    path = Path(os.environ["STORIES"], f"{os.getpid()}-{finding.id}.pickle")
    path.parent.mkdir(parents=True, exist_ok=True)
    arguments = (finding, schedule, attempt, failure, locator, list(passing))
    path.write_bytes(pickle.dumps((_test[0], arguments)))
    return _of_replay(*arguments)


findings.of_replay = _recording
