"""Probe CPU tests of projects that use torch.distributed, unedited, from their source releases.

Each group of tests runs once plain, and is then probed for --seconds a test. "plain" is runs a
second without the plugin. "trials a second" counts all of a test's time, starting ranks included.
Exits 1 if a test gets an error of ours, or if fewer than 30 ran a trial.
"""

import argparse
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from case_files import CACHE, install
from harness import TORCHRUN, WORKLOADS, print_header, print_row, run_pytest, verdict

TESTS_TARGET = 30
ACCELERATE, IGNITE = "accelerate==1.16.0", "pytorch-ignite==0.5.5"


@dataclass(frozen=True)
class Group:
    """Tests of one release that start their ranks in one way."""

    release: str
    paths: str
    keywords: str
    needs: str = ""
    launcher: tuple[str, ...] = ()


METRICS = "metric_group hsic maximum_mean_discrepancy cosine_similarity running_average"
GROUPS = {
    "accelerate-fork": Group(
        ACCELERATE,
        "tests/test_scheduler.py tests/test_grad_sync.py",
        "not gpu and not accumulation",
        "huggingface_hub==2.8.0 pyyaml==6.0.5 safetensors==0.8.0",
    ),
    "ignite-torchrun": Group(
        IGNITE,
        " ".join(f"tests/ignite/metrics/test_{name}.py" for name in METRICS.split()),
        "gloo_cpu",
        launcher=TORCHRUN,
    ),
    "ignite-collectives": Group(
        IGNITE,
        "tests/ignite/distributed/utils/test_native.py",
        "gloo and (all_reduce or all_gather or broadcast or barrier or one_rank_only or new_group)",
        launcher=TORCHRUN,
    ),
    "ignite-spawn": Group(
        IGNITE,
        "tests/ignite/distributed/test_launcher.py",
        "test_idist_parallel_spawn_n_procs_native and gloo and FILE",
    ),
}


def fetch(release):
    """The folder of the unpacked source release."""
    folder = CACHE / "sources" / release
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            name = release.partition("==")[0]
            download = ["download", "-q", "--no-deps", f"--no-binary={name}", f"--dest={scratch}"]
            subprocess.run([sys.executable, "-m", "pip", *download, release], check=True)
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                archive.extractall(f"{scratch}/source", filter="data")
            next(Path(scratch, "source").iterdir()).rename(folder)
    return folder


def run(name, *args, keep=None, **options):
    group = GROUPS[name]
    root = fetch(group.release)
    packages = [install(group.needs.split())] if group.needs else []
    return run_pytest(
        *group.paths.split(),
        *(f"-k{group.keywords}", "-prank_as_worker", "--color=no", "--disable-warnings", *args),
        cwd=root,
        import_path=[root / "src", root, WORKLOADS, *packages],
        env={"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
        launcher=group.launcher,
        keep=keep and keep / name,
        **options,
    )


def measure(name, options):
    """Print the group's row, and return the entries of its tests that ran."""
    plain_rate = "-"
    if options.plain:
        plain = run(name)
        plain_rate = f"{plain.passed / plain.test_seconds:.2f}"
        plain_rate += f", {plain.failed} failed" if plain.failed else ""
    args = [f"--race-trials={options.trials}", f"--race-duration={options.seconds}"]
    args += ["--race-seed=1", f"--race-explain={options.explain}"]
    probed = run(name, *args, plugins=["raceprobe"], report=True, keep=options.keep)
    tests = [test for test in probed.tests if test["trials"] or test["error"]]
    trials, seconds = (sum(test[key] for test in tests) for key in ("trials", "seconds"))
    found = [
        f"`{test['nodeid'].rpartition('::')[2]}`: {finding['kind']}, {finding['summary']}"
        for test in tests
        for finding in test["findings"]
    ]
    found += [f"**{test['error'].splitlines()[0]}**" for test in tests if test["error"]]
    unprobed = sorted({actor for test in tests for actor in test["unprobed"]})
    rates = plain_rate, f"{trials / seconds:.2f}"
    print_row(name, len(tests), trials, *rates, "; ".join(found) or "-", ", ".join(unprobed) or "-")
    return tests


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--groups", nargs="+", choices=GROUPS, default=list(GROUPS), help="default: all")
    add("--seconds", type=float, default=10, help="of trials for each test; default: 10")
    add("--trials", type=int, default=300, metavar="N", help="at most, for each; default: 300")
    add("--explain", default="30s", metavar="TIME", help="for each finding; default: 30s")
    add("--no-plain", dest="plain", action="store_false", help="skip the runs without the plugin")
    add("--keep", type=Path, metavar="FOLDER", help="keep each run's output and JSON report here")
    options = parser.parse_args()
    print_header("group", "tests", "trials", "plain", "trials a second", "found", "not reached")
    tests = [test for name in options.groups for test in measure(name, options)]
    is_sound = not any(test["error"] for test in tests)
    is_enough = len(tests) >= TESTS_TARGET or len(options.groups) < len(GROUPS)
    print(f"\n{len(tests)} tests were probed: {verdict(is_enough)}")
    print(f"None got an error of ours: {verdict(is_sound)}")
    return is_sound and is_enough


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
