"""The user's git checkout: moves it from commit to commit, and puts it back as it was found.

The checkout itself is moved, and no copy of it, so that an editable install follows.
"""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.report import words

STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_UNFINISHED = {
    "BISECT_START": "bisect reset",
    "MERGE_HEAD": "merge --abort",
    "CHERRY_PICK_HEAD": "cherry-pick --abort",
    "REVERT_HEAD": "revert --abort",
    "rebase-merge": "rebase --abort",
    "rebase-apply": "rebase --abort",
}
_MOST_NAMED = 5


class GitError(UsageError):
    """git refused a command."""


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Hold back the signals that would leave a checkout half made. git inherits the mask."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Checkout:
    """The repository around the working folder."""

    def __init__(self) -> None:
        # git never removes the folder that it runs in, which an old commit may lack.
        self._folder = self.top = Path.cwd()
        try:
            self.top = Path(self.git("rev-parse", "--show-toplevel"))
            self.head = self.git("rev-parse", "--verify", "HEAD")
        except GitError as error:
            raise UsageError(
                f"{self._folder} isn't in a git checkout that has commits. "
                f"Run this in the folder in which the tests ran ({error})"
            ) from None
        self.set_aside: list[str] = []  # stashes of the edits that were made meanwhile

    def git(self, *arguments: str, folder: Path | None = None) -> str:
        """Run a command to its end, and return what it printed."""
        try:
            with _undisturbed():
                git = subprocess.run(
                    ["git", "--literal-pathspecs", "-c", "core.quotePath=false", *arguments],
                    cwd=folder or self.top,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                )
        except OSError as error:
            raise UsageError(f"can't run git: {error.strerror}") from None
        if git.returncode:
            said = os.fsdecode(git.stderr or git.stdout).strip()
            raise GitError(f"git {arguments[0]}: {said}")
        return os.fsdecode(git.stdout).removesuffix("\n")

    def paths(self, command: str, *arguments: str) -> list[str]:
        return self.git(command, "-z", *arguments).split("\0")[:-1]

    def name(self, commit: str) -> str:
        """Such as `0123abc Drop the join`."""
        return words.one_line(self.describe(commit, "%h %s"))

    def describe(self, commit: str, layout: str) -> str:
        return self.git("log", "-1", "--no-show-signature", f"--format={layout}", commit, "--")

    def refuse_if_unfit(self) -> None:
        """Raise UsageError, with the cure, for a checkout that can't be bisected and put back."""
        if self.git("rev-parse", "--is-shallow-repository") == "true":
            raise UsageError(
                "this clone is shallow, so it lacks the commits to search. Run "
                "`git fetch --unshallow`, or give actions/checkout `fetch-depth: 0`"
            )
        for marker, cure in _UNFINISHED.items():
            if (self.top / self.git("rev-parse", "--git-path", marker)).exists():
                what = cure.split()[0]
                raise UsageError(f"a {what} is under way here. Finish it, or run `git {cure}`")
        status = ("--porcelain", "--no-renames", "--untracked-files=no")
        if edited := [line[3:] for line in self.paths("status", *status)]:
            names = ", ".join(edited[:_MOST_NAMED]) + ", ..." * (len(edited) > _MOST_NAMED)
            raise UsageError(
                f"the checkout is dirty, with uncommitted edits in {words.one_line(names)}. "
                "Commit them, or run `git stash` now and `git stash pop` afterwards"
            )

    def last_common(self, ref: str) -> str:
        """Return the latest commit of `ref` that HEAD has too."""
        try:
            commit = self.git("rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
        except GitError:
            raise UsageError(
                f"--good: git doesn't know the ref {ref!r}. Give a commit, tag or branch from "
                "`git log --oneline`, or run `git fetch --tags` if it's only on the remote"
            ) from None
        try:
            common = self.git("merge-base", commit, self.head)
        except GitError:
            raise UsageError(f"--good: {ref!r} shares no history with HEAD") from None
        if common == self.head:
            raise UsageError(
                f"--good: {ref!r} isn't older than HEAD. Check out a commit that has the failure, "
                "and give one from before it, such as --good=HEAD~20"
            )
        return common

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Put back the branch, the files and the submodules, however the block ends."""
        listing = ("submodule", "--quiet", "foreach", "--recursive", "pwd")
        folders = [self.top, *map(Path, self.git(*listing).splitlines())]
        places = {folder: self._place(folder) for folder in folders}
        try:
            yield
        finally:
            with _undisturbed():
                self.end_bisect()
                self._clean()
                for folder, place in places.items():
                    within = self._folder if folder == self.top else folder
                    self.git("checkout", "--quiet", place, "--", folder=within)

    def _place(self, folder: Path) -> str:
        branch = self.git("branch", "--show-current", folder=folder)
        return branch or self.git("rev-parse", "HEAD", folder=folder)

    def end_bisect(self) -> None:
        """Under --no-checkout, this moves no file."""
        self.git("bisect", "reset")

    def go_to(self, commit: str) -> None:
        """Raises GitError if that would overwrite a file that git doesn't track."""
        self._clean()
        self.git(
            "checkout", "--quiet", "--detach", "--no-overwrite-ignore", commit, folder=self._folder
        )
        if (self.top / ".gitmodules").exists():
            self.git("submodule", "--quiet", "update", "--checkout", "--no-fetch", "--recursive")

    def carry_back(self, paths: Sequence[str]) -> None:
        """Give this commit HEAD's version of some files, until the next move."""
        self.git("restore", f"--source={self.head}", "--staged", "--worktree", "--", *paths)

    def _clean(self) -> None:
        """Undo `carry_back`. Any other edit is a test's or the user's, and mustn't be lost."""
        if self.paths("diff", "--name-only", "--ignore-submodules"):
            identity = ("-c", "user.name=raceprobe", "-c", "user.email=raceprobe@localhost")
            self.set_aside.append(self.git(*identity, "stash", "create"))
        self.git("reset", "--quiet", "--hard", folder=self._folder)
