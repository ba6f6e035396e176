"""Run pytest on a manifest's test, with the project's own configuration and plugins."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil
from harness import BENCHMARKS, TORCHRUN, WORKLOADS, Unfinished, kill_tree
from manifests import installed, python_that_imports

# How long pytest gets to exit once its session is over. A test's leftover threads can hold it.
EXIT_SECONDS = 5
POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Probe:
    """One pytest process that probed one test."""

    seconds: float  # from the command to the end of the session
    test: dict  # its entry in the JSON report
    runs: list[dict]  # the lines of --race-debug

    @property
    def cost(self):
        """The median provoked trial's seconds over the median natural one's, if it had both."""
        trials = [run for run in self.runs if run["trial"] is not None]
        provoked, natural = (
            [run["seconds"] for run in trials if run["schedule"].get("provoked", True) == wanted]
            for wanted in (True, False)
        )
        return median(provoked) / median(natural) if provoked and natural else None


def pytest_script(case):
    """The `pytest` command of this Python, or of the release of pytest that the case pins."""
    if pins := [pin for pin in case.needs_alone if pin.startswith("pytest==")]:
        return installed([], pins) / "bin" / "pytest"
    return Path(sys.executable).with_name("pytest")


def invocation(case, args):
    """The command, the folder and the variables that run pytest with these arguments."""
    root, import_path = case.prepare()
    # Not `python -m pytest`, which would import the sdist's unbuilt package from the folder.
    python = python_that_imports(import_path) if case.in_site_packages else sys.executable
    command = [python, pytest_script(case), *args, *case.args]
    if case.torchrun:
        command = [*TORCHRUN, *command]
    folders = filter(None, [*import_path, BENCHMARKS, WORKLOADS, os.environ.get("PYTHONPATH")])
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        **case.env,
    }
    return list(map(str, command)), root, variables


def run_session(command, limit, end_marker, **options):
    """Run pytest, and end all that it started. Returns the seconds that its session took."""
    started = time.monotonic()
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        tree = psutil.Process(process.pid)
        try:
            while process.poll() is None and not end_marker.exists():
                if time.monotonic() - started > limit:
                    return limit
                time.sleep(POLL_SECONDS)
            seconds = time.monotonic() - started
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_SECONDS)
            return seconds
        finally:
            kill_tree(tree)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # children whose parent has gone


def write_red_run(case, junit, *, limit):
    """Run the test plainly after its earlier tests, as CI would, and keep the JUnit file."""
    args = [*case.before, case.test, "-pno:cacheprovider", f"--junitxml={junit}"]
    command, root, variables = invocation(case, args)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    run_session(command, limit, junit, cwd=root, env=os.environ | variables, **streams)
    if not junit.exists():
        raise Unfinished("", "the plain run with its earlier tests didn't finish")


def probe(case, args, *, limit, env=None, keep=None):
    """Probe the test, or raise `Unfinished`. `keep` is a path without a suffix, for the output."""
    with tempfile.TemporaryDirectory(prefix="raceprobe-", ignore_cleanup_errors=True) as folder:
        output, report, debug, readings = (
            Path(folder, name) for name in ("out.txt", "report.json", "debug.jsonl", "stopwatch")
        )
        args = [*args, "-pstopwatch", "--color=no", "-o", f"cache_dir={folder}/cache"]
        args += [f"--race-json={report}", f"--race-debug={debug}"]
        command, root, variables = invocation(case, args)
        variables |= {"STOPWATCH_FILE": str(readings), "TMPDIR": folder, **(env or {})}
        # A file, because a leaked child would hold a pipe open.
        with output.open("w") as log:
            print("$", shlex.join(command), file=log, flush=True)
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            seconds = run_session(
                command, limit, readings, cwd=root, env=os.environ | variables, **streams
            )
        if keep:
            keep.parent.mkdir(parents=True, exist_ok=True)
            for file in filter(Path.exists, (output, report, debug)):
                shutil.copy(file, f"{keep}{file.suffix}")
        text = output.read_text(errors="replace")
        if not readings.exists():
            raise Unfinished(text, f"pytest hadn't finished when it ended, after {seconds:.0f} s")
        tests = json.loads(report.read_bytes())["tests"] if report.exists() else []
        if len(tests) != 1:
            raise Unfinished(text, f"pytest probed {len(tests)} tests")
        lines = debug.read_bytes().splitlines() if debug.exists() else []
        return Probe(seconds, tests[0], list(map(json.loads, lines)))
