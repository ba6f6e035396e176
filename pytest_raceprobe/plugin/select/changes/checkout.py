"""The files of a git checkout that differ from a ref, in its submodules too."""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from pytest_raceprobe.errors import UsageError

_SUBMODULE_MODE = "160000"


class _Repository:
    """One working tree, in which git is run."""

    def __init__(self, top: Path) -> None:
        self.top = top

    def git(self, *arguments: str, problem: str = "git failed") -> bytes:
        try:
            git = subprocess.run(
                ["git", *arguments], cwd=self.top, stdin=subprocess.DEVNULL, capture_output=True
            )
        except OSError as error:
            raise UsageError(f"--race-changed: can't run git: {error.strerror}") from None
        if git.returncode:
            said = git.stderr.decode(errors="replace").strip()
            raise UsageError(f"--race-changed: {problem}" + (f" ({said})" if said else ""))
        return git.stdout

    def words(self, *arguments: str) -> Iterator[str]:
        return map(os.fsdecode, self.git(*arguments).split(b"\0")[:-1])

    def answer(self, *arguments: str) -> str | None:
        """Return the one word that git prints, or None if it fails."""
        try:
            return self.git(*arguments).decode().strip()
        except UsageError:
            return None


class Checkout:
    """What differs between the working tree and the commit at which it parted from a ref."""

    def __init__(self, ref: str, folder: Path) -> None:
        outside = f"{folder} isn't in a git checkout"
        top = _Repository(folder).git("rev-parse", "--show-toplevel", problem=outside)
        self.top = Path(os.fsdecode(top.removesuffix(b"\n")))
        self.warnings: list[str] = []
        self.python_files: list[Path] = []
        # Each changed file, with where git has its earlier text if it had one.
        self.changed: dict[Path, tuple[_Repository, str] | None] = {}
        repository = _Repository(self.top)
        self._compare(repository, self._base(repository, ref))

    def earlier_text(self, path: Path) -> bytes | None:
        """Of a changed file. It's None for one that is new."""
        where = self.changed[path]
        return where and where[0].git("cat-file", "blob", where[1])

    def _base(self, repository: _Repository, ref: str) -> str:
        unknown = f"git doesn't know the ref {ref!r}. In a shallow clone, fetch it first"
        verify = ("rev-parse", "--quiet", "--verify", "--end-of-options", f"{ref}^{{commit}}")
        commit = repository.git(*verify, problem=unknown).decode().strip()
        # What others have changed in the ref since then is no change of ours.
        if base := repository.answer("merge-base", commit, "HEAD"):
            return base
        result = f"so it's compared with the tip of {ref}, and others' edits there count too"
        if repository.answer("rev-parse", "--is-shallow-repository") == "true":
            self.warnings += [
                f"this clone is too shallow to show where it parted from {ref}, {result}",
                "fetch more with `git fetch --unshallow`, or set `fetch-depth: 0` for "
                "actions/checkout, or `GIT_DEPTH: 0` on GitLab",
            ]
        else:
            self.warnings.append(f"HEAD has no commit in common with {ref}, {result}")
        return commit

    def _compare(self, repository: _Repository, base: str | None) -> None:
        """With no base, every file is new."""
        top, nested = repository.top, set()
        for line in repository.words("ls-files", "-z", "--stage"):
            details, _, name = line.partition("\t")
            if details.startswith(_SUBMODULE_MODE):
                nested.add(name)
            else:
                self._add(top / name, is_new=base is None)
        for name in repository.words("ls-files", "-z", "--others", "--exclude-standard"):
            self._add(top / name, is_new=True)
        moved_from = {}
        diff = ("diff", "-z", "--name-status", "--find-renames", "--ignore-submodules=dirty")
        words = repository.words(*diff, base, "--") if base else iter(())
        for status in words:
            old = next(words)
            new = next(words) if status[0] in "RC" else old
            if new in nested:
                moved_from[new] = old
            else:
                self.changed[top / new] = (
                    None if status[0] in "AC" else (repository, f"{base}:{old}")
                )
        for name in sorted(nested):
            was = base and f"{base}:{moved_from.get(name, name)}"
            self._compare_submodule(
                top / name, was and repository.answer("rev-parse", "--verify", was)
            )

    def _add(self, path: Path, *, is_new: bool) -> None:
        # A virtual environment inside the checkout may be untracked, and so look new.
        if "site-packages" in path.parts[len(self.top.parts) :] or "__pycache__" in path.parts:
            return
        if path.suffix == ".py":
            self.python_files.append(path)
        if is_new:
            self.changed[path] = None

    def _compare_submodule(self, top: Path, base: str | None) -> None:
        if not (top / ".git").exists():  # it isn't checked out
            return
        submodule = _Repository(top)
        if base is not None and submodule.answer("cat-file", "-t", base) != "commit":
            name = top.relative_to(self.top)
            self.warnings.append(
                f"the submodule {name} lacks its earlier commit, so all of it counts as new. "
                f"Fetch that with `git -C {name} fetch origin {base}`"
            )
            base = None
        self._compare(submodule, base)
