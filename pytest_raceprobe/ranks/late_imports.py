"""Learns which parts of torch a test's ranks import as they run, as an optimizer does dynamo."""

import secrets

from pytest_raceprobe.processes.warm import imports
from pytest_raceprobe.processes.workspace import Workspace

# Fewer than this cost each rank less than another server does.
_WORTH_A_SERVER = 50


class LateImports:
    """Of one test function. Its first ranks import them for themselves, since they may set a
    variable first, and the later ones come from a server that has them."""

    def __init__(self) -> None:
        self.names: list[str] | None = None  # until some ranks have passed
        self._log: str | None = None

    def watch(self, workspace: Workspace) -> str | None:
        """Return the file in which the next ranks are to note their imports, if they are to."""
        is_known = self.names is not None
        self._log = None if is_known else workspace.scratch(f"imports-{secrets.token_hex(8)}")
        return self._log

    def learn(self) -> None:
        log, self._log = self._log, None
        if log is not None:
            names = imports.read_logs([log], ()).late
            self.names = names if len(names) >= _WORTH_A_SERVER else []
