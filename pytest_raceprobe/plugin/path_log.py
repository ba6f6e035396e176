"""A plugin of its own, which logs the paths that a run opens, imports from and gives to commands.

`raceprobe bisect` loads it with -p, to learn whether a test that it runs in a copy of the checkout
still uses files of the checkout itself. The log holds absolute paths, each ended by a zero byte.
"""

import contextlib
import sys
from pathlib import PurePath
from typing import Any

import pytest

from pytest_raceprobe.system.unpatched import os

_EVENTS = frozenset(("open", "os.chdir", "os.exec", "os.posix_spawn", "subprocess.Popen"))


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--race-path-log", help="append the paths used to this file")


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if file := early_config.known_args_namespace.race_path_log:
        log = _PathLog(file)
        sys.addaudithook(log.on_event)
        early_config.add_cleanup(lambda: log.add(sys.path))


class _PathLog:
    """Writes each path at once, since a forked copy of this process may end without notice."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._seen = {file}

    def on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            self.add(arguments)

    def add(self, value: object) -> None:
        """Log the absolute paths in a value, which may be a list or a tuple of others."""
        if isinstance(value, list | tuple):
            for item in value:
                self.add(item)
        elif isinstance(value, dict):  # a command's environment
            for name in ("PATH", "PYTHONPATH"):
                if isinstance(folders := value.get(name), str | bytes | PurePath):
                    self.add(os.fsdecode(folders).split(os.pathsep))
        elif isinstance(value, str | bytes | PurePath):
            path = os.fsdecode(value)
            if path.startswith("/") and path not in self._seen:
                self._seen.add(path)
                with contextlib.suppress(OSError, UnicodeError):
                    self._append(os.fsencode(path) + b"\0")

    def _append(self, data: bytes) -> None:
        # Not kept open: the test may count its descriptors, or close them all.
        descriptor = os.open(self._file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(descriptor, data)
        finally:
            os.close(descriptor)
