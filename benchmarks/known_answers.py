"""Run a folder of small projects whose right answer is known. Exits 1 if any comes out wrong.

Each project is a folder with a `test_it.py` and an `expect.json`. It's copied, and run there as
`pytest test_it.py --race-seed=1 --race-json=report.json ARGS`. The keys of `expect.json`:

  args           more arguments for pytest
  needs          packages to install first, into a temporary folder
  before         the arguments of a run to make first, in the same folder
  exit           pytest's exit status, or a list of those that are right; negative for a signal
  trials, kinds  for each test in the report, its count of trials and the kinds of its findings
  says, never    patterns that the output must and must not hold, in any letter case
  seconds        when to give up

A project that has a `run.sh` is judged by that script instead. It gets the `bin` folder of this
Python as its argument, and exits 0 if all is right. Only `needs` and `seconds` apply to it.
"""

import argparse
import fnmatch
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

from harness import print_header, print_row, verdict

DEFAULT_SECONDS = 120


def is_installed(requirement):
    name, _, version = requirement.partition("==")
    try:
        return version in ("", metadata.version(name))
    except metadata.PackageNotFoundError:
        return False


def run_pytest(folder, args, env, seconds):
    command = [sys.executable, "-m", "pytest", "test_it.py", "--race-seed=1"]
    return run([*command, "--race-json=report.json", *args], folder, env, seconds)


def run(command, folder, env, seconds):
    """The exit status, or None if it ran out of time, and the output."""
    # A file, because a leaked child would hold a pipe open.
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        options = {"cwd": folder, "env": env, "stdin": subprocess.DEVNULL, "stdout": log}
        with subprocess.Popen(command, stderr=log, start_new_session=True, **options) as process:
            try:
                status = process.wait(seconds)
            except subprocess.TimeoutExpired:
                status = None
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        return status, log.read()


def _as_list(value):
    return value if isinstance(value, list) else [value]


def faults(expect, status, output, report):
    """Yield each way in which a run differs from what's expected."""
    if status is None:
        yield "it ran out of time"
    elif status not in _as_list(expect.get("exit", status)):
        yield f"exit status {status}, not {expect['exit']}"
    tests = {test["nodeid"].partition("::")[2]: test for test in report.get("tests", ())}
    for key in ("trials", "kinds"):
        for name, expected in expect.get(key, {}).items():
            if name not in tests:
                yield f"{name} isn't in the report"
                continue
            kinds = sorted({finding["kind"] for finding in tests[name]["findings"]})
            seen = tests[name]["trials"] if key == "trials" else kinds
            if seen != (expected if key == "trials" else sorted(set(expected))):
                yield f"{key} of {name}: {seen}, not {expected}"
    for key, is_wanted in (("says", True), ("never", False)):
        for pattern in expect.get(key, ()):
            if bool(re.search(pattern, output, re.IGNORECASE)) != is_wanted:
                yield f"it {'never says' if is_wanted else 'says'} `{pattern}`"


def check_by_script(folder, env, seconds):
    # The scripts don't remove the folders that they make.
    scratch = folder.with_name("tmp")
    scratch.mkdir()
    command = ["bash", folder / "run.sh", Path(sys.executable).parent]
    began = time.perf_counter()
    status, output = run(command, folder, {**env, "TMPDIR": str(scratch)}, seconds)
    return list(faults({"exit": 0}, status, output, {})), time.perf_counter() - began, output


def check(project):
    """The faults, the seconds that the run took, and its output."""
    expect = json.loads((project / "expect.json").read_text())
    with tempfile.TemporaryDirectory(prefix="rp-known-", ignore_cleanup_errors=True) as name:
        folder = shutil.copytree(project, Path(name, "project"))
        packages = Path(name, "site-packages")
        env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
        if missing := [one for one in expect.get("needs", ()) if not is_installed(one)]:
            pip = [sys.executable, "-m", "pip", "install", "-q", f"--target={packages}"]
            subprocess.run([*pip, *missing], check=True)
            env["PYTHONPATH"] = str(packages)
        seconds, report = expect.get("seconds", DEFAULT_SECONDS), folder / "report.json"
        if (folder / "run.sh").exists():
            return check_by_script(folder, env, seconds)
        if "before" in expect:
            run_pytest(folder, expect["before"], env, seconds)
        written = report.stat().st_mtime_ns if report.exists() else None
        began = time.perf_counter()
        status, output = run_pytest(folder, expect.get("args", ()), env, seconds)
        took = time.perf_counter() - began
        is_new = report.exists() and report.stat().st_mtime_ns != written
        found = faults(expect, status, output, json.loads(report.read_text()) if is_new else {})
        return list(dict.fromkeys(found)), took, output


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="holds a folder for each project")
    parser.add_argument("names", nargs="*", help="projects, or globs of them; default: all")
    parser.add_argument("-v", "--verbose", action="store_true", help="show each run's output")
    options = parser.parse_args()
    projects = {path.parent.name: path.parent for path in options.folder.glob("*/expect.json")}
    if not projects:
        parser.error(f"no folder in {options.folder} has an expect.json")
    chosen = {pattern: fnmatch.filter(projects, pattern) for pattern in options.names or ["*"]}
    if unknown := [pattern for pattern, names in chosen.items() if not names]:
        parser.error(f"no such project: {', '.join(unknown)}")

    names, right = sorted(set().union(*chosen.values())), 0
    print_header("project", "seconds", "verdict")
    for name in names:
        found, seconds, output = check(projects[name])
        right += not found
        print_row(name, f"{seconds:.1f}", f"{verdict(not found)} {'; '.join(found)}".strip())
        if options.verbose:
            print(output)
    print(f"\n{right} of {len(names)} right")
    return right == len(names)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
