"""Runs git in one repository: the user's, a submodule, or a temporary one of ours."""

import contextlib
import functools
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.report import words

STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# For the commits that we make, which are on no branch. The user may have set no name.
IDENTITY = {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in (("NAME", "raceprobe"), ("EMAIL", "raceprobe@localhost"))
}
_SUBMODULE_MODE = "160000"
_PLAIN_REFS = {"GIT_DEFAULT_REF_FORMAT": "files"}  # the format that has a packed-refs file


class GitError(UsageError):
    """git refused a command."""


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Hold back the signals that would leave a checkout half made. git inherits the mask."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def environment_for_another_repository() -> dict[str, str]:
    """Return ours without the variables, such as GIT_DIR, that tie git to the user's checkout."""
    return {name: value for name, value in os.environ.items() if name not in _local_variables()}


@functools.cache
def _local_variables() -> set[str]:
    names = Repository(Path("/"), os.environ).git("rev-parse", "--local-env-vars").split()
    return {name for name in names if not name.startswith("GIT_CONFIG_")}


class Repository:
    """A working tree, and the commit that it had when we came."""

    head: str

    def __init__(self, top: Path, environment: Mapping[str, str]) -> None:
        self.top, self._environment = top, environment

    @staticmethod
    def at(top: Path) -> "Repository":
        """Open a repository other than the one around the working folder."""
        repository = Repository(top, environment_for_another_repository())
        repository.head = repository.git("rev-parse", "--verify", "HEAD")
        return repository

    def git(
        self,
        *arguments: str,
        folder: Path | None = None,
        given: str = "",
        variables: Mapping[str, str] | None = None,
    ) -> str:
        """Run a command to its end, with `given` as its input, and return what it printed."""
        options = ["--literal-pathspecs", "--no-optional-locks", "-c", "core.quotePath=false"]
        try:
            with undisturbed():
                git = subprocess.run(
                    ["git", *options, *arguments],
                    cwd=folder or self.top,
                    env={**self._environment, **(variables or {})},
                    input=os.fsencode(given),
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

    def check_out(self, *target: str, folder: Path | None = None) -> None:
        """The only way in which we change a working tree. git refuses to overwrite any edit.

        Left to itself it would overwrite ignored files, and with `submodule.recurse` set, edits
        in submodules.
        """
        careful = ("--no-overwrite-ignore", "--no-recurse-submodules")
        self.git("checkout", "--quiet", *careful, *target, "--", folder=folder)

    def submodules(self, commit: str) -> dict[Path, str]:
        """Map the folder of each submodule that a commit has and is present, to its commit."""
        entries = (entry.partition("\t") for entry in self.paths("ls-tree", "-r", commit))
        return {
            Path(path): details.split()[2]
            for details, _, path in entries
            if details.startswith(_SUBMODULE_MODE) and (self.top / path / ".git").exists()
        }

    def with_files_of_head(self, commit: str, paths: Sequence[str]) -> str:
        """Return a commit like this one, but with `head`'s version of some files."""
        if not paths:
            return commit
        entries = self.git("ls-tree", "-z", self.head, "--", *paths)
        with tempfile.TemporaryDirectory(prefix="raceprobe-") as folder:
            own_index = {"GIT_INDEX_FILE": f"{folder}/index"}
            self.git("read-tree", "--no-recurse-submodules", commit, variables=own_index)
            self.git("update-index", "-z", "--index-info", given=entries, variables=own_index)
            tree = self.git("write-tree", variables=own_index)
        message = "raceprobe bisect: the parent, with a newer test"
        return self.git(
            "commit-tree", "--no-gpg-sign", "-p", commit, "-m", message, tree, variables=IDENTITY
        )

    def lend_commits(self, folder: Path) -> "Repository":
        """Make a repository with no files yet, which reads its commits from this one.

        Unlike `git worktree add`, this registers nothing here, so a killed run leaves nothing.
        """
        folder.mkdir(parents=True, exist_ok=True)
        new = Repository(folder, environment_for_another_repository())
        new.head = self.head
        hashes = self.git("rev-parse", "--show-object-format")
        new.git(
            "init", "--quiet", "--template=", f"--object-format={hashes}", variables=_PLAIN_REFS
        )
        new.git("config", "core.hooksPath", os.devnull)
        new.git("config", "core.fsmonitor", "false")
        objects = self.top / self.git("rev-parse", "--git-path", "objects")
        (folder / ".git/objects/info/alternates").write_bytes(os.fsencode(objects) + b"\n")
        # A package may take its version from the tags. One file is quicker than one for each.
        kinds = ("refs/tags", "refs/replace")
        refs = self.git("for-each-ref", "--format=%(objectname) %(refname)", *kinds)
        (folder / ".git/packed-refs").write_bytes(os.fsencode(refs and f"{refs}\n"))
        new.git("update-ref", "--no-deref", "HEAD", self.head)
        return new
