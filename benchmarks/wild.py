"""Score the plugin on real flaky tests, unedited, from released sdists. See wild/README.md.

Exits 1 unless 11 cases in 12 get a whole answer under every seed, in a median of 30 s or less.
"""

import argparse
import math
import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path, PurePath
from statistics import median

from harness import BENCHMARKS, Unfinished, print_header, print_row, verdict
from manifest_runs import invocation, probe, write_red_run
from manifests import read_manifest

WHOLE_SHARE_TARGET = 11 / 12
MEDIAN_SECONDS_TARGET = 30
REPLAY_TRIALS, REPLAY_FAILURES_TARGET = 5, 4
COLUMNS = """
Each case and seed gets a row:

  whole    the next three columns are all good
  failure  a failure had the manifest's symptom. A timing finding counts only for a short-timeout
  cause    a step, its via or the timer is on a blame line and no step is in mock.py, or the
           condition is the right one
  replay   trials of the printed replay that have the symptom, in a new process; 4 of 5 is good.
           A test that can't run twice needs none
  trials   the trials that the search ran
  s        seconds from the command to the end of pytest's session
  cost     the median provoked trial's time over the median natural one's

In the median seconds, a run without a whole answer counts as infinite.
Arguments after -- go to each search, as in: -- --race-real-time
"""


@dataclass
class Score:
    """What one search of one case gave."""

    found: bool = False
    right: bool = False
    needs_replay: bool = True
    replay_failures: int | None = None
    trials: int = 0
    seconds: float = math.inf
    cost: float | None = None
    remark: str = ""

    @property
    def whole(self):
        is_replayed = (self.replay_failures or 0) >= REPLAY_FAILURES_TARGET
        return self.found and self.right and (is_replayed or not self.needs_replay)


def search(case, seed, label, options):
    args = [case.test, f"--race-duration={options.duration}", "--race-stop-after=1"]
    args += [f"--race-seed={seed}", *options.pytest_args]
    if case.faults:
        args.append(f"--race-faults={case.faults}")
    if options.match:
        args.append(f"--race-match={case.symptom}")
    with tempfile.TemporaryDirectory(prefix="raceprobe-") as folder:
        if case.before:
            junit = Path(folder, "red.xml")
            write_red_run(case, junit, limit=options.limit)
            args = [*case.before, *args, f"--race-from={junit}"]
        return probe(case, args, **run_options(case, f"{label}-{seed}", options))


def run_options(case, label, options):
    return {"limit": options.limit, "keep": options.keep and options.keep / f"{case.name}-{label}"}


def is_rightly_classed(finding, case):
    """A timing finding only warns, which is the right answer only where a limit is too short."""
    return finding["kind"] != "timing" or finding["is_target"] or case.kind == "short-timeout"


def printed_replay(finding):
    is_confirmed = finding["replay"] and finding["replay"]["failures"]
    return finding["replay"]["command"] if is_confirmed else finding["schedule_command"]


def replay(case, command, seed, options):
    """Run a printed replay, with any variables that it sets. Counts trials with the symptom."""
    words = shlex.split(command)
    start = words.index("pytest")
    env = dict(word.split("=", 1) for word in words[:start] if "=" in word and word[0] != "-")
    args = [*words[start + 1 :], f"--race-trials={REPLAY_TRIALS}"]
    test = probe(case, args, env=env, **run_options(case, f"replay-{seed}", options)).test
    alike = sum(finding["count"] for finding in test["findings"] if case.has_symptom(finding))
    return min(alike, test["failures"])


def blamed(finding):
    places = [*filter(None, [finding["timer"]]), *finding["order"]]
    causes = [f"{one['actor']} {PurePath(one['file']).name}:{one['line']}" for one in places]
    causes += [condition["kind"] for condition in finding["conditions"]]
    return "; ".join(causes) or "no cause"


def fill_score(score, case, seed, options):
    run = search(case, seed, "search", options)
    score.trials, score.seconds, score.cost = run.test["trials"], run.seconds, run.cost
    findings = [finding for finding in run.test["findings"] if case.has_symptom(finding)]
    if not findings:
        score.remark = troubles(run.test)
        return
    finding = max(findings, key=lambda one: (is_rightly_classed(one, case), case.is_right(one)))
    score.found, score.right = is_rightly_classed(finding, case), case.is_right(finding)
    score.remark = ("as timing: " if finding["kind"] == "timing" else "") + blamed(finding)
    if command := printed_replay(finding):
        score.replay_failures = replay(case, command, seed, options)


def troubles(test):
    found = [f"{finding['kind']}: {finding['summary']}" for finding in test["findings"]]
    return "; ".join(found + (test["error"] or "").splitlines()[:1])


def score_case(case, seed, options):
    """Search once, and print the row."""
    score = Score(needs_replay=case.kind != "second-run")
    try:
        fill_score(score, case, seed, options)
    except Unfinished as error:
        score.remark += f" **{error.reason}**"
    answers = ["yes" if one else "**no**" for one in (score.whole, score.found, score.right)]
    replayed = "-" if score.replay_failures is None else f"{score.replay_failures}/{REPLAY_TRIALS}"
    figures = score.trials, number(score.seconds), number(score.cost)
    print_row(case.name, seed, *answers, replayed, *figures, score.remark)
    return score


def number(value):
    return "-" if value in (None, math.inf) else f"{value:.1f}"


def score_cases(options):
    """Print the table and its totals. Returns the worst seed's whole share, and the median time."""
    print_header(
        *["case", "seed", "whole", "failure", "cause", "replay", "trials", "s", "cost", "blamed"]
    )
    by_seed = {
        seed: [score_case(case, seed, options) for case in options.cases] for seed in options.seeds
    }
    print()
    wholes = {seed: sum(score.whole for score in scores) for seed, scores in by_seed.items()}
    for seed, scores in by_seed.items():
        found = sum(score.found for score in scores)
        print(f"Seed {seed}: {wholes[seed]} of {len(scores)} whole, and the failure in {found}")
    scores = [score for scores in by_seed.values() for score in scores]
    seconds = median(score.seconds if score.whole else math.inf for score in scores)
    costs = [score.cost for score in scores if score.cost]
    print(f"Median seconds to a whole answer: {number(seconds)}")
    print(f"Median cost of a provoked trial: {number(median(costs) if costs else None)}")
    return min(wholes.values()) / len(options.cases), seconds


def is_quiet(case, seed, options):
    """Probe a corrected test, and print its row."""
    try:
        test = search(case, seed, "fixed", options).test
    except Unfinished as error:
        print_row(case.name, seed, "**no**", "-", f"**{error.reason}**")
        return False
    quiet = test["outcome"] == "passed" and test["trials"] > 0
    print_row(case.name, seed, "yes" if quiet else "**no**", test["trials"], troubles(test))
    return quiet


def check_fixed(options):
    cases = list(filter(None, (case.corrected() for case in options.cases)))
    print_header("case", "seed", "passed", "trials", "found")
    quiet = [is_quiet(case, seed, options) for seed in options.seeds for case in cases]
    print(f"\nNo false alarm ({sum(quiet)} of {len(quiet)} passed): {verdict(all(quiet))}")
    return all(quiet)


def run_by_hand(options):
    """Run one case in this terminal, with only the arguments after --."""
    case = options.cases[0].corrected() if options.fixed else options.cases[0]
    if case is None:
        sys.exit("No release has this case's fix")
    command, root, variables = invocation(case, [*case.before, case.test, *options.pytest_args])
    settings = [f"{name}={value}" for name, value in variables.items()]
    print(f"cd {shlex.quote(str(root))} && {shlex.join(settings + command)}", flush=True)
    return subprocess.run(command, cwd=root, env=os.environ | variables).returncode


def find_cases(parser, folder, names):
    files = []
    for name in names or [folder]:
        if Path(name).is_dir():
            found = sorted(Path(name).glob("*.toml"))
        else:
            found = [Path(name)] if Path(name).is_file() else sorted(folder.rglob(f"{name}.toml"))
        files += found or parser.error(f"{name} is no case, and no folder of cases")
    return list(map(read_manifest, files))


def parse_options(description, folder):
    parser = argparse.ArgumentParser(
        description=description + COLUMNS, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "names", nargs="*", metavar="CASE", help=f"names, files or folders; default: {folder.name}/"
    )
    add("--seeds", type=int, nargs="+", default=[1], metavar="N", help="default: 1")
    add("--duration", type=float, default=90, metavar="SECONDS", help="of a search; default: 90")
    add("--limit", type=float, default=300, metavar="SECONDS", help="kill a run; default: 300")
    add("--fixed", action="store_true", help="count false alarms on the corrected releases instead")
    add("--match", action="store_true", help="tell the search the symptom, with --race-match")
    add("--keep", type=Path, metavar="FOLDER", help="keep each run's output, report and debug log")
    add("--by-hand", action="store_true", help="only run pytest on one case, with what follows --")
    argv = sys.argv[1:]
    split = argv.index("--") if "--" in argv else len(argv)
    options = parser.parse_intermixed_args(argv[:split])
    options.pytest_args = argv[split + 1 :]
    options.cases = find_cases(parser, folder, options.names)
    if options.by_hand and len(options.cases) != 1:
        parser.error("--by-hand takes one case")
    return options


def main(description, folder, share_target, seconds_target=None):
    """Run a benchmark on the manifests in `folder`. Returns the exit status."""
    options = parse_options(description, folder)
    if options.by_hand:
        return run_by_hand(options)
    print(f"Plugin: {Path(find_spec('pytest_raceprobe').origin).parent}\n")
    if options.fixed:
        return 0 if check_fixed(options) else 1
    share, seconds = score_cases(options)
    results = {f"{share_target:.0%} are whole under every seed": share >= share_target}
    if seconds_target:
        results[f"The median is {seconds_target} s or less"] = seconds <= seconds_target
    print(*(f"{target}: {verdict(met)}" for target, met in results.items()), sep="\n")
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main(__doc__, BENCHMARKS / "wild", WHOLE_SHARE_TARGET, MEDIAN_SECONDS_TARGET))
