"""What a trial costs, as ratios to peers measured in the same run. Exits 1 if a target is missed.

One-off start-up is left out on both sides of a ratio, in one of two ways:

- Laps (fresh, reuse, auto, scale, copy, long): the test marks the start of each trial, and the time
  per trial is the mean gap from the second mark to the last.
- Difference (empty, xdist): the wall time of a run less that of a run of two trials. This counts
  what happens outside the test too, such as pytest-repeat's collection.

The clock rows set the mean provoked trial of two real tests that mostly sleep beside their natural
ones, which are plain reruns; and a test with no timers beside itself under --race-real-time.

The startup row is the median ratio of alternating runs with the plugin and with -p no:raceprobe.
The green row is the same for --race-on-failure on 2,000 empty tests, beside two plain runs' gap.
Other installed plugins are off throughout. "Linear" means within 20% per trial at ten times the
trials. Run it on an idle machine with two cores or more.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import mean, median

import manifest_runs
from harness import BENCHMARKS, WORKLOADS, print_header, print_row, probe, run_pytest, verdict
from manifests import read_manifest

from pytest_raceprobe import Pause
from pytest_raceprobe.model.schedule import Schedule
from pytest_raceprobe.model.token import Token

IN_PROCESS = WORKLOADS / "test_in_process.py"
EMPTY = f"{IN_PROCESS}::test_empty"
FEWEST_LAPS = 3
BASE_TRIALS = 2
TRIALS_BY_WORLD_SIZE = {2: 100, 8: 20, 32: 6}
SLEEPERS = ("aiohttp_shutdown", "cheroot_keepalive")


@dataclass(frozen=True)
class Row:
    work: str
    ours: str
    peer: str
    result: str
    target: str
    met: bool


def ms(seconds):
    return f"{seconds * 1000:,.{0 if seconds >= 0.1 else 2}f} ms"


def faster(work, ours, peer_name, peer, at_least):
    ratio = peer / ours
    result, target = f"{ratio:,.2f}x as fast", f"at least {at_least:,}x"
    return Row(work, ms(ours), f"{peer_name}: {ms(peer)}", result, target, ratio >= at_least)


def slower(work, ours, peer_name, peer, at_most):
    ratio = ours / peer
    result, target = f"{ratio:.2f}x the time", f"at most {at_most}x"
    return Row(work, ms(ours), f"{peer_name}: {ms(peer)}", result, target, ratio <= at_most)


def scaled(trials, scale):
    return max(FEWEST_LAPS, round(trials * scale))


def passing(run):
    if run.failed or not run.passed:
        run.abort("A workload didn't pass, so its time means nothing.")
    return run


def run_trials(target, trials, *args, jitter="off", **options):
    settings = [f"--race-trials={trials}", f"--race-jitter={jitter}", "--race-seed=1"]
    run = passing(probe(target, *settings, *args, **options))
    if [test["trials"] for test in run.tests] != [trials]:
        run.abort(f"The report doesn't show one test of {trials} trials.")
    return run


def by_difference(run_with, trials):
    run_with(BASE_TRIALS)  # writes the bytecode caches
    extra = run_with(BASE_TRIALS + trials).wall_seconds - run_with(BASE_TRIALS).wall_seconds
    if extra <= 0:
        sys.exit(f"{trials} trials are lost in the noise of start-up: raise --scale.")
    return extra / trials


def ranks_seconds(trials, jitter="off", **marker):
    env = {"RANKS_MARKER": json.dumps(marker)}
    return run_trials(WORKLOADS / "test_ranks.py", trials, jitter=jitter, env=env).lap_seconds


@cache
def fresh_seconds(world_size, scale):
    return ranks_seconds(scaled(TRIALS_BY_WORLD_SIZE[world_size], scale), world_size=world_size)


@cache
def bare_fork_seconds(world_size, scale):
    trials = scaled(TRIALS_BY_WORLD_SIZE[world_size], scale)
    env = {"FORK_RANKS": str(world_size), "FORK_TRIALS": str(trials)}
    return passing(run_pytest(WORKLOADS / "test_bare_fork.py", env=env)).lap_seconds


@cache
def torch_case_seconds(scale):
    args = [WORKLOADS / "test_torch_case.py", "--flake-finder", f"--flake-runs={scaled(4, scale)}"]
    return passing(run_pytest(*args, plugins=["flakefinder"])).lap_seconds


def repeat_seconds(trials):
    def repeat(count):
        return passing(run_pytest(EMPTY, f"--count={count}", plugins=["repeat"]))

    return by_difference(repeat, trials)


def fresh_rows(scale):
    work, ours = "2 fresh gloo ranks", fresh_seconds(2, scale)
    yield faster(work, ours, "MultiProcessTestCase", torch_case_seconds(scale), at_least=60)
    yield slower(work, ours, "bare fork", bare_fork_seconds(2, scale), at_most=1.5)


def reuse_rows(scale):
    for method in ("fork", "forkserver", "spawn"):
        ours = ranks_seconds(scaled(1000, scale), start_method=method, reuse=True)
        work = f"2 kept ranks, {method}"
        yield faster(work, ours, "MultiProcessTestCase", torch_case_seconds(scale), at_least=1000)


def auto_rows(scale):
    ours = ranks_seconds(scaled(150, scale), jitter="auto")
    yield slower('2 fresh ranks, "auto"', ours, '"off"', fresh_seconds(2, scale), at_most=3)


def scale_rows(scale):
    for size in (8, 32):
        ours, bare = fresh_seconds(size, scale), bare_fork_seconds(size, scale)
        growth, bare_growth = ours / fresh_seconds(2, scale), bare / bare_fork_seconds(2, scale)
        yield Row(
            f"{size} fresh ranks",
            ms(ours),
            f"bare fork: {ms(bare)}",
            f"{growth:.1f}x the time of 2 ranks",
            f"at most the peer's {bare_growth:.1f}x",
            growth <= bare_growth,
        )


def empty_rows(scale):
    trials = scaled(10_000, scale)
    ours = by_difference(lambda count: run_trials(EMPTY, count), trials)
    work = f"empty test, {trials:,} trials"
    yield slower(work, ours, "pytest-repeat", repeat_seconds(trials), at_most=1)


def hot_loop_rows(scale):
    target, trials = f"{IN_PROCESS}::test_hot_loop", scaled(6, scale)
    plain = run_trials(target, trials).lap_seconds
    for place, text in (
        ("in", "total += number"),
        ("before", "total = 0"),
        ("after", "return total"),
    ):
        pause = Pause(actor="main", at=f"test_in_process::add_up::{text}", visit=1, ms=1)
        token = Token("test_in_process.py::test_hot_loop", Schedule((pause,))).encode()
        ours = run_trials(target, trials, f"--race-replay={token}").lap_seconds
        yield slower(f"a pause {place} a hot loop", ours, "no pause", plain, at_most=5)


def clock_rows(scale):
    for name in SLEEPERS:
        case = read_manifest(BENCHMARKS / "wild" / f"{name}.toml")
        args = [case.test, f"--race-trials={scaled(20, scale)}", "--race-explain=0"]
        runs = manifest_runs.probe(case, [*args, "--race-seed=1"], limit=300).runs
        provoked, natural = (
            mean(
                one["seconds"] for one in runs if one["trial"] and (one["by"] == "natural") == plain
            )
            for plain in (False, True)
        )
        yield faster(f"a provoked trial of `{name}`", provoked, "plain", natural, at_least=10)

    def seconds(*args):
        target = f"{IN_PROCESS}::test_two_threads"
        return run_trials(target, scaled(400, scale), *args, jitter="auto").lap_seconds

    pairs = [(seconds(), seconds("--race-real-time")) for _ in range(3)]
    ours, peer = map(median, zip(*pairs, strict=True))
    yield slower("two threads and no timer", ours, "--race-real-time", peer, at_most=1.1)


def one_actor_rows(scale):
    target, trials = f"{IN_PROCESS}::test_one_actor", scaled(1000, scale)
    plain, ours = (run_trials(target, trials, jitter=one).lap_seconds for one in ("off", "auto"))
    yield faster('one actor, "auto"', ours, '"off"', plain, at_least=0.7)


def long_rows(scale):
    target, few = f"{IN_PROCESS}::test_tmp_path", scaled(10_000, scale)
    short = run_trials(target, few)
    with tempfile.TemporaryDirectory() as folder:
        long = run_trials(target, 10 * few, f"--basetemp={folder}")
        left = sum(path.is_dir() and not path.is_symlink() for path in Path(folder).iterdir())
    work, peer = f"`tmp_path`, {10 * few:,} trials", f"{few:,} trials"
    yield slower(work, long.lap_seconds, peer, short.lap_seconds, at_most=1.2)
    growth = long.peak_megabytes - short.peak_megabytes
    yield Row(
        f"{work}: memory",
        f"{long.peak_megabytes:.0f} MB",
        f"{peer}: {short.peak_megabytes:.0f} MB",
        f"{growth:+.1f} MB",
        "under 30 MB more",
        growth < 30,
    )
    yield Row(f"{work}: folders", str(left), "-", f"{left} left", "the first and last", left <= 2)


def xdist_rows(scale):
    def seconds(workers):
        target, args = f"{IN_PROCESS}::test_cpu_bound", [f"-n{workers}"]
        return by_difference(
            lambda count: run_trials(target, count, *args, plugins=["xdist"]), scaled(300, scale)
        )

    yield faster("CPU-bound test, `-n 2`", seconds(2), "one process", seconds(0), at_least=1.7)


def copy_rows(scale):
    """The target is 15 ms on a machine whose bare fork takes 6.5 ms."""
    file, trials = WORKLOADS / "test_with_torch.py", scaled(600, scale)
    in_place, copied = (
        run_trials(f"{file}::test_empty", trials, f"--race-isolate={isolate}").lap_seconds
        for isolate in ("false", "true")
    )
    fork = passing(run_pytest(f"{file}::test_bare_fork")).lap_seconds
    yield slower("a copy, with torch loaded", copied - in_place, "a bare fork", fork, at_most=2.3)


def startup_rows(scale):
    def seconds(*plugins):
        return passing(run_pytest(EMPTY, plugins=plugins)).wall_seconds

    seconds("raceprobe")  # writes the bytecode caches
    pairs = [(seconds("raceprobe"), seconds()) for _ in range(scaled(15, scale))]
    ours, peer = map(median, zip(*pairs, strict=True))
    ratio = median(loaded / bare for loaded, bare in pairs)
    result, target = f"{ratio - 1:+.1%}", "under 5% slower"
    yield Row("start-up, unused", ms(ours), f"no plugin: {ms(peer)}", result, target, ratio < 1.05)


def green_rows(scale):
    def seconds(*args):
        return passing(
            run_pytest(WORKLOADS / "test_green.py", *args, plugins=["raceprobe"])
        ).wall_seconds

    seconds()  # writes the bytecode caches
    rounds = [
        (seconds("--race-on-failure=5m"), seconds(), seconds()) for _ in range(scaled(15, scale))
    ]
    ours, peer, _ = map(median, zip(*rounds, strict=True))
    cost = median(ours / plain for ours, plain, _ in rounds) - 1
    noise = median(abs(again / plain - 1) for _, plain, again in rounds)
    work, target = "a green run, `--race-on-failure`", f"within two plain runs' {noise:.1%}"
    yield Row(work, ms(ours), f"without: {ms(peer)}", f"{cost:+.1%}", target, cost <= noise)


ROWS = {
    "fresh": fresh_rows,
    "reuse": reuse_rows,
    "auto": auto_rows,
    "scale": scale_rows,
    "empty": empty_rows,
    "copy": copy_rows,
    "hot_loop": hot_loop_rows,
    "clock": clock_rows,
    "one_actor": one_actor_rows,
    "long": long_rows,
    "xdist": xdist_rows,
    "startup": startup_rows,
    "green": green_rows,
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, help="default: all")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every trial count")
    options = parser.parse_args()

    print_header("work", "raceprobe", "peer", "result", "target", "verdict")
    all_met = True
    for name in options.rows:
        for row in ROWS[name](options.scale):
            print_row(row.work, row.ours, row.peer, row.result, row.target, verdict(row.met))
            all_met &= row.met
    return all_met


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
