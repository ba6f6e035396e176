"""How soon each method finds the races in races/.

By default: median trials and seconds to the first failure of each test_racy, over the seeds.
Seconds run from the end of collection on every side. A seed that finds nothing counts as infinite,
so a median of "-" means that half or more found nothing. pytest-repeat, which has no seed, is
run as many times.

--fixed checks that no test_fixed fails. --replay checks each finding's replay in a new process.
Exits 1 if a target is missed.
"""

import argparse
import math
import sys
from statistics import median

from harness import BENCHMARKS, print_header, print_row, probe, run_pytest, verdict

RACES = BENCHMARKS / "races"
CASES = sorted(path.stem.removeprefix("test_") for path in RACES.glob("test_*.py"))
METHODS = ["repeat", "random", "auto"]
NOT_FOUND = (math.inf, math.inf)

MEDIAN_TRIALS_TARGET = 10
REPLAY_RATE_TARGET = 16 / 20
REPLAY_PAUSES_TARGET = 3
REPLAYED_CASES_TARGET = 0.8


def node(case, test):
    return f"{RACES}/test_{case}.py::{test}"


def probe_case(target, jitter, seed, options, *extra, env=None):
    args = [f"--race-jitter={jitter}", f"--race-seed={seed}", f"--race-trials={options.trials}"]
    if options.cap:
        args.append(f"--race-duration={options.cap}")
    return probe(target, *args, *extra, env=env)


def first_failure(case, method, seed, options):
    """Trials and seconds to the first failure."""
    target, env = node(case, "test_racy"), {"STOPWATCH_FAILURE": "1"}
    if method == "repeat":
        cap = [f"--session-timeout={options.cap}"] if options.cap else []
        plugins = ["repeat", "timeout"] if cap else ["repeat"]
        run = run_pytest(target, "-x", f"--count={options.trials}", *cap, plugins=plugins, env=env)
        return (run.passed + 1, run.failure_seconds) if run.failed else NOT_FOUND
    extra = ["--race-stop-after=1", "--race-explain=0"]
    run = probe_case(target, method, seed, options, *extra, env=env)
    (test,) = run.tests
    if test["first_failure"] is None:
        return NOT_FOUND
    # The first exception may have been a timing finding's, which is no failure.
    is_first = all(finding["kind"] != "timing" for finding in test["findings"])
    return test["first_failure"], (is_first and run.failure_seconds) or run.test_seconds


def summarise(results):
    trials, seconds = map(median, zip(*results, strict=True))
    found = f"{sum(result != NOT_FOUND for result in results)}/{len(results)}"
    return [found, "-", "-"] if math.isinf(trials) else [found, f"{trials:g}", f"{seconds:.2f}"]


def compare_methods(options):
    methods = options.methods or METHODS
    columns = [f"{method} {what}" for method in methods for what in ("found", "trials", "s")]
    print_header("case", *columns)
    pooled = {method: [] for method in methods}
    for case in options.cases:
        cells = []
        for method in methods:
            results = [first_failure(case, method, seed, options) for seed in options.seeds]
            pooled[method] += results
            cells += summarise(results)
        print_row(case, *cells)
    print_row("**all**", *(cell for method in methods for cell in summarise(pooled[method])))
    if "auto" not in pooled:
        return True
    all_found = NOT_FOUND not in pooled["auto"]
    soon = median(trials for trials, _ in pooled["auto"]) <= MEDIAN_TRIALS_TARGET
    print(f"\nauto finds every race with every seed: {verdict(all_found)}")
    print(f"auto's median is {MEDIAN_TRIALS_TARGET} trials or fewer: {verdict(soon)}")
    return all_found and soon


def check_fixed(options):
    print_header("case", "jitter", "seed", "failures", "seconds", "findings")
    clean = True
    for case in options.cases:
        for jitter in options.methods or ["auto"]:
            for seed in options.seeds:
                run = probe_case(node(case, "test_fixed"), jitter, seed, options)
                (test,) = run.tests
                clean &= test["outcome"] == "passed"
                findings = "; ".join(f"{f['kind']}: {f['summary']}" for f in test["findings"])
                failures = f"{test['failures']}/{test['trials']}"
                print_row(case, jitter, seed, failures, f"{run.test_seconds:.1f}", findings)
    print(f"\nNo test_fixed fails: {verdict(clean)}")
    return clean


def replay_case(case, seed, options):
    """Print how the commonest finding replays, and return whether that meets the target."""
    extra = [f"--race-stop-after={options.stop_after}"] if options.stop_after else []
    if options.explain:
        extra.append(f"--race-explain={options.explain}")
    search = probe_case(node(case, "test_racy"), "auto", seed, options, *extra)
    (test,) = search.tests
    seconds = f"{search.test_seconds:.0f}"
    replayable = [finding for finding in test["findings"] if finding.get("replay")]
    if not replayable:
        reason = "no replay" if test["findings"] else "not found"
        print_row(case, seed, seconds, "-", "-", reason, verdict(False))
        return False
    finding = max(replayable, key=lambda finding: finding["count"])
    (replay,) = probe(test["nodeid"], f"--race-replay={finding['replay']['token']}").tests
    pauses = finding["pauses"]
    met = (
        replay["failures"] / replay["trials"] >= REPLAY_RATE_TARGET
        and 1 <= len(pauses) <= REPLAY_PAUSES_TARGET  # with none, no cause was named
    )
    cause = "; ".join(f"{p['actor']} {p['ms']:g} ms at `{p['at']}`" for p in pauses)
    failures = f"{replay['failures']}/{replay['trials']}"
    print_row(case, seed, seconds, failures, len(pauses), cause, verdict(met))
    return met


def check_replays(options):
    print_header("case", "seed", "search s", "replay fails", "pauses", "cause", "target")
    results = [replay_case(case, seed, options) for case in options.cases for seed in options.seeds]
    met = sum(results) / len(results) >= REPLAYED_CASES_TARGET
    print(
        f"\n{sum(results)} of {len(results)} replays fail {REPLAY_RATE_TARGET:.0%} of their trials "
        f"with 1 to {REPLAY_PAUSES_TARGET} pauses. "
        f"The target is {REPLAYED_CASES_TARGET:.0%} of them: {verdict(met)}"
    )
    return met


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--fixed", action="store_true", help="probe each test_fixed")
    mode.add_argument("--replay", action="store_true", help="explain each race, then replay it")
    add("--cases", nargs="+", choices=CASES, default=CASES, metavar="CASE", help="default: all")
    add("--methods", nargs="+", choices=METHODS, help="default: all, or auto with --fixed")
    add("--seeds", type=int, metavar="N", help="default: 5, or 1 with --fixed or --replay")
    add("--first-seed", type=int, default=1, metavar="N")
    add("--trials", type=int, default=300, metavar="N", help="per run; default: 300")
    add("--cap", type=float, metavar="SECONDS", help="time limit on each run's trials")
    add("--stop-after", type=int, metavar="N", help="with --replay: explain after N failures")
    add("--explain", metavar="TIME", help="with --replay: the budget for explaining")
    options = parser.parse_args()
    if options.fixed and "repeat" in (options.methods or ()):
        parser.error("--fixed takes the methods random and auto")
    if options.replay and options.methods:
        parser.error("--replay always uses auto")
    count = options.seeds or (1 if options.fixed or options.replay else 5)
    options.seeds = range(options.first_seed, options.first_seed + count)
    return options


def main():
    options = parse_options()
    if options.fixed:
        return check_fixed(options)
    if options.replay:
        return check_replays(options)
    return compare_methods(options)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
