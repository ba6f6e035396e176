import contextlib
import os
import pty
import re
import subprocess

import pytest
from plugin_support import module

TESTS = module("""
    def test_before(): ...

    @pytest.mark.raceprobe(6, jitter="off")
    def test_slow():
        time.sleep(0.06)
        assert call() != 1

    def test_after(): ...
""")
EAGER = """
from pytest_raceprobe.report.text import progress

progress._FIRST_LINE_SECONDS = progress._LATER_LINES_SECONDS = 0
"""


@pytest.mark.parametrize(
    ("options", "before", "after"),
    [
        ((), r"test_it.py \.", r"test_it.py F\. +\[100%\]"),
        (("-v",), r".*test_before PASSED .*", r"test_it.py::test_slow FAILED +\[ 66%\]"),
        (("-k", "slow"), r"collected 3 items.*", r"test_it.py F +\[100%\]"),
    ],
    ids=["plain", "verbose", "first"],
)
def test_a_log_gets_whole_lines_and_then_the_result_beside_its_name(
    project, options, before, after
):
    project.write(EAGER, "conftest.py")
    lines = project.run(TESTS, *options).result.outlines
    at = [
        n for n, line in enumerate(lines) if line.startswith("raceprobe: test_it.py::test_slow: ")
    ]
    assert at == list(range(at[0], at[0] + 6))
    assert re.search(r": 6/6 trials, 1 failed, 0:00 left$", lines[at[-1]])
    assert re.fullmatch(before, lines[at[0] - 1])
    assert re.fullmatch(after, lines[at[-1] + 1])


def test_a_terminal_gets_a_live_line_that_is_wiped(project, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    project.write(TESTS)
    ours, theirs = pty.openpty()
    shown = b""
    with subprocess.Popen(project.command("--color=no"), stdout=theirs, stdin=subprocess.DEVNULL):
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while chunk := terminal.read(4096):
                shown += chunk
    live = r"\x1b7 \d/6 trials, [01] failed, [^\x1b]+\x1b\[K\x1b8"
    assert re.search(rf"\ntest_it.py \.({live})+\x1b\[KF\. +\[100%\]", shown.decode())
