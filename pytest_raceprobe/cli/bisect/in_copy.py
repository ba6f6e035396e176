"""Runs the test in a temporary copy of the checkout, so that the user's own never moves.

That gives a right answer only if the test takes the project's files from the copy. Through an
editable install or an absolute path it would get HEAD's code at every commit, and the wrong
commit could be blamed. So each run logs the paths that it uses, and one that leads to a tracked
file of the checkout makes the copy unusable.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from importlib.util import source_from_cache
from pathlib import Path
from urllib.parse import unquote, urlparse

from pytest_raceprobe.cli import rerun
from pytest_raceprobe.cli.bisect.checkout import Checkout
from pytest_raceprobe.cli.bisect.place import Unusable
from pytest_raceprobe.cli.bisect.repository import (
    GitError,
    Repository,
    environment_for_another_repository,
)
from pytest_raceprobe.report import words
from pytest_raceprobe.report.model import Entry


class InCopy:
    """A new working tree for each commit, so nothing that a test wrote needs to be undone."""

    def __init__(self, checkout: Checkout, folder: Path) -> None:
        """`folder` is for its own files. Raises Unusable."""
        self._checkout, self._folder = checkout, folder
        self._copies = 0
        files = [checkout.top / name for name in checkout.paths("ls-files", "--recurse-submodules")]
        folders = {parent for file in files for parent in file.parents}
        self._tracked = {*files, *(folders - set(checkout.top.parents))}
        # A child process would import it unseen.
        for name, source in _editable_installs():
            if source.resolve() in self._tracked:
                raise Unusable(f"{name} is installed from the checkout, as an editable package")

    @property
    def _top(self) -> Path:
        # Under the same name, since the top folder may itself be a package.
        return self._folder / str(self._copies) / self._checkout.top.name

    def path(self, original: Path) -> Path:
        if not original.is_relative_to(self._checkout.top):
            return original
        return self._top / original.relative_to(self._checkout.top)

    def go_to(self, commit: str, from_head: Sequence[str] = ()) -> None:
        shutil.rmtree(self._folder / str(self._copies), ignore_errors=True)
        self._copies += 1
        try:
            self._copy(self._checkout, commit, from_head)
            self.path(self._checkout.folder).mkdir(parents=True, exist_ok=True)
        except (GitError, OSError) as error:  # as in a partial clone, which lacks the old files
            raise Unusable(f"a commit can't be copied: {words.one_line(str(error))}") from None

    def _copy(self, original: Repository, commit: str, from_head: Sequence[str] = ()) -> None:
        copy = original.lend_commits(self.path(original.top))
        copy.check_out("--detach", copy.with_files_of_head(commit, from_head))
        # git only complains of a file whose text it lacks, and exits 0.
        if missing := copy.paths("ls-files", "--deleted"):
            raise GitError(f"git has no text for {missing[0]}")
        for folder, its_commit in original.submodules(commit).items():
            self._copy(Repository.at(original.top / folder), its_commit)

    def run_pytest(self, test: str, options: Sequence[str]) -> Entry:
        log = self._folder / "paths"
        log.write_bytes(b"")
        logging = ["-p", "pytest_raceprobe.plugin.path_log", f"--race-path-log={log}"]
        folder = self.path(self._checkout.folder)
        try:
            entry = rerun.run_pytest(test, [*options, *logging], self._environment(), folder)
        except rerun.NotRun:
            self._refuse_use_of_checkout(log)
            raise
        self._refuse_use_of_checkout(log)
        return entry

    def _environment(self) -> dict[str, str]:
        """Point PYTHONPATH and any other variable that names the project's files at the copy."""

        def moved(part: str) -> str:
            real = Path(os.path.realpath(part))
            return str(self.path(real)) if os.path.isabs(part) and real in self._tracked else part

        return {
            name: os.pathsep.join(map(moved, value.split(os.pathsep))) if name != "HOME" else value
            for name, value in environment_for_another_repository().items()
        }

    def _refuse_use_of_checkout(self, log: Path) -> None:
        for path in _reachable(set(os.fsdecode(log.read_bytes()).split("\0")[:-1])):
            if (real := Path(os.path.realpath(path))) in self._tracked:
                raise Unusable(f"the test uses {words.one_line(str(real))}, in the checkout")


def _reachable(logged: Iterable[str]) -> Iterator[str]:
    """Yield the paths that a run used, the sources of its bytecode, and its linked packages."""
    for path in sorted(logged):
        yield path
        with contextlib.suppress(ValueError):
            yield source_from_cache(path)
        if os.path.basename(path) in ("site-packages", "dist-packages"):
            with contextlib.suppress(OSError), os.scandir(path) as entries:
                yield from [entry.path for entry in entries if entry.is_symlink()]


def _editable_installs() -> Iterator[tuple[str, Path]]:
    """Yield the name and the source folder of each package from `pip install -e`."""
    for package in metadata.distributions():
        with contextlib.suppress(ValueError, KeyError):
            origin = json.loads(package.read_text("direct_url.json") or "{}")
            if origin["dir_info"]["editable"]:
                yield package.name, Path(unquote(urlparse(origin["url"]).path))
