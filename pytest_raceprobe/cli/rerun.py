"""Runs a report's test again in a new pytest, and shows its progress."""

import contextlib
import functools
import json
import os
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_raceprobe.cli.reports import show
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.processes.child import Child, last_words
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.report import files, verdict, words
from pytest_raceprobe.report.model import Entry, Finding
from pytest_raceprobe.report.text.progress import Display, Progress

_POLL_SECONDS = 0.25


class NotRun(UsageError):
    """pytest ran no trial of the test."""

    def __init__(self, reason: str, output: str = "") -> None:
        super().__init__(f"pytest ran no trial of it:\n{output or reason}")
        self.reason = reason  # in one line


def progress_display() -> Display:
    """Make a display on standard error."""
    columns = (lambda: shutil.get_terminal_size().columns) if sys.stderr.isatty() else None
    return Display(
        functools.partial(print, end="", file=sys.stderr, flush=True),
        lambda line: show([line], sys.stderr),
        columns,
    )


def matches(text: str, entry: Entry, finding: Finding) -> bool:
    """Whether -k chooses a finding."""
    return text.lower() in f"{entry.nodeid}\n{finding.summary}".lower()


def command_of(finding: Finding) -> list[str]:
    """Return the words that replay a finding, or none if the report doesn't have them."""
    confirmed = finding.replay.command if finding.replay else ""
    try:
        return shlex.split(finding.schedule_command or confirmed)
    except ValueError:
        return []


def locate(entry: Entry, finding: Finding) -> str:
    """Name the test as pytest is to be given it. A node id starts from the rootdir, not here."""
    for target in (*command_of(finding)[-2:-1], entry.nodeid):
        path, separator, name = target.partition("::")
        for folder in (Path.cwd(), *Path.cwd().parents):
            if (folder / path).is_file():
                return f"{folder / path}{separator}{name}"
    raise UsageError("its file isn't here: run this in the folder in which the tests ran")


def run_pytest(
    test: str,
    options: Sequence[str],
    environment: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> Entry:
    """Probe one test, and return its result. Raises NotRun."""
    display, name = progress_display(), words.one_line(test.rpartition("::")[2])
    # The workspace's janitor ends that pytest and removes its folder, however this process ends.
    with contextlib.closing(Workspace()) as workspace:
        folder = Path(workspace.scratch(""))
        command = [sys.executable, "-m", "pytest", test, *options, "--race-no-spread"]
        # All of them, or the project's own settings would have this run replace its files.
        command += [f"--race-{kind}={folder}/out.{kind}" for kind in ("json", "debug")]
        command += [f"--race-{kind}={os.devnull}" for kind in ("html", "markdown")]
        child = Child.command(command, log=f"{folder}/log", env=environment, cwd=cwd)
        with child.kept_in(workspace), contextlib.closing(_Runs(folder / "out.debug")) as runs:
            try:
                while not child.ends_within(_POLL_SECONDS):
                    display.update(name, runs.progress)
            finally:
                display.clear()
        said = last_words(f"{folder}/log")
        path = folder / "out.json"
        tests = files.read_report(path).tests if path.exists() else ()
    if not tests or not tests[0].trials:
        raise NotRun(verdict.reason(tests[0]) if tests else _telling_line(said), said)
    return tests[0]


def _telling_line(output: str) -> str:
    """Pick the last line that pytest has marked as an error, or else its very last."""
    lines = output.splitlines()
    errors = [line.removeprefix("E  ") for line in lines if line.startswith("E  ")]
    errors = errors or [line for line in lines if line.startswith("ERROR")]
    return (errors or lines or ["pytest printed nothing"])[-1].strip()


class _RunCount(Progress):
    """Counts runs of every kind, since few of them are trials."""

    def __str__(self) -> str:
        return f"{words.count(self.trials, 'run')} so far, {self.failures} failed"


class _Runs:
    """Counts the runs in a --race-debug file as it grows."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("a+b")
        self._rest = b""
        self._runs = self._failures = 0

    def progress(self) -> Progress:
        *lines, self._rest = (self._rest + self._file.read()).split(b"\n")
        self._runs += len(lines)
        self._failures += sum(json.loads(line)["finding"] is not None for line in lines)
        return _RunCount(self._runs, None, self._failures, None)

    def close(self) -> None:
        self._file.close()
