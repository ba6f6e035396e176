"""The environment variables that bring a new interpreter into a trial."""

from __future__ import annotations

import os as shared_os

from pytest_raceprobe.agent.unpatched import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, MutableMapping, Sequence
    from typing import Any

VARIABLE = "RACEPROBE_TRIAL"
NAMES = (VARIABLE, "PYTHONPATH")  # all that `mark` sets
# For a pytest that is another's rank: the id of the one test that it's to run.
ONLY_TEST = "RACEPROBE_ONLY_TEST"
BOOT_DIR = os.path.join(os.path.dirname(__file__), "boot")
_PYTHON_PROGRAMS = ("python", "pypy", "pytest", "torchrun")


def rank() -> str:
    """As a launcher tells it. Lightning sets only the second of these."""
    return shared_os.environ.get("RANK") or shared_os.environ.get("LOCAL_RANK", "")


def mark(env: MutableMapping[str, str], address: str) -> None:
    unmark(env)
    env[VARIABLE] = address
    path = env.get("PYTHONPATH")
    env["PYTHONPATH"] = f"{BOOT_DIR}{os.pathsep}{path}" if path else BOOT_DIR


def unmark(env: MutableMapping[str, str]) -> None:
    if env.pop(VARIABLE, None) is None:
        return
    folders = env.get("PYTHONPATH", "").split(os.pathsep)
    if folders == [BOOT_DIR]:
        del env["PYTHONPATH"]
    elif BOOT_DIR in folders:
        env["PYTHONPATH"] = os.pathsep.join(folder for folder in folders if folder != BOOT_DIR)


def for_child(env: Mapping[Any, Any] | None, address: str) -> dict[str, str]:
    given = shared_os.environ if env is None else env
    child = {os.fsdecode(key): os.fsdecode(value) for key, value in given.items()}
    mark(child, address)
    return child


def runs_python(words: Sequence[str]) -> bool:
    program = os.path.basename(words[0]) if words else ""
    return program.startswith(_PYTHON_PROGRAMS) or program.endswith(".py")


def program_name(words: Sequence[str]) -> str:
    """The script or module that a command runs, else its program."""
    words = list(words) or ["child"]
    name = words[0]
    if os.path.basename(name).startswith(("python", "pypy")):
        name = "python"
        for previous, word in zip(words, words[1:], strict=False):  # noqa: RUF007
            if word == "-c":
                break
            if previous == "-m" or word.endswith(".py"):
                name = word
                break
    return os.path.basename(name).removesuffix(".py")
