"""Whose code a file holds, what its module is called, and what its lines say."""

from __future__ import annotations

import sys
from io import FileIO

from pytest_raceprobe.system.unpatched import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

OWN, FOCUS, LIBRARY, HARNESS, AGENT = range(5)

PACKAGE_DIR = os.path.dirname(os.path.dirname(__file__)) + os.sep
# All whose code is the agent's: these folders, and the files of other people's adapters.
OUR_FILES: tuple[str, ...] = (PACKAGE_DIR,)
AGENT_DIRS = (f"{PACKAGE_DIR}agent{os.sep}", f"{PACKAGE_DIR}system{os.sep}")
_STDLIB = os.path.dirname(os.__file__) + os.sep
_SCRIPTS = os.path.join(sys.prefix, "bin", "")
_INSTALL_DIRS = ("/site-packages/", "/dist-packages/")
_HARNESSES = ("_pytest/", "pytest", "pluggy/", "xdist/", "execnet/", "coverage/", "hypothesis/")
_HARNESS_PACKAGES = ("_pytest", "pluggy", "xdist", "execnet")

_MOST_FILES = 2000

_modules: dict[str, str] = {}
_installed: dict[str, frozenset[str]] = {}
_lines: dict[str, list[str]] = {}


def real_file(filename: str) -> str:
    if filename.startswith("<frozen "):
        return _STDLIB + filename[8:-1].replace(".", os.sep) + ".py"
    if filename.startswith("<"):
        return filename
    # Not os.path.abspath, which a test may have mocked.
    parts: list[str] = []
    for part in (filename if filename.startswith("/") else f"{_folder()}/{filename}").split("/"):
        if part == "..":
            del parts[-1:]
        elif part not in ("", "."):
            parts.append(part)
    return "/" + "/".join(parts)


def _folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return ""  # it has been removed


def is_installed(file: str) -> bool:
    return file.startswith((_STDLIB, _SCRIPTS)) or any(folder in file for folder in _INSTALL_DIRS)


def is_standard(file: str) -> bool:
    """Whether it's of the standard library, or a wrapper of ours around that."""
    is_within = file.startswith(_STDLIB) and not any(folder in file for folder in _INSTALL_DIRS)
    return is_within or file.startswith(PACKAGE_DIR)


def is_vendored(file: str) -> bool:
    """Of a package that was installed into some other folder, as with `pip install --target`."""
    folders = (f"{entry.rstrip('/')}/" for entry in sys.path if type(entry) is str and entry)
    return any(
        file.removeprefix(folder).partition("/")[0] in _installed_in(folder)
        for folder in folders
        if file.startswith(folder)
    )


def _installed_in(folder: str) -> frozenset[str]:
    """The top-level names that an installer put there."""
    names = _installed.get(folder)
    if names is None:
        try:
            entries = os.listdir(folder)
        except OSError:
            entries = []
        records = (f"{folder}{name}/RECORD" for name in entries if name.endswith(".dist-info"))
        paths = (line.partition(",")[0] for record in records for line in _read_lines(record))
        names = frozenset(path.partition("/")[0] for path in paths if path)
        _remember(_installed, folder, names)
    return names


def is_harness(file: str) -> bool:
    """Code that runs the test or imports modules. What it calls is no part of the test."""
    if file.startswith(PACKAGE_DIR) or "importlib/_bootstrap" in file:
        return True
    homes = (getattr(sys.modules.get(name), "__path__", ()) for name in _HARNESS_PACKAGES)
    if any(file.startswith(f"{folder}/") for home in homes for folder in home):
        return True  # wherever it's installed
    return any(file.partition(folder)[2].startswith(_HARNESSES) for folder in _INSTALL_DIRS)


def classify(file: str, own_files: Sequence[str], focus: Sequence[str]) -> int:
    if file in own_files:
        return OWN
    if file.startswith(AGENT_DIRS) or file in OUR_FILES:
        return AGENT
    if is_harness(file):
        return HARNESS
    foreign = file.startswith("<") or is_installed(file)
    if focus:
        return FOCUS if file.startswith(tuple(focus)) else LIBRARY
    return LIBRARY if foreign else OWN


def _exists(path: str) -> bool:
    try:
        os.stat(path)
    except OSError:
        return False
    return True


def module_name(file: str) -> str:
    """From the path and not `__name__`, which changes with the import mode and start method."""
    module = _modules.get(file)
    if module is None:
        folder, _, name = file.rpartition(os.sep)
        parts = [] if name == "__init__.py" else [name.removesuffix(".py")]
        while folder and _exists(f"{folder}/__init__.py"):
            folder, _, name = folder.rpartition(os.sep)
            parts.append(name)
        module = ".".join(reversed(parts))
        _remember(_modules, file, module)
    return module


def same_module(one: str, other: str) -> bool:
    return f".{one}".endswith(f".{other}") or f".{other}".endswith(f".{one}")


def source_lines(file: str) -> list[str]:
    """Not through linecache, whose state belongs to the program under test. Read only once:
    any I/O lets go of the GIL, which changes the very order that a replay depends on."""
    lines = _lines.get(file)
    if lines is None:
        lines = _read_lines(file)
        _remember(_lines, file, lines)
    return lines


def _read_lines(file: str) -> list[str]:
    try:
        with FileIO(file) as stream:  # tests mock builtins.open
            return stream.read().decode(errors="replace").lstrip("\ufeff").split("\n")
    except (OSError, ValueError):
        return []  # deleted with its trial's folder, or never a file


def _remember(cache: dict[str, Any], file: str, value: object) -> None:
    if len(cache) >= _MOST_FILES:  # a test may write a new module in every trial
        cache.clear()
    cache[file] = value


def line_text(file: str, line: int) -> str:
    lines = source_lines(file)
    return lines[line - 1].strip() if 0 < line <= len(lines) else ""
