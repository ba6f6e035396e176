"""`raceprobe bisect`: names the commit that brought in one of a report's findings."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_raceprobe.cli import rerun
from pytest_raceprobe.cli.bisect import excerpt
from pytest_raceprobe.cli.bisect.checkout import Checkout
from pytest_raceprobe.cli.bisect.examining import Examiner
from pytest_raceprobe.cli.bisect.in_copy import InCopy
from pytest_raceprobe.cli.bisect.in_place import InPlace
from pytest_raceprobe.cli.bisect.narrowing import CannotTell, Narrowing
from pytest_raceprobe.cli.bisect.place import Place, Unusable
from pytest_raceprobe.cli.bisect.repository import STOPPING_SIGNALS
from pytest_raceprobe.cli.reports import show
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.processes.workspace import Workspace
from pytest_raceprobe.report import files, fixes, verdict, words
from pytest_raceprobe.report.model import Entry, Finding, Report

_CANNOT_TELL, _INTERRUPTED = 1, 130


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "bisect",
        help="name the commit that brought in a finding",
        description="Search the commits from REF to HEAD for the first that has a finding, with "
        "its replay. Run it in the folder in which the tests ran. It works in a temporary copy, "
        "or if the test needs the checkout itself, moves that and puts it back. "
        "Give pytest any options that the test needs in PYTEST_ADDOPTS.",
        epilog="Exits 0 if it names a commit, 1 if it can't tell, and 2 for bad usage.",
    )
    parser.add_argument("report", metavar="REPORT", help="a JSON report, from --race-json")
    parser.add_argument(
        "--good", required=True, metavar="REF", help="a commit from before the failure"
    )
    parser.add_argument(
        "-k", default="", metavar="TEXT", help="the finding with TEXT in its test or summary"
    )
    parser.set_defaults(handler=_handle)


def _handle(args: argparse.Namespace) -> int:
    report = files.read_report(args.report)
    entry, finding = _choose(report, args.k)
    checkout = Checkout()
    checkout.refuse_if_unfit()
    good = checkout.last_common(args.good)
    rerun.locate(entry, finding)
    _say(f"{words.one_line(entry.nodeid)}: {words.one_line(finding.summary)}\n")
    to_do: list[str] = []
    # The workspace's janitor removes the copies, however this process ends.
    with _interruptible(), contextlib.closing(Workspace()) as workspace:
        search = _Search(checkout, good, report, entry, finding, Path(workspace.scratch("")))
        try:
            commit = search.in_copy() or search.in_place(to_do.append)
        except CannotTell as why:
            _say(f"\nCan't tell: {why}")
            return _CANNOT_TELL
        except KeyboardInterrupt:
            _say("\nInterrupted." + ("" if to_do else " The checkout is as it was found."))
            return _INTERRUPTED
        finally:
            for text in to_do:
                show(words.printable(f"raceprobe: {text}").split("\n"), sys.stderr)
    _say("\n".join(["", *excerpt.excerpt(checkout, commit, finding), ""]))
    _say("It comes at this commit, and not at its parent:")
    _say(checkout.describe(commit, "%H %s%n%an, %as"))
    return 0


@dataclass(frozen=True)
class _Search:
    """The search for one finding's commit, in either place. `folder` is for its own files."""

    checkout: Checkout
    good: str
    report: Report
    entry: Entry
    finding: Finding
    folder: Path

    def in_copy(self) -> str | None:
        """Return the commit, or None if a copy can't give it."""
        try:
            examiner = self._examiner(InCopy(self.checkout, self.folder))
            if not examiner.can_pass_at_head():
                raise Unusable("the test never passes there. It may need untracked files")
            return self._narrow(examiner)
        except Unusable as why:
            _say(f"A temporary copy won't do: {why}.")
        except CannotTell:
            # The copy may be at fault: an old commit may need a build product, for one.
            _say("A temporary copy gave no answer.")
        return None

    def in_place(self, tell: Callable[[str], None]) -> str:
        self.checkout.refuse_if_unfit()  # again, since the user was free to work meanwhile
        back = self.checkout.git("branch", "--show-current") or self.checkout.head
        _say(f"Moving the checkout itself. If this is killed, `git checkout {back}` goes back.\n")
        try:
            place = InPlace(self.checkout, tell)
            with place.borrowed():
                return self._narrow(self._examiner(place))
        except Unusable as why:
            raise CannotTell(f"the checkout can't be used: {why}.") from None

    def _examiner(self, place: Place) -> Examiner:
        return Examiner(self.checkout, place, self.report, self.entry, self.finding, self.folder)

    def _narrow(self, examiner: Examiner) -> str:
        history = self.checkout.lend_commits(self.folder / "history")
        test_file = self.entry.nodeid.partition("::")[0]
        is_in_the_test = excerpt.cause_files(self.finding) == {test_file}
        return Narrowing(history, examiner, self.good, _say).run(is_in_the_test=is_in_the_test)


def _say(text: str) -> None:
    show(words.printable(text).split("\n"), sys.stdout)


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Make a signal that asks us to stop act as Ctrl-C does, unless it's being ignored."""
    heeded = [one for one in STOPPING_SIGNALS if signal.getsignal(one) != signal.SIG_IGN]
    before = {one: signal.signal(one, signal.default_int_handler) for one in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _choose(report: Report, text: str) -> tuple[Entry, Finding]:
    """Take the most pressing of one test's findings that match."""
    everything = [(entry, finding) for entry in report.tests for finding in entry.findings]
    if not everything:
        raise UsageError("this report has no finding, so there is nothing to search for")
    matching = [pair for pair in everything if rerun.matches(text, *pair)]
    if not matching:
        raise UsageError(f"-k: no finding matches {text!r}. There are:\n{_listed(everything)}")
    usable = [pair for pair in matching if fixes.to_recheck(*pair).replay]
    if not usable:
        raise UsageError(
            "no replay or schedule was kept for this finding. Probe its test again with more "
            "trials, or if it fails every time, use `git bisect run pytest`"
        )
    usable = [pair for pair in usable if not verdict.only_warns(*pair)] or usable
    if len({entry.nodeid for entry, _ in usable}) > 1:
        raise UsageError(f"several tests have findings. Choose one with -k:\n{_listed(usable)}")
    entry, finding = max(usable, key=lambda pair: (pair[1].is_target, bool(pair[1].confirmed)))
    if (command := rerun.command_of(finding)) and command[0] != "pytest":
        raise UsageError(
            f"this finding is replayed by `{words.one_line(command[0])}`, and only one of a plain "
            "pytest can be bisected. Give its replay command to `git bisect run`"
        )
    return entry, finding


def _listed(pairs: list[tuple[Entry, Finding]]) -> str:
    return "\n".join(f"  {words.one_line(f'{one.nodeid}: {its.summary}')}" for one, its in pairs)
