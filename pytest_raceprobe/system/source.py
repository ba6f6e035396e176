"""Whose code a file holds, what its module is called, and what its lines say."""

from __future__ import annotations

import sys
from io import FileIO

from pytest_raceprobe.system.unpatched import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import CodeType, FrameType
    from typing import Any

OWN, FOCUS, LIBRARY, HARNESS, AGENT = range(5)

PACKAGE_DIR = os.path.dirname(os.path.dirname(__file__)) + os.sep
# All whose code is the agent's: these folders, and the files of other people's adapters.
OUR_FILES: tuple[str, ...] = (PACKAGE_DIR,)
AGENT_DIRS = (f"{PACKAGE_DIR}agent{os.sep}", f"{PACKAGE_DIR}system{os.sep}")
_STDLIB = os.path.dirname(os.__file__) + os.sep
_SCRIPTS = os.path.join(sys.prefix, "bin", "")
_INSTALL_DIRS = ("/site-packages/", "/dist-packages/")
# execnet runs the tests of an xdist worker. Anywhere else it's a library that a test may use.
_HARNESS_PACKAGES = ("_pytest", "pluggy", "xdist") + (
    ("execnet",) if "PYTEST_XDIST_WORKER" in os.environ else ()
)
_HARNESSES = (*(f"{name}/" for name in _HARNESS_PACKAGES), "pytest", "coverage/", "hypothesis/")

PROGRAM = "<python -c "  # how the file name of such a program begins
_MOST_FILES = 2000
_MOST_DECORATORS = 6
_PORT_DIGITS, _SECRET_CHARACTERS = 4, 6  # at the least

_modules: dict[str, str] = {}
_installed: dict[str, frozenset[str]] = {}
_lines: dict[str, list[str]] = {}
_programs: dict[str, list[str]] = {}
_program = ""


def adopt_program(text: str) -> str:
    """Say that this process runs `text` under `python -c`. Returns the file name that it gets."""
    global _program
    from zlib import crc32

    name = f"{PROGRAM}{crc32(text.encode(errors='replace')):08x}>"
    remember_program(name, text)
    _program = name
    return name


def remember_program(name: str, text: str) -> None:
    _remember(_programs, name, text.split("\n"))


def filename_of(code: CodeType) -> str:
    """Python calls a `-c` program "<string>", but also what namedtuple and others generate."""
    if not (_program and code.co_filename == "<string>"):
        return code.co_filename
    lines, first = _programs.get(_program, []), code.co_firstlineno
    is_within = all((line or 0) <= len(lines) for _, _, line in code.co_lines())
    name = "lambda" if code.co_name == "<lambda>" else code.co_name.partition("<")[0]
    return (
        _program
        if is_within and name in "".join(lines[first - 1 :][:_MOST_DECORATORS])
        else "<string>"
    )


def real_file(filename: str) -> str:
    if filename[:1] == "/" and "/." not in filename and "//" not in filename:
        return filename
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


def stack_frames(frame: FrameType | None) -> list[tuple[str, int, str]]:
    """List the file, line and function of a frame and its callers, outermost first."""
    frames = []
    while frame is not None:
        frames.append(
            (real_file(filename_of(frame.f_code)), frame.f_lineno or 0, frame.f_code.co_name)
        )
        frame = frame.f_back
    return frames[::-1]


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


def is_by_user(file: str) -> bool:
    return classify(file, (), ()) == OWN and not is_vendored(file)


def is_plugin(module: str) -> bool:
    """Whether a module is of a pytest plugin, by the name that pytest has those take."""
    return any(part.startswith("pytest_") for part in module.split("."))


def classify(file: str, own_files: Sequence[str], focus: Sequence[str]) -> int:
    if file in own_files or file.startswith(PROGRAM):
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
    module = "<string>" if file.startswith(PROGRAM) else _modules.get(file)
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
    lines = _lines.get(file) or _programs.get(file)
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


def is_filled_in(file: str, text: str) -> bool:
    """Whether a line of a program that a test puts together may hold a path, a port or a secret."""
    if not file.startswith(PROGRAM):
        return f"{file.rpartition(os.sep)[0] or file}{os.sep}" in text
    digits = "".join("0" if character.isdigit() else " " for character in text)
    quoted = text.replace('"', "'").split("'")[1::2]
    has_long_text = any(len(one) >= _SECRET_CHARACTERS for one in quoted)
    return os.sep in text or "0" * _PORT_DIGITS in digits or has_long_text
