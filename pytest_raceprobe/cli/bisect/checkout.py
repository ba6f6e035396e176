"""The user's git checkout, and whether it can be bisected."""

import os
from pathlib import Path

from pytest_raceprobe.cli.bisect.repository import GitError, Repository
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.report import words

_UNFINISHED = {
    "BISECT_START": "bisect reset",
    "MERGE_HEAD": "merge --abort",
    "CHERRY_PICK_HEAD": "cherry-pick --abort",
    "REVERT_HEAD": "revert --abort",
    "rebase-merge": "rebase --abort",
    "rebase-apply": "rebase --abort",
}
_MOST_NAMED = 5


class Checkout(Repository):
    """The repository around the working folder."""

    def __init__(self) -> None:
        self.folder = Path.cwd()
        super().__init__(self.folder, os.environ)
        try:
            self.top = Path(self.git("rev-parse", "--show-toplevel"))
            self.head = self.git("rev-parse", "--verify", "HEAD")
        except GitError as error:
            raise UsageError(
                f"{self.folder} isn't in a git checkout that has commits. "
                f"Run this in the folder in which the tests ran ({error})"
            ) from None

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
        status = ["--porcelain", "--no-renames", "--untracked-files=no"]
        status.append("--ignore-submodules=untracked")  # whatever the user's settings hide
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
