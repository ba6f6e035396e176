"""What the search needs of the place in which it runs the test at other commits."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from pytest_raceprobe.report.model import Entry


class Unusable(Exception):
    """The search can't go on in this place. The message says why."""


class Place(Protocol):
    """A temporary copy of the checkout, or the checkout itself."""

    def go_to(self, commit: str, from_head: Sequence[str] = ()) -> None:
        """Check out a commit, with HEAD's version of some files. Raises GitError or Unusable."""

    def path(self, original: Path) -> Path:
        """Return where a path of the user's checkout is in this place."""

    def run_pytest(self, test: str, options: Sequence[str]) -> Entry:
        """Probe a test at the current commit. Raises NotRun or Unusable."""
