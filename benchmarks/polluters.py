"""Seconds to find the test that pollutes another, beside detect-test-pollution.

A suite is written with 500 tests in 25 modules, and then one that fails only after one of them.
Plain pytest runs it once, for the JUnit file. Then each tool is timed from its command to its exit:
`pytest --race-from` with default settings, and `detect-test-pollution --failing-test`. A run counts
only if it names the polluter. Ours must also name its line, and confirm a replay.

The plugin first tries the tests whose code has the same rare names as the victim's. In the rows
with no clue, every test's code is alike and only its data differs, so it has to run them all.

A cell is the median over the polluter's places in the suite. Exits 1 if the plugin isn't twice as
fast in every row.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from case_files import install
from harness import only_plugins, print_header, print_row, probe, run_pytest, verdict

PEER = "detect-test-pollution==1.2.0"
TARGET = 2.0
TESTS_PER_MODULE = 20
# What each module imports, the seconds that each test takes, and whether the polluter stands out.
SUITES = {
    "empty": ("", 0.0, True),
    "10ms": ("", 0.01, True),
    "torch": ("import torch", 0.0, True),
    "empty-no-clue": ("", 0.0, False),
    "10ms-no-clue": ("", 0.01, False),
}
POLLUTING_LINE = 'settings.OPTIONS["precision"] = "bf16"'
COMMON_LINE = "settings.OPTIONS.update(settings.CASES.get({}, ()))"
VICTIM = "tests/test_zz.py::test_victim"


def write_suite(folder, kind, tests, place):
    """Return the polluter's id and line. One test in ten leaves something harmless behind."""
    imports, seconds, has_clue = SUITES[kind]
    polluting = POLLUTING_LINE if has_clue else COMMON_LINE.format(place)
    (folder / "pytest.ini").write_text("[pytest]\npythonpath = .\n")
    cases = {place: {"precision": "bf16"}}
    settings = f'OPTIONS = {{"precision": "fp32"}}\nCALLS = []\nCASES = {cases}\n'
    (folder / "settings.py").write_text(settings)
    (folder / "tests").mkdir()
    head = f"import time\n{imports}\nimport settings\n"
    for first in range(0, tests, TESTS_PER_MODULE):
        text = head
        for number in range(first, min(tests, first + TESTS_PER_MODULE)):
            harmless = "pass" if number % 10 else f"settings.CALLS.append({number})"
            usual = "pass" if has_clue else COMMON_LINE.format(number)
            lines = (f"time.sleep({seconds})", harmless, polluting if number == place else usual)
            text += f"\ndef test_{number}():\n" + "".join(f"    {line}\n" for line in lines)
        (folder / f"tests/test_{first:04}.py").write_text(text)
    check = 'assert settings.OPTIONS["precision"] == "fp32"'
    body = f"\ndef test_victim():\n    time.sleep({seconds})\n    {check}\n"
    (folder / "tests/test_zz.py").write_text(head + body)
    return f"tests/test_{place - place % TESTS_PER_MODULE:04}.py::test_{place}", polluting


def time_ours(folder, polluter, line):
    run = probe("--race-from=night.xml", cwd=folder)
    [finding] = run.tests[0]["findings"] or run.abort("It found nothing")
    is_right = finding["conditions"] == [{"kind": "earlier_test", "value": [polluter]}]
    if not (is_right and finding["replay"] and finding["order"][0]["text"] == line):
        run.abort("It didn't name the polluter and its line, with a replay")
    return run.wall_seconds


def time_peer(folder, polluter):
    program = "from detect_test_pollution import main; main()"  # as its script does
    command = [sys.executable, "-c", program, "--tests=tests"]
    environment = {
        **os.environ,
        "PYTHONPATH": str(install([PEER], "--no-deps")),
        "PYTEST_ADDOPTS": " ".join(only_plugins([])),
    }
    began = time.perf_counter()
    done = subprocess.run(
        [*command, f"--failing-test={VICTIM}"],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
    )
    if f"the polluting test is: {polluter}" not in done.stdout:
        sys.exit(f"{done.stdout}{done.stderr}\n{PEER} didn't name the polluter")
    return time.perf_counter() - began


def measure(kind, tests, place):
    with tempfile.TemporaryDirectory(prefix="raceprobe-polluters-") as name:
        folder = Path(name)
        polluter, line = write_suite(folder, kind, tests, place)
        run_pytest("--junitxml=night.xml", cwd=folder)
        return time_ours(folder, polluter, line), time_peer(folder, polluter)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--tests", type=int, default=500, help="that run before the victim")
    parser.add_argument("--places", type=int, default=2, help="of the polluter, evenly spread")
    args = parser.parse_args()
    places = [(2 * one + 1) * args.tests // (2 * args.places) for one in range(args.places)]
    print_header("suite", "raceprobe", PEER, "times as fast", f"target: {TARGET:g}")
    ratios = []
    for kind in args.suites:
        runs = [measure(kind, args.tests, place) for place in places]
        ours, theirs = map(median, zip(*runs, strict=True))
        ratios.append(theirs / ours)
        cells = (f"{ours:.1f} s", f"{theirs:.1f} s", f"{ratios[-1]:.1f}")
        print_row(kind, *cells, verdict(ratios[-1] >= TARGET))
    return int(min(ratios) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
