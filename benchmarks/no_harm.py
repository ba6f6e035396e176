"""Probe every other test of other people's suites, and check that nothing else changes.

Pinned source releases are fetched with pip. A survey, which is kept, runs each suite plainly and
measures which tests start a thread or a process, and which use a wider fixture of the project's.
Of the tests that pass in it, quickly and without leaving loopback, up to --most are taken.

Those run three times, each in one session and in a new copy of the release: twice plainly, and once
with the `raceprobe` marker on every other test. The probed run must match a plain one in:

  tests        the outcome of each test that wasn't probed
  files        each file, link and folder of the checkout, with its mode, other than __pycache__
  exit status  pytest's. It must be 1 instead if a probed test fails by a real race of its own
  processes    it leaves no more of them running

What the two plain runs differ in is counted as unsteady. Such a test may have either outcome, and
such a file any content. Only reading tells whether a race is real: outside_labels.toml holds the
readings, which are model-labelled. Any other failure of a probed test is a wrong exit status.
Exits 1 on a difference, or if too few tests of each kind ran.
"""

import argparse
import contextlib
import ctypes
import hashlib
import json
import math
import os
import shutil
import signal
import sys
import time
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import outside
import psutil
from case_files import CACHE
from harness import kill_tree, print_header, print_row, verdict
from outside import RACE, Runner, Suite, fetch, files, label_of

LEAST_TESTS = 500
SLOWEST_SECONDS = 0.3
# A helper process, such as multiprocessing's resource tracker, needs a moment to follow pytest.
EXIT_SECONDS = 3
PR_SET_CHILD_SUBREAPER = 36
SUITES = {
    **{name: outside.SUITES[name] for name in ("filelock", "pebble")},
    "watchdog": replace(
        outside.SUITES["watchdog"], paths=files("tests", "inotify_c observer observers_api")
    ),
    "joblib": replace(outside.SUITES["joblib"], paths="joblib/test/test_parallel.py"),
    "anyio": replace(
        outside.SUITES["anyio"],
        paths=files("tests", "fileio from_thread subprocesses to_process to_thread"),
    ),
    # A session's fixtures hold its gateways to other interpreters.
    "execnet": Suite(
        files("testing", "channel multi threadpool"),
        "execnet==2.1.2",
        options=("-ppytest_timeout", "-knot ssh and not socket and not gevent and not eventlet"),
    ),
    # A session's fixture holds the thread of its server.
    "httpserver": Suite(
        files("tests", "handler_errors headers json_matcher mixed oneshot ordered permanent")
        + " "
        + files("tests", "querymatcher querystring threaded urimatch with_statement"),
        "pytest-httpserver==1.1.3",
        "requests==2.32.5",
        ("-ppytest_httpserver.pytest_plugin",),
    ),
}
TITLES = (
    *("tests", "start threads or processes", "use wider fixtures", "probed", "provoked trials"),
    *("real races", "unsteady"),
    *("tests differ", "files differ", "exit status differs", "more processes left"),
)


@dataclass(frozen=True)
class Session:
    """What one run of pytest did."""

    outcomes: dict[str, str]
    files: dict[str, tuple]
    status: int
    processes_left: list[str]


def describe_files(root):
    """Map each path below `root` to its mode, and its hash or the target of its link."""

    def content(path):
        if path.is_symlink():
            return os.readlink(path)
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None

    paths = (path for path in root.rglob("*") if "__pycache__" not in path.parts)
    return {str(path.relative_to(root)): (path.lstat().st_mode, content(path)) for path in paths}


def adopt_orphans():
    """Become the parent of every process that a run leaves behind, even of a daemon."""
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "can't become a subreaper")


def end_processes_left():
    """Kill what the last run has left running, and return their commands."""
    psutil.wait_procs(psutil.Process().children(recursive=True), EXIT_SECONDS)
    commands = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                commands.append(" ".join(process.cmdline()))
    while children := psutil.Process().children():
        for child in children:
            kill_tree(child)
        psutil.wait_procs(children, EXIT_SECONDS)
    return commands


class Project:
    """One suite, with its downloads and its runs' output in a folder of its own."""

    def __init__(self, suite, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._release = folder, fetch(suite, folder)
        self._checkout = folder / "checkout"
        self._runner = Runner(replace(suite, has_sockets=True), folder, self._checkout)
        self._survey = folder / f"survey-{hashlib.sha1(repr(suite).encode()).hexdigest()[:10]}.json"

    def _pytest(self, label, options, orders, tests=None):
        shutil.rmtree(self._checkout, ignore_errors=True)
        shutil.copytree(self._release, self._checkout, symlinks=True)
        mode = "probed" if label == "probed" else "plain"
        try:
            events, status = self._runner.session(options, orders, mode, math.inf, tests)
        finally:
            left = end_processes_left()
        shutil.copy(self.folder / "output.txt", self.folder / f"{label}.txt")
        outcomes = {event["ended"]: event["outcome"] for event in events if "ended" in event}
        return events, Session(outcomes, describe_files(self._checkout), status, left)

    def survey(self):
        """Return survey_plugin's facts on each test that passes, in the suite's order."""
        if not self._survey.exists():
            events, session = self._pytest("survey", ["-psurvey_plugin"], {})
            passed = {test for test, outcome in session.outcomes.items() if outcome == "passed"}
            is_whole = not any("not_collected" in event for event in events)
            if session.status not in (0, 1) or not (passed and is_whole):
                sys.exit(f"The survey didn't finish. See {self.folder / 'survey.txt'}")
            facts = {
                event["surveyed"]: event for event in events if event.get("surveyed") in passed
            }
            self._survey.write_text(json.dumps(facts))
        return json.loads(self._survey.read_text())

    def run_plain(self, tests, label):
        session = self._pytest(label, [], {}, tests)[1]
        if session.outcomes.keys() != set(tests):
            sys.exit(f"A plain run didn't finish. See {self.folder / label}.txt")
        return session

    def run_probed(self, tests, marked, options):
        """Return the session, and its tests in the JSON report."""
        reports = self.folder / "reports"
        shutil.rmtree(reports, ignore_errors=True)
        arguments = ["-praceprobe", f"--race-seed={options.seed}", "--race-explain=5s"]
        orders = {"marked": marked, "trials": options.trials}
        session = self._pytest("probed", arguments, orders, tests)[1]
        written = [json.loads(path.read_bytes()) for path in reports.glob("*.json")]
        return session, [test for report in written for test in report["tests"]]


def evenly(tests, most):
    count = min(most, len(tests))
    return [tests[index * len(tests) // count] for index in range(count)]


def choose(facts, most):
    """Take quick tests, in order. One in five may have no concurrency and no wider fixture."""
    quick = [test for test, one in facts.items() if one["seconds"] <= SLOWEST_SECONDS]
    wanted = [t for t in quick if facts[t]["is_concurrent"] or facts[t]["has_wider_fixture"]]
    others = evenly([test for test in quick if test not in wanted], min(most, len(wanted)) // 5)
    chosen = {*others, *evenly(wanted, most - len(others))}
    return [test for test in quick if test in chosen]


def compare(plain, again, probed, marked, racy):
    """Return what is unsteady in two plain sessions, and the probed one's differences by title.

    `racy` are the marked tests that have failed by a real race.
    """
    unprobed = [test for test in plain.outcomes if test not in marked]
    paths = sorted({*plain.files, *again.files, *probed.files})
    unsteady = [test for test in unprobed if plain.outcomes[test] != again.outcomes[test]]
    unsteady_paths = [path for path in paths if plain.files.get(path) != again.files.get(path)]
    most_left = max(len(plain.processes_left), len(again.processes_left))
    passed = [t for t in marked if plain.outcomes[t] == again.outcomes[t] == "passed"]
    unread = [t for t in passed if probed.outcomes.get(t) == "failed" and t not in racy]
    statuses = [f"{test} fails, and isn't labelled a real race" for test in unread]
    right = {1} if racy else {plain.status, again.status}
    if not unread and probed.status not in right:
        statuses.append(f"{probed.status}, not {min(right)}")
    return [*unsteady, *unsteady_paths], {
        "tests differ": [
            f"{test}: {outcome}, not {plain.outcomes[test]}"
            for test in unprobed
            if (outcome := probed.outcomes.get(test, "didn't run"))
            not in (plain.outcomes[test], again.outcomes[test])
        ],
        "files differ": [
            path
            for path in paths
            if path not in unsteady_paths and probed.files.get(path) != plain.files.get(path)
        ],
        "exit status differs": statuses,
        "more processes left": probed.processes_left[most_left:],
    }


def run_suite(name, options):
    """Return the counts for the suite's row, and its differences as (title, what)."""
    project = Project(SUITES[name], options.work / name)
    facts = project.survey()
    tests = choose(facts, options.most)
    row = {
        "tests": len(tests),
        "start threads or processes": sum(facts[test]["is_concurrent"] for test in tests),
        "use wider fixtures": sum(facts[test]["has_wider_fixture"] for test in tests),
    }
    if options.survey_only:
        return row, []
    marked = tests[options.seed % 2 :: 2]
    plain, again = (project.run_plain(tests, label) for label in ("plain", "plain-again"))
    probed, entries = project.run_probed(tests, marked, options)
    failed = [test for test in marked if probed.outcomes.get(test) == "failed"]
    racy = [test for test in failed if RACE in (label_of(name, test) or ())]
    unsteady, differences = compare(plain, again, probed, marked, racy)
    tried = {entry["nodeid"] for entry in entries if entry["trials"]}
    differences["tests differ"] += [
        f"{test}: {probed.outcomes.get(test, 'never ended')}, with no trial"
        for test in marked
        if test not in tried and plain.outcomes[test] == "passed"
    ]
    row |= {
        "probed": len(tried),
        "provoked trials": sum(entry["provoked"]["trials"] for entry in entries),
        "real races": len(racy),
        "unsteady": len(unsteady),
        **{title: len(found) for title, found in differences.items()},
    }
    return row, [(title, what) for title, found in differences.items() for what in found]


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--suites", nargs="+", choices=SUITES, default=list(SUITES), metavar="NAME", help="all")
    add("--most", type=int, default=110, help="of each suite's tests; default: 110")
    add("--trials", type=int, default=4, help="for each probed test; default: 4")
    add("--seed", type=int, default=1, help="an even one probes the other half; default: 1")
    add("--survey-only", action="store_true", help="only download, survey and count the tests")
    add("--work", type=Path, default=CACHE / "no-harm", help="keeps releases, surveys and output")
    parser.epilog = f"suites: {', '.join(SUITES)}"
    options = parser.parse_args()
    options.work = options.work.resolve()
    return options


def main():
    options = parse_options()
    # A shell's background job ignores it, and the suites would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    adopt_orphans()

    totals, differences = Counter(), []
    print_header("suite", *TITLES, "seconds")
    for name in options.suites:
        began = time.monotonic()
        row, found = run_suite(name, options)
        totals.update(row)
        differences += [(name, *one) for one in found]
        print_row(name, *(row.get(title, "") for title in TITLES), round(time.monotonic() - began))
    print_row("all", *(totals.get(title, "") for title in TITLES), "")
    if differences:
        print()
        print_header("suite", "difference", "what")
        for difference in differences:
            print_row(*difference)
        print(f"\nWhat each probed run printed is in {options.work}/SUITE/probed.txt")
    results = {
        f"At least {LEAST_TESTS} tests, most with threads or processes, some with wider fixtures": (
            LEAST_TESTS <= totals["tests"] < 2 * totals["start threads or processes"]
            and totals["use wider fixtures"] > 0
        )
    }
    if not options.survey_only:
        results["Provoked trials ran"] = totals["provoked trials"] > 0
        results["All else is as under plain pytest"] = not differences
    print("", *(f"{target}: {verdict(met)}" for target, met in results.items()), sep="\n")
    return all(results.values())


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
