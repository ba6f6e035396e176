"""Score the plugin on cases, with default settings, -x and no focus. Exits 1 if a target is missed.

Each case and seed gets a row:

  trial    the first failing trial of test_racy
  by       the strategy that proposed that trial
  s        seconds from the command to its exit, start-up and explaining included
  right    a step of the finding's order, its via or a blamed pause is on a Window: line,
           or the kind of one of its conditions is the case's Cause:
  sides    the order has two actors. A case with a Cause: needs none
  replay   how often the printed replay fails in a new process; 16 of 20 counts as replayed
  fixed    failures of test_fixed, run with the first seed only. A timing finding isn't clean either

In the medians, a run that found nothing counts as infinite, so "-" means that half or more didn't.
Arguments after -- go to each search and each test_fixed, as in: -- --race-faults=ports
"""

import argparse
import contextlib
import json
import math
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from case_files import Case, read_case
from harness import (
    BENCHMARKS,
    TORCHRUN,
    Unfinished,
    print_header,
    print_row,
    probe,
    run_pytest,
    verdict,
)

REPLAY_TRIALS = 20
REPLAY_FAILURES_TARGET = 16
MEDIAN_TRIALS_TARGET = 3
SLOWEST_SECONDS_TARGET = 60
MEDIAN_SECONDS_TARGETS = {"thread": 5, "process": 20}
EXPLAINED_SHARE_TARGET = 0.9


@dataclass
class Score:
    """What one search of one case gave. `replay` is failures and trials, if one was run."""

    case: Case
    trial: float = math.inf
    by: str = ""
    seconds: float = math.inf
    right: bool = False
    sides: bool = False
    replay: tuple[int, int] | None = None
    remark: str = ""

    @property
    def found(self):
        return self.trial < math.inf

    @property
    def replayed(self):
        failures, trials = self.replay or (0, 0)
        return trials == REPLAY_TRIALS and failures >= REPLAY_FAILURES_TARGET


@contextlib.contextmanager
def busy_core():
    # It spins only while this process lives.
    spin = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"
    with subprocess.Popen([sys.executable, "-c", spin]) as spinner:
        try:
            yield
        finally:
            spinner.kill()


def run_options(case, test, label, options):
    return {
        "import_path": case.import_path(test, in_site_packages=options.site_packages),
        "keep": options.keep and options.keep / f"{case.name}-{label}",
        "limit": options.limit,
        "launcher": TORCHRUN if case.labels("Launch") == ["torchrun"] else (),
    }


def probe_case(case, test, seed, trials, options, *more):
    args = [*more, "-x", f"--race-trials={trials}", f"--race-seed={seed}"]
    if options.method != "auto":
        args.append(f"--race-jitter={options.method}")
    if options.strategy:
        args.append(f"--race-strategy={options.strategy}")
    if test == "racy":
        args += [f"--race-match={pattern}" for pattern in case.labels("Match")]
    if options.cap:
        args.append(f"--race-duration={options.cap}")
    settings = run_options(case, test, f"{test}-{seed}", options)
    return probe(case.tests[test], *args, *options.pytest_args, **settings)


def replay(case, command, seed, options):
    """Run a printed replay, with any variables that it sets."""
    words = shlex.split(command)
    start = words.index("pytest")
    env = dict(word.split("=", 1) for word in words[:start] if "=" in word)
    settings = run_options(case, "racy", f"replay-{seed}", options)
    with busy_core() if options.busy else contextlib.nullcontext():
        (test,) = probe(*words[start + 1 :], env=env, **settings).tests
    return test["failures"], test["trials"]


def blamed(finding):
    places = finding["order"] or finding["pauses"]
    causes = [f"{place['actor']} `{place['text'] or place['line']}`" for place in places]
    causes += [condition["kind"] for condition in finding["conditions"]]
    return "; ".join(causes) or f"no cause for {finding['summary']}"


def search(score, seed, options):
    case = score.case
    with tempfile.NamedTemporaryFile("r") as log:
        run = probe_case(case, "racy", seed, options.trials, options, f"--race-debug={log.name}")
        proposers = {line["trial"]: line["by"] for line in map(json.loads, log)}
    (test,) = run.tests
    findings = [finding for finding in test["findings"] if finding["kind"] != "timing"]
    if not findings:
        timing = ", but a timing finding" if test["findings"] else ""
        nothing = f"no failure in {test['trials']} trials, {run.wall_seconds:.0f} s{timing}"
        score.remark = test["error"] or nothing
        return
    finding = next((finding for finding in findings if finding["replay"]), findings[0])
    score.trial, score.seconds = test["first_failure"] or test["trials"], run.wall_seconds
    score.by = proposers.get(score.trial, "")
    score.right = case.is_right(finding)
    actors = {step["actor"] for step in finding["order"]}
    score.sides = len(actors) > 1 or bool(case.labels("Cause"))
    score.remark = blamed(finding)
    if options.replay and finding["replay"]:
        score.replay = replay(case, finding["replay"]["command"], seed, options)


def repeat(score, seed, options):
    """The peer: pytest-repeat, which has no seed and names no cause."""
    args, plugins = ["-x", f"--count={options.trials}"], ["repeat"]
    if options.cap:
        args.append(f"--session-timeout={options.cap}")
        plugins.append("timeout")
    settings = run_options(score.case, "racy", f"repeat-{seed}", options)
    run = run_pytest(score.case.tests["racy"], *args, plugins=plugins, **settings)
    if run.failed:
        score.trial, score.seconds = run.passed + 1, run.wall_seconds


def score_case(case, seed, options):
    score = Score(case)
    try:
        (repeat if options.method == "repeat" else search)(score, seed, options)
    except Unfinished as error:
        score.remark += f" **{error.reason}**"
    return score


def check_fixed(case, seed, options):
    """Whether test_fixed is clean, and the text for its cell."""
    try:
        (test,) = probe_case(case, "fixed", seed, options.fixed_trials, options).tests
    except Unfinished as error:
        return False, f"**{error.reason}**"
    counts = f"{test['failures']}/{test['trials']}"
    if test["outcome"] == "passed" and not test["findings"]:
        return True, counts
    reasons = [f"{finding['kind']}: {finding['summary']}" for finding in test["findings"]]
    return False, f"**{counts}, {'; '.join(reasons) or test['error'] or test['outcome']}**"


def number(value, form):
    return format(value, form) if value < math.inf else "-"


def score_cells(score):
    if not score.found:
        return ["-"] * 6
    answers = ["yes" if answer else "**no**" for answer in (score.right, score.sides)]
    counts = "{}/{}".format(*score.replay) if score.replay else "-"
    return [score.trial, score.by, f"{score.seconds:.1f}", *answers, counts]


def score_cases(options):
    """Print a row for each case and seed. Returns the scores, and whether each twin is clean."""
    print_header("case", "seed", "trial", "by", "s", "right", "sides", "replay", "fixed", "blamed")
    scores, twins = [], []
    for case in options.cases:
        for seed in options.seeds:
            cells, fixed, remark = [""] * 6, "", ""
            if options.racy and "racy" in case.tests:
                scores.append(score := score_case(case, seed, options))
                cells, remark = score_cells(score), score.remark
            if options.fixed and "fixed" in case.tests and seed == options.seeds[0]:
                clean, fixed = check_fixed(case, seed, options)
                twins.append(clean)
            if fixed or any(cells):
                print_row(case.name, seed, *cells, fixed, remark)
    return scores, twins


def median_of(scores, field):
    return median(getattr(score, field) for score in scores)


def by_kind(scores):
    kinds = {kind: [s for s in scores if s.case.kind == kind] for kind in MEDIAN_SECONDS_TARGETS}
    return {kind: group for kind, group in kinds.items() if group}


def print_totals(scores, options):
    print()
    print_header("cases", "found", "median trial", "median s", "right", "sides", "replayed")
    for kind, group in {**by_kind(scores), "all": scores}.items():
        found, right, sides, replayed = (
            f"{sum(getattr(score, field) for score in group)}/{len(group)}"
            for field in ("found", "right", "sides", "replayed")
        )
        trial, seconds = median_of(group, "trial"), median_of(group, "seconds")
        medians = number(trial, "g"), number(seconds, ".1f")
        print_row(kind, found, *medians, right, sides, replayed if options.replay else "-")
    finders = Counter(score.by for score in scores if score.by).most_common()
    print("\nFound by:", ", ".join(f"`{name}` {count}" for name, count in finders))


def targets(scores, twins, options):
    """Yield each target that this run can judge, and whether it is met."""
    if scores and options.method == "auto":
        slowest = max(score.seconds for score in scores)
        yield f"All are found within {SLOWEST_SECONDS_TARGET} s", slowest <= SLOWEST_SECONDS_TARGET
        soon = median_of(scores, "trial") <= MEDIAN_TRIALS_TARGET
        yield f"The median is {MEDIAN_TRIALS_TARGET} trials or fewer", soon
        for kind, group in by_kind(scores).items():
            most = MEDIAN_SECONDS_TARGETS[kind]
            yield (
                f"The {kind} cases' median is {most} s or less",
                median_of(group, "seconds") <= most,
            )
        whole = sum(s.right and s.sides and (s.replayed or not options.replay) for s in scores)
        what = "right, two-sided and replayed" if options.replay else "right and two-sided"
        enough = whole / len(scores) >= EXPLAINED_SHARE_TARGET
        yield f"{EXPLAINED_SHARE_TARGET:.0%} are {what} ({whole} of {len(scores)})", enough
    if twins:
        yield f"Every test_fixed is clean ({sum(twins)} of {len(twins)})", all(twins)


def find_cases(parser, paths, words):
    files = []
    for path in paths:
        if not path.exists():
            parser.error(f"{path} doesn't exist")
        files += sorted(path.glob("test_*.py")) if path.is_dir() else [path]
    if unmatched := [word for word in words if not any(word in file.stem for file in files)]:
        parser.error(f"no case's name contains {', '.join(unmatched)}")
    cases = [read_case(f) for f in files if not words or any(word in f.stem for word in words)]
    for case in cases:
        if not case.tests:
            parser.error(f"{case.path} has neither a test_racy nor a test_fixed")
        if case.labels("Launch") not in ([], ["pytest"], ["torchrun"]):
            parser.error(f"{case.path} needs a launcher other than torchrun")
    return cases or parser.error("there is no test_*.py in " + ", ".join(map(str, paths)))


def parse_options(argv):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("paths", nargs="*", type=Path, metavar="PATH", help="folders or files; default: races/")
    add(
        "-k", action="append", default=[], metavar="TEXT[,TEXT]", help="cases with TEXT in the name"
    )
    add("--seeds", type=int, default=5, metavar="N", help="default: 5")
    add("--first-seed", type=int, default=1, metavar="N")
    add("--trials", type=int, default=300, metavar="N", help="of test_racy; default: 300")
    add("--fixed-trials", type=int, default=300, metavar="N", help="of test_fixed; default: 300")
    add("--cap", type=float, metavar="SECONDS", help="passed as --race-duration")
    add("--limit", type=float, default=900, metavar="SECONDS", help="kill a run; default: 900")
    add("--strategy", metavar="NAME[,NAME]", help="passed as --race-strategy")
    add(
        "--method",
        choices=["auto", "random", "repeat"],
        default="auto",
        help="a jitter, or pytest-repeat",
    )
    add(
        "--site-packages",
        action="store_true",
        help="put a case's packages where they count as libraries, which are searched less closely",
    )
    add("--busy", action="store_true", help="keep another core busy during each replay")
    add("--no-racy", dest="racy", action="store_false", help="skip test_racy")
    add("--no-replay", dest="replay", action="store_false", help="skip the replays")
    add("--no-fixed", dest="fixed", action="store_false", help="skip test_fixed")
    add("--keep", type=Path, metavar="FOLDER", help="keep each run's output and JSON report here")
    split = argv.index("--") if "--" in argv else len(argv)
    options = parser.parse_intermixed_args(argv[:split])
    options.pytest_args = argv[split + 1 :]
    if options.seeds < 1:
        parser.error("--seeds must be 1 or more")
    if options.method == "repeat":
        options.replay = options.fixed = False
    if not (options.racy or options.fixed):
        parser.error("nothing is left to run")
    options.seeds = range(options.first_seed, options.first_seed + options.seeds)
    words = [word for text in options.k for word in text.split(",")]
    options.cases = find_cases(parser, options.paths or [BENCHMARKS / "races"], words)
    return options


def main():
    options = parse_options(sys.argv[1:])
    scores, twins = score_cases(options)
    if scores:
        print_totals(scores, options)
    results = dict(targets(scores, twins, options))
    print("", *(f"{target}: {verdict(met)}" for target, met in results.items()), sep="\n")
    return all(results.values())


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
