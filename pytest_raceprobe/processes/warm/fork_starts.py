"""Spares a test's forked children the parts of torch that it loads only on first use.

A first optimizer loads torch._dynamo, which takes seconds in each child of each trial. A fork can
only inherit from pytest itself, so that is where they are imported, as any earlier test might have.
"""

import os
import secrets
import sys
import warnings
from multiprocessing import util

from pytest_raceprobe.processes.warm import imports, preload, variables
from pytest_raceprobe.processes.workspace import Workspace


class ForkStarts:
    """One test's forked children. Those of its first trial show what to import."""

    def __init__(self, workspace: Workspace) -> None:
        self._log: str | None = workspace.scratch(f"imports-{secrets.token_hex(8)}")
        self._environment = dict(os.environ)
        self._modules: list[str] = []
        self.note: str | None = None

    def install(self) -> None:
        util.register_after_fork(self, ForkStarts._observe)  # which holds it weakly

    def _observe(self) -> None:
        """In a new child. If the test has changed what an import reads, it must be the child's."""
        changed = variables.changed(self._environment, os.environ)
        is_alike = not any("TORCH" in name for name in changed)
        if self._log is not None and is_alike and "torch" in sys.modules:
            exec(imports.with_log("", self._log), {})

    def begin_trial(self, *, warm: bool) -> None:
        names = [name for name in self._modules if name not in sys.modules] if warm else []
        if names:
            self._modules = []
            with warnings.catch_warnings(action="ignore"):
                preload.import_trusted(names)
            self.note = (
                f"{names[0]} was imported into pytest, to spare each forked child that. "
                "--race-no-warm leaves it to them"
            )

    def end_trial(self) -> None:
        if self._log is not None:
            self._modules, self._log = imports.read_logs([self._log], ()).late, None

    def give_up(self) -> None:
        self._modules, self._log = [], None
