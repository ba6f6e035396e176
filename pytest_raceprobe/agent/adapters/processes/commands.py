"""Reads a command line: whether it runs Python, and what to call its process."""

from __future__ import annotations

from os import PathLike, fsdecode

from pytest_raceprobe.system.unpatched import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

ENV_AT = 6  # among the arguments of Popen._execute_child
_PYTHON_PROGRAMS = ("python", "pypy", "pytest", "torchrun")


def command_words(command: Any) -> tuple[Any, list[str]]:
    """Return Popen's command, which may be an iterator, in a lasting form, and its words."""
    try:
        return command, fsdecode(command).split()
    except TypeError:
        command = list(command)
    return command, [
        fsdecode(word) if isinstance(word, str | bytes | PathLike) else "" for word in command
    ]


def runs_python(words: Sequence[str]) -> bool:
    program = os.path.basename(words[0]) if words else ""
    return program.startswith(_PYTHON_PROGRAMS) or program.endswith(".py")


def program_name(words: Sequence[str]) -> str:
    """The script or module that a command runs, else its program."""
    words = list(words)
    while words and "=" in words[0]:
        del words[0]  # a shell's NAME=value, which may be a secret
    words = words or ["child"]
    name = words[0]
    if os.path.basename(name).startswith(("python", "pypy")):
        name = "python"
        for previous, word in zip(words, words[1:], strict=False):  # noqa: RUF007
            if word == "-c":
                break
            if previous == "-m" or (word.endswith(".py") and "=" not in word):
                name = word
                break
    return os.path.basename(name).removesuffix(".py")
