"""Probe a suite of 44 quick, correct tests under --race-budget, beside plain repetition.

The suite runs plain twice, and the second time is kept. The budget is --rounds times that, so plain
repetition would give each test that many trials. It's repeated with no recorded times, then with
the history of that run, and then searched. Exits 1 if a run ends more than 10% from its budget, or
has fewer trials in all, or for the median test, than repetition.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from harness import WORKLOADS, print_header, print_row, probe, run_pytest, verdict

SUITE = WORKLOADS / "test_quick_suite.py"
TOLERANCE = 0.1


def measure(name, budget, rounds, *options, keep=None):
    run = probe(SUITE, f"--race-budget={budget:.2f}s", *options, keep=keep)
    if run.failed:
        run.abort("A correct test failed")
    trials = [test["trials"] for test in run.tests]
    probed = sum(test["provoked"]["trials"] > test["unpaused"] for test in run.tests)
    ratio, median = run.test_seconds / budget, statistics.median(trials)
    is_met = abs(ratio - 1) <= TOLERANCE and sum(trials) >= rounds * len(trials)
    is_met &= median >= rounds
    print_row(
        name,
        f"{budget:.1f} s",
        f"{ratio:.2f}",
        f"{sum(trials)} / {rounds * len(trials)}",
        f"{median:g} / {rounds}",
        f"{probed} of {len(trials)}",
        verdict(is_met),
    )
    return is_met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8, help="of plain repetition (default 8)")
    rounds = parser.parse_args().rounds
    run_pytest(SUITE)
    budget = rounds * run_pytest(SUITE).test_seconds
    print_header(
        *("jitter", "budget", "time / budget", "trials / repetition's"),
        *("median / repetition's", "tests paused", "target"),
    )
    with tempfile.TemporaryDirectory() as history:
        results = [
            measure('"off"', budget, rounds, "--race-jitter=off", keep=Path(history, "first")),
            measure(
                '"off", with a history',
                budget,
                rounds,
                "--race-jitter=off",
                f"--race-history={history}",
            ),
            measure('"auto"', budget, rounds),
        ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
