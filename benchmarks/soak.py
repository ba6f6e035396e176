"""Survive thousands of failing trials with exact counts and no leak. Exits 1 if not.

Under each start method, two ranks pass, raise, segfault, get SIGKILL or SIGSTOP, ignore SIGTERM or
hang, on a fixed schedule. The report's count of each kind of finding must match that schedule.
What pytest's process holds is listed after a warm-up and again after the last trial.

/dev/shm is the whole machine's, and a busy machine can turn a pass into a hang: run it on an idle
one, or raise --timeout.
"""

import argparse
import json
import math
import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil
from harness import WORKLOADS, print_header, print_row, probe, verdict
from workloads import census, faults

START_METHODS = ["fork", "forkserver", "spawn"]
EXIT_GRACE_SECONDS = 5


def count_checks(run, methods, trials):
    """Yield (what, expected, seen, detail)."""
    planned = Counter(faults.KIND_OF_FAULT.get(faults.fault_of(trial)) for trial in range(trials))
    passes = planned.pop(None, 0)
    tests = {t["settings"]["start_method"]: t for t in run.tests if "test_faults" in t["nodeid"]}
    for method in methods:
        test = tests[method]
        yield f"{method}: trials", trials, test["trials"], f"stopped by {test['stopped_by']}"
        yield f"{method}: passes", passes, test["trials"] - test["failures"], ""
        for kind in sorted({*planned, *(finding["kind"] for finding in test["findings"])}):
            findings = [finding for finding in test["findings"] if finding["kind"] == kind]
            detail = "; ".join(f"{f['count']} x {f['summary']}" for f in findings)
            yield f"{method}: {kind}", planned[kind], sum(f["count"] for f in findings), detail
    warm_ups = [test for test in run.tests if "test_warm_up" in test["nodeid"]]
    yield "warm-up failures", 0, sum(test["failures"] for test in warm_ups), ""


def leak_checks(folder):
    """Yield (what, expected, seen, detail)."""
    before = json.loads((folder / "before.json").read_text())
    after = json.loads((folder / "after.json").read_text())
    for what in before:
        new = sorted((Counter(after[what]) - Counter(before[what])).elements())
        yield what, len(before[what]), len(after[what]), "new: " + ", ".join(new[:5])
    _, alive = psutil.wait_procs(census.processes_in(str(folder)), timeout=EXIT_GRACE_SECONDS)
    yield "processes after exit", 0, len(alive), ", ".join(str(process.pid) for process in alive)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--trials", type=int, default=2000, help="in all; default: 2000")
    parser.add_argument("--timeout", type=float, default=0.5, help="seconds; default: 0.5")
    parser.add_argument("--methods", nargs="+", choices=START_METHODS, default=START_METHODS)
    options = parser.parse_args()
    trials = math.ceil(options.trials / len(options.methods))

    with tempfile.TemporaryDirectory(prefix="raceprobe-soak-") as name:
        folder = Path(name).resolve()
        (folder / "tmp").mkdir()
        env = {
            "SOAK_METHODS": ",".join(options.methods),
            "SOAK_TRIALS": str(trials),
            "SOAK_TIMEOUT": str(options.timeout),
            "TMPDIR": str(folder / "tmp"),
        }
        run = probe(WORKLOADS / "test_soak.py", env=env, cwd=folder)
        if not all((folder / name).exists() for name in ("before.json", "after.json")):
            run.abort("The soak took no census.")
        checks = [*count_checks(run, options.methods, trials), *leak_checks(folder)]

    print_header("count", "expected", "seen", "verdict")
    for what, expected, seen, detail in checks:
        met = seen == expected
        print_row(what, expected, seen, verdict(met) if met else f"{verdict(met)} {detail}")
    print(f"\n{trials * len(options.methods):,} trials in {run.wall_seconds:.0f} s")
    return all(seen == expected for _, expected, seen, _ in checks)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
