"""Seconds to an explained failure, beside frontrun. Exits 1 if the plugin's median is the higher.

The plugin runs each case as it is, with default settings and -x, and counts only if it blames a
right line. frontrun runs a rewrite (workloads/test_frontrun_ports.py) under each of its two
strategies, and counts if it fails at all. Its default, dpor, has no seed.

A cell is the median over the seeds of the seconds from the end of collection, and in brackets from
the command to its exit. "-" means that half or more of the runs found nothing. The verdict
compares the first figure with that of frontrun's better strategy, on the cases that both find.

loop_closed_check and urllib3_pool_evicted have no rewrite: their threads belong to an event loop
and to servers, and frontrun schedules only the threads that it starts.
"""

import argparse
import math
import sys
from statistics import median

from case_files import install, read_case
from harness import (
    BENCHMARKS,
    WORKLOADS,
    Unfinished,
    print_header,
    print_row,
    probe,
    run_pytest,
    verdict,
)

FRONTRUN = "frontrun==0.7.0"
STRATEGIES = ["dpor", "random"]
PORTED = [
    "drain_counter",
    "event_clear_after_drain",
    "fsspec_kept_pool",
    "hf_relink",
    "lazy_module",
    "linecache_check",
    "log_lock_inversion",
    "logging_remove_handler",
    "many_writers",
    "two_locked_stages",
    "uaparser_evict",
]
FILES = {"counter": WORKLOADS / "test_counter.py"}
FILES |= {name: BENCHMARKS / "races" / f"test_{name}.py" for name in PORTED}
NOT_FOUND = (math.inf, math.inf)
EXPLAINING_SECONDS = 120  # past --cap, before a run is killed


def run_ours(case, seed, cap):
    args = ["-x", "--race-trials=300", f"--race-seed={seed}", f"--race-duration={cap}"]
    limit = cap + EXPLAINING_SECONDS
    run = probe(case.tests["racy"], *args, import_path=case.import_path("racy"), limit=limit)
    (test,) = run.tests
    return run, any(f["kind"] != "timing" and case.is_right(f) for f in test["findings"])


def run_frontrun(case, seed, cap, strategy, test="racy"):
    settings = {"CASE": case.name, "SECONDS": cap, "STRATEGY": strategy, "SEED": seed}
    run = run_pytest(
        f"{WORKLOADS / 'test_frontrun_ports.py'}::test_{test}",
        launcher=[sys.executable, "-m", "frontrun.cli"],
        import_path=[install([FRONTRUN]), case.path.parent, *case.import_path(test)],
        env={f"PORT_{key}": str(value) for key, value in settings.items()},
        limit=cap + EXPLAINING_SECONDS,
    )
    return run, bool(run.failed)


def measure(runner, case, options, *extra):
    """Median seconds from the end of collection, and from the command."""
    results = []
    for seed in range(1, options.seeds + 1):
        try:
            run, found = runner(case, seed, options.cap, *extra)
        except Unfinished as error:
            print(f"{case.name}, {runner.__name__}: {error.reason}", file=sys.stderr)
            found = False
        results.append((run.test_seconds, run.wall_seconds) if found else NOT_FOUND)
    return tuple(map(median, zip(*results, strict=True)))


def cell(seconds):
    return "-" if seconds == NOT_FOUND else "{:.1f} ({:.1f})".format(*seconds)


def compare(cases, options):
    print_header("case", "raceprobe s", *(f"frontrun {strategy} s" for strategy in STRATEGIES))
    pairs = []
    for case in cases:
        ours = measure(run_ours, case, options)
        theirs = [measure(run_frontrun, case, options, strategy) for strategy in STRATEGIES]
        print_row(case.name, *map(cell, [ours, *theirs]))
        pairs.append((ours, min(theirs)))
    ours_found, theirs_found = (
        sum(seconds != NOT_FOUND for seconds in side) for side in zip(*pairs, strict=True)
    )
    print(f"\nOf {len(cases)} cases, raceprobe explains {ours_found} and frontrun {theirs_found}.")
    shared = [(ours[0], theirs[0]) for ours, theirs in pairs if NOT_FOUND not in (ours, theirs)]
    if not shared:
        print(f"They share none, so no time compares: {verdict(False)}")
        return False
    ours, theirs = map(median, zip(*shared, strict=True))
    print(
        f"On the {len(shared)} that they share, the median is {ours:.1f} s against {theirs:.1f} s. "
        f"No slower: {verdict(ours <= theirs)}"
    )
    return ours <= theirs


def check_ports(cases, options):
    print_header("case", *(f"fixed, {strategy}" for strategy in STRATEGIES))
    clean = True
    for case in cases:
        failed = [run_frontrun(case, 1, options.cap, one, "fixed")[1] for one in STRATEGIES]
        print_row(case.name, *("**fails**" if one else "passes" for one in failed))
        clean &= not any(failed)
    return clean


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--cases", nargs="+", choices=FILES, default=FILES, metavar="CASE", help="default: all")
    add("--seeds", type=int, default=3, metavar="N", help="default: 3")
    add("--cap", type=float, default=20, metavar="SECONDS", help="on each search; default: 20")
    add("--check-ports", action="store_true", help="only check that each fixed rewrite passes")
    options = parser.parse_args()
    if options.seeds < 1:
        parser.error("--seeds must be 1 or more")
    cases = [read_case(FILES[name]) for name in options.cases]
    return (check_ports if options.check_ports else compare)(cases, options)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
