"""How fast torch tests are repeated, beside pytest-flakefinder. Exits 1 if a target is missed.

A row's time is all that follows collection, so it counts first trials, surveys and templates. With
pytest arguments after `--`, it measures those tests instead, in the working folder:

    cd their-project && python .../benchmarks/rates.py --trials 200 -- tests/test_ddp.py

The rows of `ranks` have the median gap between trials, beside that of a test
whose author has worked round the cost. Run it on an idle machine.
"""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from harness import WORKLOADS, print_header, print_row, run_pytest, verdict
from speed import faster, passing, slower

TRAINING = WORKLOADS / "test_training.py"
PEER_RUNS_IF_COLD = 5


def peer_seconds(args, runs, **options):
    repeated = ["--flake-finder", f"--flake-runs={runs}"]
    run = passing(run_pytest(*args, *repeated, plugins=["flakefinder"], **options))
    return run.test_seconds / run.passed


def probed(args, trials, *more, **options):
    asked = [f"--race-trials={trials}", "--race-seed=1", "--race-explain=0", *more]
    return run_pytest(*args, *asked, plugins=["raceprobe"], report=True, **options)


def our_seconds(args, trials, *more, **options):
    run = probed(args, trials, *more, **options)
    return run.test_seconds / sum(test["trials"] for test in run.tests)


def survey_ratio(log):
    """The median over the tests of a test's first survey, against its usual natural trial."""
    natural, survey = defaultdict(list), {}
    for run in map(json.loads, log.read_text().splitlines()):
        if run["by"] == "natural":
            natural[run["test"]].append(run["seconds"])
        elif run["by"] == "survey":
            survey.setdefault(run["test"], run["seconds"])
    pairs = sorted(
        ((seconds, median(natural[test])) for test, seconds in survey.items()),
        key=lambda pair: pair[0] / pair[1],
    )
    return pairs[len(pairs) // 2]


def suite_rows(name, args, trials, searched, **options):
    peer = peer_seconds(args, trials, **options)
    plain = our_seconds(args, trials, "--race-jitter=off", **options)
    yield faster(f'{name}, "off"', plain, "flakefinder", peer, at_least=0.95)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "runs.jsonl")
        search = our_seconds(args, searched, f"--race-debug={log}", **options)
        survey, natural = survey_ratio(log)
    yield faster(f"{name}, the search", search, "flakefinder", peer, at_least=0.3)
    yield slower(f"{name}, a survey", survey, "a natural trial", natural, at_most=5)


def loader_rows(trials):
    yield from suite_rows("a DataLoader", [WORKLOADS / "test_loader.py"], trials // 3, trials // 3)


def case_rows(trials, file="test_torch_case.py", name="unedited `MultiProcessTestCase`"):
    args = [WORKLOADS / file]
    peer = peer_seconds(args, PEER_RUNS_IF_COLD)
    random = our_seconds(args, trials, "--race-jitter=random")
    yield faster(f'{name}, "random"', random, "flakefinder", peer, at_least=8)
    warm = our_seconds(args, trials, "--race-jitter=off", "--race-warm-all")
    yield faster(f'{name}, "off" and warm="all"', warm, "flakefinder", peer, at_least=12)


def spawn_rows(trials):
    return case_rows(trials, "test_mp_spawn.py", "unedited `mp.spawn`")


def ranks_rows(trials):
    def seconds(test, **env):
        args = [f"{TRAINING}::{test}"]
        run = passing(probed(args, max(4, trials // 10), "--race-jitter=off", env=env))
        return run.median_lap_seconds

    ours, peer = seconds("test_step"), seconds("test_step", IMPORT_DYNAMO="1")
    yield slower("a training step in ranks", ours, "dynamo imported first", peer, at_most=1.2)
    ours = seconds("test_loader")
    peer = seconds("test_loader", RANKS_MARKER='{"start_method": "fork"}')
    yield slower("a DataLoader in ranks", ours, "forked ranks", peer, at_most=1.2)


ROWS = {"loader": loader_rows, "case": case_rows, "spawn": spawn_rows, "ranks": ranks_rows}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, help="default: all")
    parser.add_argument("--trials", type=int, default=300, help="default: 300")
    parser.add_argument("--searched", type=int, help="trials of the search, for other tests")
    parser.add_argument("tests", nargs="*", help="pytest's arguments, for other tests")
    options = parser.parse_args()
    rows = (row for name in options.rows for row in ROWS[name](options.trials))
    if options.tests:
        searched = options.searched or options.trials
        rows = suite_rows(Path.cwd().name, options.tests, options.trials, searched, cwd=Path.cwd())
    print_header("work", "raceprobe", "peer", "result", "target", "verdict")
    all_met = True
    for row in rows:
        print_row(row.work, row.ours, row.peer, row.result, row.target, verdict(row.met))
        all_met &= row.met
    return all_met


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
