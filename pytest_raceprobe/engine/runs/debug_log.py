"""--race-debug: a line of JSON for each run, with what it tried and what came of it."""

import json
from pathlib import Path

from pytest_raceprobe.diagnose.outcome import Outcome
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.model.attempt import RunLabel
from pytest_raceprobe.system.unpatched import os


def append(path: Path, test: str, label: RunLabel, outcome: Outcome) -> None:
    trace, finding = outcome.evidence.trace, outcome.finding
    began = min((process.began for process in outcome.evidence.processes.values()), default=0.0)
    verdict = "timing" if outcome.is_timing else "failed" if finding else "passed"
    line = {
        "test": test,
        "trial": label.trial,
        "by": label.by,
        "schedule": outcome.schedule.plain(),
        "seeds": outcome.attempt().seeds,
        "waits": [
            {
                **{
                    name: getattr(wait, name) for name in ("actor", "site", "visit", "rule", "kind")
                },
                "at_ms": round(1000 * (wait.began - began), 2),
                "ms": round(1000 * wait.seconds, 2),
                "ended": wait.ending,
            }
            for wait in trace.waits
        ],
        "warm": outcome.warm,
        "skipped": round(outcome.evidence.skipped, 4),
        "timers": len(trace.timers),
        "events": len(trace.events),
        "seconds": round(outcome.seconds, 4),
        "outcome": verdict if outcome.ran else "not run",
        "finding": finding and finding.id,
        "summary": finding and finding.summary,
    }
    try:
        # One write for each line, since xdist's workers share the file.
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            os.write(file, f"{json.dumps(line)}\n".encode())
        finally:
            os.close(file)
    except OSError as error:
        raise UsageError(f"--race-debug can't write {path}: {error.strerror}") from None
