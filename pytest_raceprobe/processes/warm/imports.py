"""Learns from a test's cold children what its templates should import."""

import sys
from collections.abc import Collection, Iterable
from io import FileIO
from typing import NamedTuple

from pytest_raceprobe.processes.warm import import_log, variables


class Imports(NamedTuple):
    """Modules, in the order in which their imports began."""

    early: list[str]  # before the child's target was called
    late: list[str]  # parts of torch that it loads on first use, as an optimizer does dynamo


def with_log(program: str, path: str) -> str:
    """A `python -c` program that also notes its imports at `path`."""
    file = import_log.__file__
    return (
        f"with open({file!r}, 'rb') as _: exec(compile(_.read(), {file!r}, 'exec'), "
        f"{{'PATH': {path!r}}})\ndel _\n{program}"
    )


def read_logs(paths: Iterable[str], own_files: Collection[str]) -> Imports:
    """Without the test's own modules, which each child imports for itself."""
    early: dict[str, None] = {}
    late: dict[str, None] = {}
    for path in paths:
        for line in _lines(path):
            kind, _, name = line.rpartition(" ")
            if kind == "set" and (name.startswith("TORCH") or variables.too_late([name], ())):
                break  # the child may have put off its imports so as to set this first
            if kind in ("", "late") and not _is_own(name, own_files):
                (late if kind else early)[name] = None
    return Imports(list(early), list(late))


def _lines(path: str) -> list[str]:
    try:
        with FileIO(path) as file:
            return file.read().decode(errors="replace").split("\n")[:-1]
    except OSError:
        return []  # the child was ended before its first import


def _is_own(name: str, own_files: Collection[str]) -> bool:
    module = sys.modules.get(name)
    return module is not None and getattr(module, "__dict__", {}).get("__file__") in own_files
