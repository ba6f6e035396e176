"""Measure how often each verdict is wrong, on real threads and processes.

Each row probes many copies of one test in workloads/test_verdicts.py, each with seeds of its own.
It exits 1 if a count is too high to be chance: if its whole 95% interval is above the target.
tests/engine/test_calibration.py holds the same rates in the simulator, with more runs.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from harness import WORKLOADS, print_header, print_row, probe, verdict

from pytest_raceprobe.report import words
from pytest_raceprobe.report.model import Counts
from pytest_raceprobe.report.stats import interval

SOURCE = (WORKLOADS / "test_verdicts.py").read_text()
UNTIL_EXPLAINED = ("--race-stop-after=1", "--race-trials=2000", "--race-explain=10s")


class Project:
    """A folder with the workload, which a row may edit."""

    def __init__(self, folder, runs):
        self.folder, self.runs = Path(folder), runs
        self.write(SOURCE)

    def write(self, source):
        (self.folder / "test_verdicts.py").write_text(source)

    def probe(self, test, *options, share=1.0):
        copies = {"COPIES": str(round(share * self.runs))}
        test, last = f"test_verdicts.py::test_{test}", self.folder / "last"
        return probe(test, *options, cwd=self.folder, env=copies, keep=last).tests


def has_pin(test):
    return any(one["replay"] and one["pauses"] for one in test["findings"])


def false_causes(project):
    return [has_pin(test) for test in project.probe("coin", *UNTIL_EXPLAINED, "--race-explain=4s")]


def dropped(project, name, trials, share):
    """For each copy that met its failure in a trial, whether it passed all the same."""
    log = project.folder / f"{name}.jsonl"
    options = (f"--race-trials={trials}", "--race-explain=0", f"--race-debug={log}")
    tests = project.probe(name, *options, "--race-stop-after=1", share=share)
    runs = map(json.loads, log.read_text().splitlines())
    met = {run["test"] for run in runs if run["trial"] and run["finding"]}
    return [test["outcome"] != "failed" for test in tests if test["nodeid"] in met]


def unconfirmed(project):
    tests = project.probe("race_that_fails_a_third_of_plain_runs", *UNTIL_EXPLAINED)
    return [not has_pin(test) for test in tests]


def called_fixed(project):
    """The edit renames a variable, so that no line of the replay is left."""
    project.probe("three_orders", *UNTIL_EXPLAINED, share=0.5)
    (project.folder / "last.json").rename(project.folder / "before.json")
    project.write(SOURCE.replace("part", "piece"))
    options = ("--race-baseline=before.json", "--race-trials=50", "--race-explain=0")
    tests = project.probe("three_orders", *options, "--race-jitter=off", share=0.5)
    return [one["verdict"] == "fixed" for test in tests for one in test["rechecks"]]


ROWS = {
    "cause": ("a coin gets a confirmed cause", 0.02, false_causes),
    "clock": (
        "a real failure is dropped, on the trial clock",
        0.01,
        lambda project: dropped(project, "rare_on_the_clock", 40, 1.0),
    ),
    "warm": (
        "a real failure is dropped, with warm children",
        0.01,
        lambda project: dropped(project, "rare_with_warm_children", 15, 0.5),
    ),
    "race": ("a true race isn't confirmed; its control fails a third", 0.05, unconfirmed),
    "fixed": ("a kept bug of three orders is fixed", 0.05, called_fixed),
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runs", type=int, default=50, help="half as many in the slow rows")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    options = parser.parse_args()
    print_header("the error", "count", "95% interval", "target", "")
    all_met = True
    for title, target, measure in map(ROWS.get, options.rows):
        with tempfile.TemporaryDirectory(prefix="raceprobe-calibration-") as folder:
            wrong = measure(Project(folder, options.runs))
        counts = Counts(len(wrong), sum(wrong))
        is_met = bool(wrong) and interval(counts.failures, counts.trials)[0] <= target
        all_met &= is_met
        figures = words.ratio(counts), words.interval_text(counts), words.percent(target)
        print_row(title, *figures, verdict(is_met))
    return all_met


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
