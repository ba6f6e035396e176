"""Runs the test in the user's own checkout, and puts that back as it was found.

Files change only by `Repository.check_out`, which git refuses over any edit. So that an edit which
is made meanwhile neither blocks the way nor sways the result, it's first committed, on no branch.
The next checkout then leaves that commit behind, and `git stash apply` brings its edits back.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from pytest_raceprobe.cli import rerun
from pytest_raceprobe.cli.bisect.checkout import Checkout
from pytest_raceprobe.cli.bisect.place import Unusable
from pytest_raceprobe.cli.bisect.repository import IDENTITY, Repository, undisturbed
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.report.model import Entry

Tell = Callable[[str], None]


class InPlace:
    """The checkout and its submodules, for as long as they are `borrowed`."""

    def __init__(self, checkout: Checkout, tell: Tell) -> None:
        """`tell` is given each thing that the user must do to get their work back."""
        self._checkout = checkout
        # git never removes the folder that it runs in, which an old commit may lack.
        self._tree = _WorkingTree(checkout, checkout.folder, tell)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Put back the branch, the files and the submodules, however the block ends."""
        try:
            yield
        finally:
            with undisturbed():
                self._tree.put_back()

    def path(self, original: Path) -> Path:
        return original

    def go_to(self, commit: str, from_head: Sequence[str] = ()) -> None:
        with undisturbed():
            self._tree.go_to(self._checkout.with_files_of_head(commit, from_head))

    def run_pytest(self, test: str, options: Sequence[str]) -> Entry:
        # A file that git changes twice within a second may keep its size, and so its bytecode.
        return rerun.run_pytest(test, options, {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"})


class _WorkingTree:
    """The checkout, or one of its submodules."""

    def __init__(self, repository: Repository, folder: Path, tell: Tell) -> None:
        self._repository, self._folder, self._tell = repository, folder, tell
        self._found = self._left = self._position()
        if self._found[1] != repository.head:
            raise Unusable("its HEAD has changed since the search began")
        # git drops these marks from the files that a checkout changes.
        listed = repository.paths("ls-files", "-v")
        self._marks = {
            "--assume-unchanged": {entry[2:] for entry in listed if entry[0].islower()},
            "--skip-worktree": {entry[2:] for entry in listed if entry[0] in "Ss"},
        }
        self._submodules = {
            path: _WorkingTree(Repository.at(repository.top / path), repository.top / path, tell)
            for path in repository.submodules(repository.head)
        }

    def _position(self) -> tuple[str, str]:
        """Return the branch, which is empty if there is none, and the commit."""
        git = self._repository.git
        return git("branch", "--show-current"), git("rev-parse", "HEAD")

    def go_to(self, commit: str) -> None:
        if self._position() != self._left:
            raise Unusable("someone else has committed or checked out there meanwhile")
        self._move("--detach", commit)
        for path, its_commit in self._repository.submodules(commit).items():
            if path in self._submodules:
                self._submodules[path].go_to(its_commit)

    def put_back(self) -> None:
        branch, commit = self._found
        top, back = self._repository.top, f"`git checkout {branch or commit}`"
        try:
            if (position := self._position()) != self._left:
                self._tell(
                    f"someone else has committed or checked out in {top} meanwhile, so it's left "
                    f"at {position[0] or position[1]}. {back} goes back"
                )
            elif position != self._found:
                self._move(branch or commit)
            self._restore_marks()
        except UsageError as error:
            self._tell(f"{top} can't be put back: {error}\nWhen that is mended, run {back}")
        for submodule in self._submodules.values():
            submodule.put_back()

    def _move(self, *target: str) -> None:
        try:
            self._set_edits_aside()
            self._repository.check_out(*target, folder=self._folder)
        finally:  # a hook may fail after the move
            self._left = self._position()

    def _set_edits_aside(self) -> None:
        """Commit what the test or the user has edited, staged or not. No file is touched."""
        git = self._repository.git
        if in_the_way := self._new_files_that_head_tracks():
            git("add", "--force", "--", *in_the_way)
        status = ("--porcelain", "--untracked-files=no", "--ignore-submodules=all")
        if not git("status", *status):
            return
        # `git stash create` refuses a file that was announced with `git add -N`.
        announced = ("--name-only", "--no-renames", "--diff-filter=A")
        if names := self._repository.paths("diff", *announced):
            git("add", "--force", "--", *names)
        if not (stash := git("stash", "create", variables=IDENTITY)):
            return
        top = self._repository.top
        self._tell(f"edits made meanwhile are set aside. In {top}, run: git stash apply {stash}")
        # A stash's second parent is the index as it was. What has been staged since then stays.
        git("read-tree", "--no-recurse-submodules", "-m", "-i", f"{stash}^2", stash)
        reason = "raceprobe bisect: edits set aside"
        git("update-ref", "--no-deref", "--create-reflog", "-m", reason, "HEAD", stash)

    def _new_files_that_head_tracks(self) -> list[str]:
        """List the untracked files that would block the way back. None was there at the start."""
        repository = self._repository
        lacking = ("--cached", "--name-only", "--no-renames", "--diff-filter=D", repository.head)
        names = repository.paths("diff", *lacking, "--")
        return [name for name in names if (repository.top / name).is_file()]

    def _restore_marks(self) -> None:
        for option, names in self._marks.items():
            if names and (present := names.intersection(self._repository.paths("ls-files"))):
                given = "".join(f"{name}\0" for name in present)
                self._repository.git("update-index", option, "-z", "--stdin", given=given)
