"""Run other people's concurrency tests, plain and then probed. Exits 1 on a fault of ours.

Pinned source releases are fetched with pip. CPython's tests are those of the running interpreter.
Only the tests that pass plain are probed, and each new failure is then run again, alone:

  can't be repeated  without raceprobe, it passes once in a process and then always fails
  real race          without raceprobe, it fails in some rounds
  our fault          it passes every round without raceprobe, but fails with no pause at all
  unread             it fails only under pauses

Only reading tells whether pauses found a race or invented one. outside_labels.toml holds the
readings so far, which are model-labelled. An unread failure also gives exit status 1.
"""

import argparse
import fnmatch
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from harness import BENCHMARKS, print_header, print_row

RACE, ONCE, OURS, UNREAD = SORTS = ("real race", "can't be repeated", "our fault", "unread")
ROUNDS = 12
PLACES = ("release", "site-packages")
# A run that has finished no test for this long is ended, and goes on with the next test.
STALL_SECONDS = {"plain": 60, "probed": 240}


@dataclass(frozen=True)
class Suite:
    """Test files of one release, or with no `release` of CPython's `test` package."""

    paths: str
    release: str = ""
    needs: str = ""
    options: tuple[str, ...] = ()
    has_sockets: bool = False


def files(folder, names):
    return " ".join(f"{folder}/test_{name}.py" for name in names.split())


ASYNCIO = (
    "buffered_proto context events futures futures2 locks queues runners server sock_lowlevel "
    "streams subprocess taskgroups tasks threads timeouts unix_events waitfor"
)
# Not its sockets: uvloop's would get past the guard that keeps tests on loopback.
ANYIO = (
    "concurrency_utils eventloop fileio from_thread functools futures lowlevel signals "
    "subprocesses synchronization taskgroups to_process to_thread"
)
WATCHDOG = (
    "delayed_queue emitter event_debouncer inotify_c inotify_emitter inotify_watch_group observer "
    "observers_api observers_polling skip_repeats_queue"
)
SUITES = {
    "threading": Suite("test_threading.py test_thread.py test_threading_local.py"),
    "queue": Suite("test_queue.py"),
    "concurrent_futures": Suite("test_concurrent_futures"),
    "subprocess": Suite("test_subprocess.py"),
    "signal": Suite("test_signal.py"),
    "asyncio": Suite(files("test_asyncio", ASYNCIO), has_sockets=True),
    "filelock": Suite(
        files("tests", "filelock async_filelock"),
        "filelock==3.20.0",
        "pytest-mock==3.15.1 pytest-asyncio==1.5.0 pytest-timeout==2.4.0",
        ("-ppytest_mock", "-ppytest_asyncio.plugin", "-ppytest_timeout"),
    ),
    "watchdog": Suite(files("tests", WATCHDOG), "watchdog==7.1.1", "flaky==3.8.1"),
    "pebble": Suite("test", "pebble==5.2.3"),
    "joblib": Suite(files("joblib/test", "parallel memory store_backends"), "joblib==1.6.0"),
    "anyio": Suite(
        files("tests", ANYIO),
        "anyio==4.16.0",
        "pytest-mock==3.15.1 pytest-timeout==2.4.0 trustme==1.2.1 trio==0.32.0",
        ("-mnot network",),
        has_sockets=True,
    ),
    "cachetools": Suite("tests", "cachetools==8.0.5"),
}


def fetch(suite, folder):
    """The folder that the suite's paths start from, or None if this Python lacks its tests."""
    if not suite.release:
        package = importlib.util.find_spec("test")
        root = package and Path(package.origin).parent
        return root if root and (root / suite.paths.split()[0]).exists() else None
    if not (folder / "source").exists():
        pip, name = [sys.executable, "-m", "pip", "-q"], suite.release.partition("==")[0]
        download = ["download", "--no-deps", f"--no-binary={name}", f"--dest={folder}"]
        subprocess.run([*pip, *download, suite.release], check=True)
        # The release counts as the user's own code, and what it needs as installed libraries.
        own, installed = (f"--target={folder / place}" for place in PLACES)
        subprocess.run([*pip, "install", "--no-deps", own, suite.release], check=True)
        subprocess.run(
            [*pip, "install", installed, suite.release, *suite.needs.split()], check=True
        )
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            archive.extractall(folder / "source", filter="data")
    return next((folder / "source").iterdir())


class Runner:
    """Runs one suite's tests in new processes, and goes on past a test that ends or stalls one."""

    def __init__(self, suite, folder, root):
        self.suite, self.folder, self.root = suite, folder, root

    def collect(self):
        events, _ = self.session(["--collect-only"], {}, "plain", float("inf"))
        return next((event["collected"] for event in events if "collected" in event), [])

    def run(self, tests, options=(), *, rounds=1, seconds=float("inf")):
        """For each test that ran, a list of (outcome, text): one for each round."""
        deadline, results = time.monotonic() + seconds, {}
        while (
            left := [one for one in tests if one not in results]
        ) and time.monotonic() < deadline:
            mode = "probed" if options else "plain"
            events, _ = self.session(options, {"rounds": rounds}, mode, deadline, left)
            for event in events:
                if "ended" in event:
                    results.setdefault(event["ended"], []).append((event["outcome"], event["text"]))
            if events and "began" in events[-1] and time.monotonic() < deadline:
                log = (self.folder / "output.txt").read_text(errors="replace")[-3000:]
                lost = ("failed", f"the run ended or stalled in this test\n\n{log}")
                results.setdefault(events[-1]["began"], []).append(lost)
            elif not any("ended" in event for event in events):
                break
        return results

    def session(self, options, orders, mode, deadline, tests=None):
        """Run pytest once. Returns outside_plugin's events, and the exit status."""
        paths = dict.fromkeys(test.partition("::")[0] for test in tests or ())
        if tests:
            (self.folder / "only.json").write_text(json.dumps(tests))
            orders = {**orders, "only": str(self.folder / "only.json")}
        events = self.folder / "events.jsonl"
        events.write_text("")
        orders = {**orders, "events": str(events), "has_sockets": self.suite.has_sockets}
        command = [sys.executable, "-m", "pytest", "-q", "--color=no", "-poutside_plugin"]
        command += ["-pno:cacheprovider", "--continue-on-collection-errors"]
        command += [f"--rootdir={self.root}", *self.suite.options, *options]
        if mode == "probed":
            command.append(f"--race-json={self.folder}/reports/{time.time_ns()}.json")
        command += [] if self.suite.release else ["--assert=plain", f"-c{os.devnull}"]
        command += [str(self.root / path) for path in paths or self.suite.paths.split()]
        with (
            tempfile.TemporaryDirectory(prefix="rp-", ignore_cleanup_errors=True) as scratch,
            open(self.folder / "output.txt", "w") as log,
        ):
            import_path = [*(self.folder / place for place in PLACES), BENCHMARKS]
            env = {
                **os.environ,
                "OUTSIDE_ORDERS": json.dumps(orders),
                "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
                "PYTHONPATH": os.pathsep.join(map(str, import_path)),
                "TMPDIR": scratch,
            }
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            cwd = self.root if self.suite.release else scratch
            with subprocess.Popen(
                command, cwd=cwd, env=env, start_new_session=True, **streams
            ) as run:
                try:
                    while run.poll() is None and time.monotonic() < deadline:
                        if time.time() - events.stat().st_mtime > STALL_SECONDS[mode]:
                            break
                        time.sleep(0.1)
                finally:
                    if run.returncode is None:
                        os.killpg(run.pid, signal.SIGKILL)
        return [json.loads(line) for line in events.read_text().splitlines()], run.returncode


def probing(*options):
    return ["-praceprobe", "--race-explain=0", *options]


def sort(runner, test):
    """What a new failure is, and how that's known."""
    rounds = [outcome for outcome, _ in runner.run([test], rounds=ROUNDS).get(test, ())]
    if rounds[:1] == ["passed"] and set(rounds[1:]) == {"failed"}:
        return ONCE, "without raceprobe, every round after the first fails"
    if "failed" in rounds:
        return RACE, f"without raceprobe, {rounds.count('failed')} of {len(rounds)} rounds fail"
    unpaused = runner.run([test], probing(f"--race-trials={ROUNDS}", "--race-jitter=off"))
    if any(outcome == "failed" for outcome, _ in unpaused.get(test, ())):
        return OURS, "it fails with no pause, and only under raceprobe"
    return UNREAD, "it fails only under pauses"


def label_of(name, test):
    labels = tomllib.loads((BENCHMARKS / "outside_labels.toml").read_text()).get(name, ())
    for label in labels:
        if any(fnmatch.fnmatchcase(test, f"*{pattern}") for pattern in label["tests"]):
            return label["sort"], label["why"]
    return None


def run_the_rest(runner, tests, arguments, kept, seconds):
    """(outcome, text) for each of the tests that ran now, or has its result in the file `kept`."""
    known = json.loads(kept.read_text()) if kept.exists() else {}
    known |= runner.run([test for test in tests if test not in known], arguments, seconds=seconds)
    kept.write_text(json.dumps(known))
    return {test: known[test][0] for test in tests if test in known}


def on_real_time(folder):
    """The tests that did without the trial clock, in some trials or all."""
    reports = (json.loads(path.read_bytes()) for path in folder.glob("reports/*.json"))
    return {test["nodeid"] for report in reports for test in report["tests"] if test["real_time"]}


def run_suite(name, options):
    """The counts for the suite's row, and its new failures as (test, sort, why)."""
    folder = options.work / name
    folder.mkdir(parents=True, exist_ok=True)
    if (root := fetch(SUITES[name], folder)) is None:
        return None, []
    runner = Runner(SUITES[name], folder, root)
    tests = [test for test in runner.collect() if any(text in test for text in options.k)]
    if not tests:
        sys.exit(f"{name}: no test was collected. See {folder / 'output.txt'}")
    if options.most and len(tests) > options.most:
        tests = [tests[index * len(tests) // options.most] for index in range(options.most)]
    plain = run_the_rest(runner, tests, (), folder / "plain.json", options.seconds)
    passed = [test for test, (outcome, _) in plain.items() if outcome == "passed"]
    arguments = probing(f"--race-trials={options.trials}", f"--race-seed={options.seed}")
    if not options.resume:
        (folder / "probed.json").unlink(missing_ok=True)
        shutil.rmtree(folder / "reports", ignore_errors=True)
    seconds = options.seconds if options.trials else 0
    probed = run_the_rest(runner, passed, arguments, folder / "probed.json", seconds)
    failed = {test: text for test, (outcome, text) in probed.items() if outcome == "failed"}
    (folder / "failures.txt").write_text("".join(f"=== {t}\n{failed[t]}\n\n" for t in failed))
    new = [(test, *(label_of(name, test) or sort(runner, test))) for test in failed]
    return (len(plain), len(passed), len(probed), len(on_real_time(folder))), new


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--suites", nargs="+", choices=SUITES, default=list(SUITES), metavar="NAME", help="all")
    add("--trials", type=int, default=5, help="for each test; default: 5; 0 only runs plain")
    add("--seed", type=int, default=1)
    add("--seconds", type=float, default=120, help="for a suite's plain run, and its probed one")
    add("--most", type=int, help="of each suite's tests, evenly spaced; default: all")
    add("-k", nargs="+", default=[""], metavar="TEXT", help="only tests whose ids hold any")
    add("--work", type=Path, help="keeps releases, plain results and failures.txt")
    add("--resume", action="store_true", help="go on from the probed results in --work")
    parser.epilog = f"suites: {', '.join(SUITES)}"
    options = parser.parse_args()
    options.work = (options.work or Path(tempfile.mkdtemp(prefix="raceprobe-outside-"))).resolve()

    # A shell's background job ignores it, and the suites would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    totals, failures = Counter(), []
    titles = ("run plain", "passed", "probed", "on real time", *SORTS)
    print_header("suite", *titles, "seconds")
    for name in options.suites:
        began = time.monotonic()
        counts, new = run_suite(name, options)
        if counts is None:
            print_row(name, "this Python was installed without these tests", *[""] * len(titles))
            continue
        sorts = Counter(one[1] for one in new)
        row = dict(zip(titles, (*counts, *(sorts[one] for one in SORTS)), strict=True))
        totals.update(row)
        failures += [(name, *one) for one in new]
        print_row(name, *row.values(), round(time.monotonic() - began))
    print_row("all", *(totals[title] for title in titles), "")
    if failures:
        print()
        print_header("suite", "test", "sort", "why")
        for failure in failures:
            print_row(*failure)
        print(f"\nWhat each one printed is in {options.work}/SUITE/failures.txt")
    return not totals[OURS] and not totals[UNREAD]


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
