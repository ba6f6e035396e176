"""What the benchmarks share: running pytest in a new process, and printing a table."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path

import psutil

BENCHMARKS = Path(__file__).resolve().parent
ROOT = BENCHMARKS.parent
WORKLOADS = BENCHMARKS / "workloads"
# A launcher for run_pytest: two copies of pytest, as ranks that meet on loopback.
TORCHRUN = (
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
)


class Unfinished(SystemExit):
    """A run that gave no result. Uncaught, it ends the benchmark with the run's last output."""

    def __init__(self, output, reason):
        super().__init__(f"{output[-6000:]}\n{reason}")
        self.reason = reason


@dataclass(frozen=True)
class Run:
    """One pytest process. `passed` and `failed` count pytest's items, not trials."""

    wall_seconds: float
    test_seconds: float  # from the end of collection
    lap_seconds: float | None  # per trial, for a test that calls stopwatch.lap()
    median_lap_seconds: float | None
    peak_megabytes: float
    passed: int
    failed: int
    tests: list[dict]  # of raceprobe's JSON report
    output: str

    def abort(self, reason):
        raise Unfinished(self.output, reason)


def only_plugins(wanted):
    """Options that turn off every other installed plugin, so that none is in the figures."""
    installed = {point.name for point in entry_points(group="pytest11")}
    if missing := sorted(set(wanted) - installed):
        sys.exit(f"Missing pytest plugins: {', '.join(missing)}. `tox -e bench` installs them.")
    return [f"-pno:{name}" for name in sorted(installed - set(wanted))]


def kill_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for one in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                one.kill()


def call(command, limit, **options):
    """Run a command, and kill it with its children after `limit` seconds."""
    with subprocess.Popen(command, **options) as process:
        # Popen.wait(timeout) polls, which would add up to 50 ms to a reading.
        alarm = threading.Timer(limit, kill_tree, [psutil.Process(process.pid)])
        alarm.start()
        try:
            return process.wait()
        finally:
            alarm.cancel()


def run_pytest(
    *args,
    plugins=(),
    env=None,
    cwd=ROOT,
    report=False,
    import_path=(),
    keep=None,
    limit=None,
    launcher=(),
):
    """Run pytest with only these plugins. Failed tests are a result; other trouble is `Unfinished`.

    `keep` is a path without a suffix, for copies of the output and the report. `launcher` is a
    command that runs pytest's.
    """
    with tempfile.TemporaryDirectory(prefix="raceprobe-bench-") as folder:
        scratch = Path(folder)
        readings, report_file = scratch / "stopwatch.json", scratch / "report.json"
        command = [*launcher, sys.executable, "-m", "pytest", "-q", "-pstopwatch"]
        command += only_plugins(plugins)
        command += ["-o", f"cache_dir={scratch / 'cache'}", *map(str, args)]
        if report:
            command.append(f"--race-json={report_file}")
        folders = filter(None, [*import_path, BENCHMARKS, os.environ.get("PYTHONPATH")])
        environment = {
            **os.environ,
            "GLOO_SOCKET_IFNAME": "lo",
            "PYTHONPATH": os.pathsep.join(map(str, folders)),
            "STOPWATCH_FILE": str(readings),
            "TMPDIR": folder,
            **(env or {}),
        }
        # A file, because a leaked child would hold a pipe open.
        with open(scratch / "output", "w+", errors="replace") as log:
            started = time.perf_counter()
            code = call(
                command,
                limit or threading.TIMEOUT_MAX,
                cwd=cwd,
                env=environment,
                stdout=log,
                stderr=log,
            )
            seconds = time.perf_counter() - started
            log.seek(0)
            output = log.read()
        if keep:
            keep.parent.mkdir(parents=True, exist_ok=True)
            Path(f"{keep}.txt").write_text(f"$ {shlex.join(command)}\n{output}")
            if report_file.exists():
                shutil.copy(report_file, f"{keep}.json")
        if code not in (0, 1) or not readings.exists() or (report and not report_file.exists()):
            raise Unfinished(output, f"pytest didn't finish (exit {code} after {seconds:.0f} s)")
        tests = json.loads(report_file.read_text())["tests"] if report else []
        return Run(seconds, **json.loads(readings.read_text()), tests=tests, output=output)


def probe(*args, plugins=(), **options):
    """Run pytest under raceprobe, and read its report."""
    run = run_pytest(*args, plugins=["raceprobe", *plugins], report=True, **options)
    if not run.tests or not all(test["trials"] for test in run.tests):
        run.abort(f"A test ran no trials: {args}")
    return run


def print_header(*titles):
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_row(*cells):
    """Print at once, so that a long run shows its progress."""
    print("| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |", flush=True)


def verdict(met):
    return "met" if met else "**missed**"
