"""Seconds to the commit that brought in a rare race, beside git_bayesect. Exits 1 if ours is wrong.

Each seed makes a history of 64 commits, in which one drops a join and a later one renames the
variable on the racing line. The test then fails when a write takes longer than a short sleep. The
write's time is drawn afresh in each run, so that this is rare; the rate is measured first.

Our time is that of `raceprobe bisect`, and in brackets that of the run which makes its report.
git_bayesect keeps its default priors and 95% confidence. Each of its observations is one pytest
that repeats the test up to --reruns times, which spares it most of pytest's start-up.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from random import Random

from case_files import install
from harness import call, only_plugins, print_header, print_row, probe, verdict

BAYESECT = "git-bayesect==1.2"
RARE = 0.01
LIBRARY = """\
import random
import threading
import time

disk = random.SystemRandom()


def save(path):
    def write():
        text = "done"
        time.sleep(disk.expovariate(1 / 0.002))
        path.write_text(text)

    writer = threading.Thread(target=write)
    writer.start()
    writer.join()
    time.sleep(0.011)
"""
TEST = """\
import lib


def test_save(tmp_path):
    lib.save(tmp_path / "state")
    assert (tmp_path / "state").read_text() == "done"
"""


def git(folder, *arguments):
    identity = ["-c", "user.name=bench", "-c", "user.email=bench@example.invalid"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True).strip()


def make_history(folder, commits, seed):
    """Return the commit that brings in the race. The one before them all is tagged `good`."""
    drops_join, renames = sorted(Random(seed).sample(range(commits), 2))
    library = folder / "lib.py"
    library.write_text(LIBRARY)
    (folder / "test_lib.py").write_text(TEST)
    git(folder, "init", "-q")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "Import")
    git(folder, "tag", "good")
    for number in range(commits):
        text = library.read_text() + f"# note {number}\n"
        text = text.replace("    writer.join()\n", "") if number == drops_join else text
        library.write_text(re.sub(r"\btext\b", "body", text) if number == renames else text)
        git(folder, "commit", "-qam", f"Change {number}")
    return git(folder, "rev-parse", f"HEAD~{commits - 1 - drops_join}")


def timed(command, folder, limit, **variables):
    """Return the seconds that a command took, its exit status and its output."""
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", **variables}
    with tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        status = call(command, limit, cwd=folder, env=environment, stdout=log, stderr=log)
        seconds = time.perf_counter() - began
        log.seek(0)
        return seconds, status, log.read()


def run_ours(folder, seed, limit):
    options = " ".join(only_plugins(["raceprobe"]))
    search = ["pytest", "-x", "--race-trials=300", f"--race-seed={seed}", "--race-json=races.json"]
    finding, _, _ = timed([sys.executable, "-m", *search], folder, limit, PYTEST_ADDOPTS=options)
    command = [sys.executable, "-m", "pytest_raceprobe", "bisect", "races.json", "--good=good"]
    seconds, status, output = timed(command, folder, limit, PYTEST_ADDOPTS=options)
    return seconds, finding, re.findall(r"\b[0-9a-f]{40}\b", output)[-1] if status == 0 else None


def run_bayesect(folder, reruns, limit):
    peer = [sys.executable, "-c", "import git_bayesect; git_bayesect.main()"]
    path = {"PYTHONPATH": str(install([BAYESECT]))}
    pytest = [sys.executable, "-m", "pytest", "-qx", "--tb=no", f"--count={reruns}"]
    timed([*peer, "start", "--old=good"], folder, limit, **path)
    command = [*peer, "run", *pytest, *only_plugins(["repeat"])]
    seconds, status, _ = timed(command, folder, limit, **path)
    rows = timed([*peer, "status"], folder, limit, **path)[2] if status == 0 else ""
    chances = re.findall(r"([0-9a-f]{7,}) likelihood +([\d.]+)%", rows)
    return seconds, max(chances, key=lambda row: float(row[1]))[0] if chances else None


def judged(named, culprit):
    return "none" if named is None else "right" if culprit.startswith(named) else "**wrong**"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--commits", type=int, default=64)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--natural", type=int, default=2000, help="trials that measure the rate")
    parser.add_argument("--reruns", type=int, default=200, help="in each of the peer's steps")
    parser.add_argument("--limit", type=float, default=600, help="seconds for each bisect")
    parser.add_argument("--no-peer", action="store_true")
    args = parser.parse_args()
    if not args.no_peer:
        only_plugins(["repeat"])  # exits now if it's missing, and not after minutes
    print_header("seed", "fails by itself", "our commit", "s", "git_bayesect's", "s", "ratio")
    is_met = True
    for seed in range(1, args.seeds + 1):
        with tempfile.TemporaryDirectory(prefix="raceprobe-bench-") as scratch:
            folder = Path(scratch)
            culprit = make_history(folder, args.commits, seed)
            options = ("--race-jitter=off", f"--race-trials={args.natural}")
            (test,) = probe(*options, cwd=folder, env={"PYTHONDONTWRITEBYTECODE": "1"}).tests
            ours, finding, named = run_ours(folder, seed, args.limit)
            peer = ["", "", ""]
            if not args.no_peer:
                theirs, their_commit = run_bayesect(folder, args.reruns, args.limit)
                over = "" if their_commit else "over "
                ratio = f"{over}{theirs / ours:.1f}"
                peer = [judged(their_commit, culprit), f"{over}{theirs:.0f}", ratio]
        is_met &= named == culprit and test["failures"] < RARE * test["trials"]
        rate = f"{test['failures']}/{test['trials']}"
        print_row(seed, rate, judged(named, culprit), f"{ours:.0f} ({finding:.0f})", *peer)
    print(f"\nThe right commit under each seed, for a race under {RARE:.0%}: {verdict(is_met)}")
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
