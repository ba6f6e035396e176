"""Drives git's bisect from two checked ends to a commit that is confirmed beside its parents."""

import shlex
from collections.abc import Callable

from pytest_raceprobe.cli.bisect.examining import Examiner, Result
from pytest_raceprobe.cli.bisect.repository import Repository
from pytest_raceprobe.report import words

# git would go on to try every commit of a stretch at which the test can't run.
_MOST_SKIPS_IN_A_ROW = 12
_MOST_LISTED = 10


class CannotTell(Exception):
    """No commit can be named. The message says why, and gives the range if there is one."""


class Narrowing:
    """The search for the first commit that has one finding."""

    def __init__(
        self, history: Repository, examiner: Examiner, good: str, say: Callable[[str], None]
    ) -> None:
        """git keeps the state of its bisect in `history`, which must be a repository of ours."""
        self._history, self._examiner, self._say = history, examiner, say
        self._oldest, self._bad = good, history.head
        self._results: dict[str, Result] = {}
        self._too_old: Result | None = None  # the oldest commit's, if it was skipped

    def run(self, *, is_in_the_test: bool) -> str:
        """Return the commit. `is_in_the_test` says that the cause's lines are all the test's."""
        self._check_ends(is_in_the_test)
        is_thorough = False
        while True:
            self._bisect(is_thorough)
            if (parent := self._confirm()) is None:
                return self._bad
            # A brief search has missed it once, so it may have done so before.
            self._forget(lambda result: result.mark == "good")
            self._bad, is_thorough = parent, True

    def _examine(self, commit: str, label: str, *, thoroughly: bool = False) -> Result:
        self._say(f"{label}: {self._history.name(commit)}")
        result = self._results[commit] = self._examiner.examine(commit, thoroughly=thoroughly)
        carried = " (with HEAD's test)" if result.was_carried else ""
        self._say(f"  {result.mark}{carried}: {words.one_line(result.reason)}")
        return result

    def _forget(self, is_doubted: Callable[[Result], bool]) -> None:
        self._results = {at: one for at, one in self._results.items() if not is_doubted(one)}

    def _check_ends(self, is_in_the_test: bool) -> None:
        result = self._examine(self._bad, "HEAD")
        if result.mark == "good":
            result = self._examine(self._bad, "HEAD again", thoroughly=True)
        if result.mark != "bad":
            raise CannotTell(
                f"the failure doesn't come at HEAD: {result.reason}.\n"
                "Check out a commit that has it, and give pytest its options in PYTEST_ADDOPTS."
            )
        result = self._examine(self._oldest, "--good")
        if result.mark == "bad" and result.was_carried and is_in_the_test:
            self._say("  The cause is in the test itself, so a commit that lacks that is good.")
            self._examiner.may_carry = False
            del self._results[self._oldest]
        elif result.mark == "bad":
            raise self._is_older()
        elif result.mark == "skip":
            self._too_old = result

    def _mark(self, result: Result) -> str:
        """A commit that is skipped for the same reason as the oldest lies before the answer too.

        git would otherwise try every one of them. No such commit can confirm an answer.
        """
        return "good" if result == self._too_old else result.mark

    def _goods(self, *, surely: bool = False) -> list[str]:
        def is_good(result: Result) -> bool:
            if surely:
                return result.mark == "good" and result.is_sure
            return self._mark(result) == "good"

        known = (commit for commit, result in self._results.items() if is_good(result))
        return list(dict.fromkeys([self._oldest, *known]))

    def _suspects(self, *, surely: bool = False) -> list[str]:
        """List the commits that may be the first bad one, the latest first."""
        goods = self._goods(surely=surely)
        return self._history.git("rev-list", self._bad, "--not", *goods, "--").split()

    def _has_untried(self) -> bool:
        return any(commit not in self._results for commit in self._suspects())

    def _bisect(self, is_thorough: bool) -> None:
        git, skips = self._history.git, 0
        git("bisect", "reset")
        git("bisect", "start", "--no-checkout", self._bad, *self._goods(), "--")
        while self._has_untried() and skips < _MOST_SKIPS_IN_A_ROW:
            commit = git("rev-parse", "BISECT_HEAD")
            if commit not in self._results:
                label = f"{len(self._suspects())} commits left"
                self._examine(commit, label, thoroughly=is_thorough)
            mark = self._mark(self._results[commit])
            skips = skips + 1 if mark == "skip" else 0
            self._bad = commit if mark == "bad" else self._bad
            if self._has_untried():  # git fails when only skipped commits are left
                git("bisect", mark, commit)
        if len(self._suspects()) > 1:
            raise self._undecided("the commits before the first that has it can't be judged")

    def _confirm(self) -> str | None:
        """Examine the commit and its parents afresh. Return a parent that has the failure too."""
        if self._examine(self._bad, "confirming", thoroughly=True).mark != "bad":
            unsteady, self._bad = self._bad, self._history.head
            self._forget(lambda result: result.mark != "skip")
            raise self._undecided(f"it came at {self._short(unsteady)}, and then not again")
        for parent in self._history.describe(self._bad, "%P").split():
            result = self._examine(parent, "its parent", thoroughly=True)
            if result.mark == "bad" and parent == self._oldest:
                raise self._is_older()
            if result.mark == "bad":
                return parent
            if result.mark != "good" or not result.is_sure:
                raise self._undecided(
                    f"{self._short(self._bad)} has the failure, but its parent can't be shown to "
                    f"be without it ({result.reason})"
                )
        return None

    def _short(self, commit: str) -> str:
        return self._history.describe(commit, "%h")

    def _is_older(self) -> CannotTell:
        newer = ""
        if self._results[self._oldest].was_carried:
            newer = (
                "\nThat was with HEAD's test. If the fault is the test's own, see `git log "
                f"{self._short(self._oldest)}.. -- {shlex.quote(self._examiner.file)}`."
            )
        return CannotTell(
            f"the failure comes at --good too, so it's from {self._short(self._oldest)} or an "
            "earlier commit.\nGive an older --good. If the tests import an installed copy of the "
            f"project, no commit changes that: install it with `pip install -e`.{newer}"
        )

    def _undecided(self, why: str) -> CannotTell:
        suspects = self._suspects(surely=True)
        lines = [f"{why}.", "It came with one of these, the latest first:"]
        for commit in suspects[:_MOST_LISTED]:
            result = self._results.get(commit)
            said = f"  ({result.mark}: {words.one_line(result.reason)})" if result else ""
            lines.append(f"  {self._history.name(commit)}{said}")
        lines += ["  ..."] if len(suspects) > _MOST_LISTED else []
        before = [*self._history.describe(suspects[-1], "%P").split(), self._oldest][0]
        span = f"{self._short(before)}..{self._short(self._bad)}"
        lines.append(f"The range is {span}, of {words.count(len(suspects), 'commit')}.")
        return CannotTell("\n".join(lines))
