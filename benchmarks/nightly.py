"""Two nights of a job that chooses its own tests.

It writes a suite of 2,000 tests with three planted races, and a JUnit file that names those three
among 30 others, six of them concurrent and correct. The first night must explain all three within
its budget, and show them on the last screen and at the top of the page. Then one race is fixed and
the lines of the others move. The second night, with the first as its history, must call one
finding gone and two known.
"""

import argparse
import random
import re
import sys
import tempfile
from pathlib import Path

from harness import print_header, print_row, run_pytest, verdict

MODULES, TESTS_EACH = 40, 50
CORRECT_CONCURRENT, SEQUENTIAL = 6, 24
SCREEN_LINES = 60
HEADER = """\
import multiprocessing, threading


def together(*jobs):
    threads = [threading.Thread(target=job) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
"""
RACES = {
    "test_lost_update": """
    account = {"balance": 0}

    def deposit():
        balance = account["balance"]
        account["balance"] = balance + 1

    together(deposit, deposit)
    assert account["balance"] == 2
""",
    "test_made_twice": """
    cache, made = {}, []

    def connect():
        if "connection" not in cache:
            cache["connection"] = object()
            made.append(cache["connection"])

    together(connect, connect)
    assert len(made) == 1
""",
    "test_read_before_written": """
    context = multiprocessing.get_context("fork")
    path, started = tmp_path / "config", context.Event()

    def work():
        started.wait()
        assert path.read_text() == "ready"

    worker = context.Process(target=work)
    worker.start()
    started.set()
    path.write_text("ready")
    worker.join()
    assert worker.exitcode == 0
""",
}
FIXED = "test_lost_update"
CORRECT = """
    account, lock = {"balance": 0}, threading.Lock()

    def deposit():
        with lock:
            balance = account["balance"]
            account["balance"] = balance + 1

    together(deposit, deposit)
    assert account["balance"] == 2
"""
PLAIN = """
    assert sorted(range(9, -1, -1)) == list(range(10))
"""


def write_suite(folder, seed, *, second_night):
    """The same tests in the same places for one seed."""
    named = len(RACES) + CORRECT_CONCURRENT + SEQUENTIAL
    places = random.Random(seed).sample(range(MODULES * TESTS_EACH), named)
    special = dict(zip(places, RACES.items(), strict=False))
    for place in places[len(RACES) : len(RACES) + CORRECT_CONCURRENT]:
        special[place] = (f"test_{place}", CORRECT)
    (folder / "pytest.ini").write_text("[pytest]\n")
    cases = []
    for module in range(MODULES):
        parts = ["# An edit that moves every line.\n" * second_night + HEADER]
        for place in range(module * TESTS_EACH, (module + 1) * TESTS_EACH):
            name, body = special.get(place, (f"test_{place}", PLAIN))
            body = CORRECT if second_night and name == FIXED else body
            parts.append(f"def {name}({'tmp_path' * ('tmp_path' in body)}):{body}")
            failure = "<failure/>" * (place in places)
            cases.append(f'<testcase classname="test_m{module}" name="{name}">{failure}</testcase>')
        (folder / f"test_m{module}.py").write_text("\n\n".join(parts))
    (folder / "junit.xml").write_text(f"<testsuite>{''.join(cases)}</testsuite>")


def night(folder, number, args):
    write_suite(folder, args.seed, second_night=number == 2)
    run = run_pytest(
        *("--race-from=junit.xml", f"--race-budget={args.budget}", "--race-history=history"),
        *(f"--race-seed={args.seed + number}", f"--race-html=night-{number}.html"),
        plugins=["raceprobe"],
        env={"COLUMNS": "120"},
        cwd=folder,
        report=True,
        keep=folder / "history" / f"night-{number}",
    )
    return run, {test["nodeid"].rpartition("::")[2]: test for test in run.tests}


def main(folder, args):
    missed = []

    def check(what, got, wanted):
        print_row(what, got, wanted, verdict(got == wanted))
        missed.extend([what] * (got != wanted))

    def races_with(tests, is_so):
        return sum(any(map(is_so, tests[name]["findings"])) for name in RACES)

    first, tests = night(folder, 1, args)
    print_header("measure", "result", "target", "")
    check("tests probed", len(tests), len(RACES) + CORRECT_CONCURRENT + SEQUENTIAL)
    check("races explained", races_with(tests, lambda one: one["order"] and one["replay"]), 3)
    check(
        "other tests failed", sum(tests[n]["outcome"] != "passed" for n in {*tests} - {*RACES}), 0
    )
    screen = "\n".join(first.output.splitlines()[-SCREEN_LINES:])
    shown = races_with(tests, lambda one: one["cause"] and one["cause"] in screen)
    check(f"causes in the last {SCREEN_LINES} lines", shown, 3)
    page = (folder / "night-1.html").read_text().partition("<body")[2]
    top = list(dict.fromkeys(re.findall(r"\.py::(test_\w+)", page)))[:3]
    check("races among the page's first three tests", len({*top} & {*RACES}), 3)
    second, tests = night(folder, 2, args)
    marks = [one["history"] for test in tests.values() for one in test["findings"]]
    check(
        "second night: tests with a gone finding", sum(bool(t["gone"]) for t in tests.values()), 1
    )
    check("second night: races known", races_with(tests, lambda one: one["history"] == "known"), 2)
    check("second night: findings new", marks.count("new"), 0)
    print(f"\nThe nights took {first.wall_seconds:.0f} s and {second.wall_seconds:.0f} s.")
    return bool(missed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--budget", default="2m", help="for each night")
    parser.add_argument("--seed", type=int, default=1, help="of the tests' places and the pauses")
    parser.add_argument("--keep", type=Path, help="a new folder for the suite and its reports")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="raceprobe-nightly-") as scratch:
        if args.keep:
            args.keep.mkdir(parents=True)
        sys.exit(main((args.keep or Path(scratch)).resolve(), args))
